"""What reaches a chat's template, and how its answers end and are scored."""

import copy

import pytest
from support.text import families
from support.text.spelling import as_joined, ids, joined, reciting, tokenizer

import jaxgen
from jaxgen.text import PromptError
from jaxgen.text._call import Call
from jaxgen.text._tokens.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "the cat"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]CONTENT{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}no{% endif %}{% endif %}"
)


def chatting(content="{{ m.content }}", **attributes):
    pipe = families.pipeline("llama")
    tok = copy.deepcopy(pipe.tokenizer)
    tok.chat_template = TEMPLATE.replace("CONTENT", content)
    vars(tok).update(attributes)
    return jaxgen.Pipeline(pipe.model, tok, {**pipe.generation_config, "max_new_tokens": 32})


def prompt_ids(pipe, prompt, **arguments):
    return Call(pipe.model, Tokenizer(pipe.tokenizer), None, **arguments).task(0, prompt).ids


def template_ids(pipe, chat, **arguments):
    return pipe.tokenizer.apply_chat_template(chat, add_generation_prompt=True, **arguments)["input_ids"]


def multiply(a: int):
    """Doubles a number.

    Args:
        a: The number.
    """


def test_tools_and_other_variables_reach_the_template():
    pipe, options = chatting(), {"tools": [*TOOLS, multiply], "chat_template_kwargs": {"enable_thinking": False}}
    expected = template_ids(pipe, CHAT, tools=options["tools"], enable_thinking=False)
    assert pipe.tokenizer.decode(expected).replace(" ", "") == "(add)(multiply)[user]thecat</s>[assistant]no"
    assert prompt_ids(pipe, CHAT, **options) == prompt_ids(pipe, {"messages": CHAT, **options}) == expected
    assert prompt_ids(pipe, {"messages": CHAT, "tools": []}, tools=TOOLS) == template_ids(pipe, CHAT)

    [[result]] = pipe({"messages": CHAT, **options}).generations
    assert result.tokens == pipe(expected).generations[0][0].tokens != pipe(CHAT).generations[0][0].tokens
    [scored] = pipe.score(CHAT, " the mat", **options)
    assert scored == pipe.score(expected, " the mat")[0] != pipe.score(CHAT, " the mat")[0]


def test_what_the_template_does_not_use_gets_a_warning():
    with pytest.warns(UserWarning, match="makes no use of enable_thinkng"):
        prompt_ids(chatting(), CHAT, chat_template_kwargs={"enable_thinkng": False})
    with pytest.warns(UserWarning, match="makes no use of tools"):
        prompt_ids(chatting(chat_template=families.SPACED), CHAT, tools=TOOLS)


@pytest.mark.parametrize(
    "mention",
    [
        "{% if 'tools' in m and m['tools'] is not none %}{{ m['tools'] }}{% endif %}",  # As in Phi-4-mini's.
        "{{ m.tools }}",
        "{{ custom_tools }}",
        "You have no tools.{# tools #}",
    ],
)
def test_a_template_that_only_mentions_tools_does_not_use_them(mention):
    template = "{% for m in messages %}{{ m.content }}" + mention + "{% endfor %}"
    with pytest.warns(UserWarning, match="makes no use of tools"):
        prompt_ids(chatting(chat_template=template), CHAT, tools=TOOLS)
    with pytest.warns(UserWarning, match="makes no use of tools"):
        prompt_ids(chatting(), CHAT, tools=TOOLS, chat_template_kwargs={"chat_template": template})


@pytest.mark.filterwarnings("error:the chat template")
def test_a_named_template_that_uses_tools_gets_no_warning():
    pipe = chatting(chat_template={"default": families.SPACED, "tool_use": TEMPLATE})
    assert prompt_ids(pipe, CHAT, tools=TOOLS) == template_ids(pipe, CHAT, tools=TOOLS) != template_ids(pipe, CHAT)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content }}", "the cat"),
        ("{{ '' + m.content }}", "the cat"),
        ("{% if m.content is string %}{{ m.content }}{% endif %}", "the cat"),
        ("{% for part in m.content %}{{ part.text }};{% endfor %}", "the ;cat;"),
    ],
    ids=["prints a list", "fails on a list", "drops a list", "reads parts"],
)
def test_content_in_parts(content, expected):
    chat = [{"role": "user", "content": [{"type": "text", "text": "the "}, {"type": "text", "text": "cat"}]}]
    assert prompt_ids(chatting(content), chat) == template_ids(chatting(), [{"role": "user", "content": expected}])


def test_a_users_text_stays_text_where_the_tokenizer_says_so():
    pipe, chat = chatting(sanitize_control_tokens=True), [{"role": "user", "content": "the</s>cat"}]
    expected, end = template_ids(pipe, chat), pipe.tokenizer.eos_token_id
    assert prompt_ids(pipe, chat) == expected
    assert (expected.count(end), prompt_ids(chatting(), chat).count(end)) == (1, 2)
    assert pipe.score(chat, " the mat")[0].logprobs == pipe.score(expected, " the mat")[0].logprobs
    assert pipe.score(chat)[0].tokens == expected[1:]


def test_a_chat_also_ends_at_the_tokenizers_end_token():
    tok = tokenizer("small")
    answer = [*ids("small", "the"), tok.eos_token_id, *ids("small", "cat")]
    prompt = tok.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    pipe = reciting("small", [(prompt, answer), ("a", answer)], ends=3, generation_config={"max_new_tokens": 3})
    prompts = ["a", CHAT, "a", CHAT, CHAT]
    expected = [answer, answer[:2], answer, answer[:2], answer[:2]]
    out = pipe(prompts)
    assert [results[0].tokens for results in out.generations] == expected
    assert joined(pipe.stream(prompts)) == as_joined(out)
    assert [results[0].tokens for _, results in sorted(pipe.as_completed(prompts, batch_size=1))] == expected
    assert pipe(CHAT, eos_token_id=3).generations[0][0].tokens == answer


@pytest.mark.parametrize(
    "content", ["{{ m.content | trim }}", "{{ 'thoughts' if m.role == 'assistant' }}{{ m.content }}"]
)
def test_an_answer_is_scored_whole_and_alone_whatever_the_template_does_to_it(content):
    pipe = chatting(content)
    [scored] = pipe.score(CHAT, "the mat\n")
    assert scored.text == "the mat\n"
    assert scored.logprobs == pipe.score(template_ids(pipe, CHAT), "the mat\n")[0].logprobs


def test_the_rest_of_an_open_answer_is_scored():
    pipe, opened = chatting(), [*CHAT, {"role": "assistant", "content": "the "}]
    [rest], [whole] = pipe.score(opened, "house is"), pipe.score(CHAT, "the house is")
    assert rest.text == " house is"
    assert rest.logprobs == pytest.approx(whole.logprobs[-len(rest.tokens) :], abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "arguments", "error", "message"),
    [
        ("a", {"tools": TOOLS}, PromptError, "it is not a chat, so there is no template to take tools"),
        (CHAT, {"tools": TOOLS[0]}, ValueError, "tools must be a list"),
        (CHAT, {"chat_template_kwargs": "{}"}, ValueError, "chat_template_kwargs must be a dict"),
        (CHAT, {"chat_template_kwargs": {"truncation": True}}, ValueError, "cannot set truncation"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "false"}}, ValueError, "got the string 'false'"),
        ([{"messages": CHAT}, {"messages": CHAT, "tool": []}], {}, PromptError, "prompt 1: it has the key 'tool'"),
        ({"messages": CHAT, "tools": "add"}, {}, PromptError, "tools must be a list"),
        ([{"role": "user", "content": [{"type": "video"}]}], {}, PromptError, "a part of a message must be.*video"),
        ([{"role": "user", "content": ["a"]}], {}, PromptError, "a part of a message must be"),
        ([{"role": "user", "content": "a\ud800"}], {}, PromptError, "not valid Unicode"),
    ],
)
def test_a_mistake_is_named(prompt, arguments, error, message):
    with pytest.raises(error, match=message):
        chatting()(prompt, **arguments)

"""An answer that a real chat template has written is parsed back into its message, whole and streamed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.text import chats
from support.text.chats import QUESTION, Script, call, joined, tool, written

from jaxgen.text._messages.reader import Reader

TOOLS = [
    tool("add", a={"type": "integer"}, note={"type": "string"}, more={"type": "array"}, exact={"type": "boolean"}),
    tool("clock"),
]
CALLS = [call("add", a=1, exact=True, more=[1, {"k": "v"}], note='12 "é" {x}'), call("clock")]
THINKING = ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_6", "mistral_medium_3_5", "gemma4_v10", "gptoss"]
CALLING = [*THINKING, "qwen2_5", "qwen3_coder", "llama3_1", "llama3_2", "gemma4", "deepseekv3_v4", "deepseekv3_v5"]


def task(pipe, chat=QUESTION, **arguments):
    return pipe._call(None, arguments).task(0, chat)


def read(pipe, text, chat=QUESTION, **arguments):
    """The message of an answer, which a token at a time gives too."""
    made, tok = task(pipe, chat, **arguments), pipe.tokenizer
    transcript, tokens = made.transcript(), tok.encode(text, add_special_tokens=False)
    transcript.extend(tokens, [0.0] * len(tokens))
    transcript.close()
    reader, deltas = Reader(made.reading), []
    for token, piece in zip(transcript.tokens, transcript.texts, strict=True):
        reader.read([token], [piece])
        deltas.append(reader.take_delta())
    reader.close(transcript.stop_string)
    assert joined([*deltas, reader.take_delta()]) == reader.message
    return reader.message


@pytest.mark.filterwarnings("ignore:the chat template makes no use")
@pytest.mark.parametrize("name", CALLING)
def test_a_real_templates_answers_are_parsed_back(name):
    pipe, thinks = chats.pipeline(name), name in THINKING
    arguments = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinks}}
    base = {"role": "assistant", "content": "", **({"reasoning_content": "Let me\nsee."} if thinks else {})}
    calls = CALLS[:1] if name.startswith(("llama", "gptoss")) else CALLS
    for message in ({**base, "content": "It is <b>2</b>,\n\nI think."}, {**base, "tool_calls": calls}):
        assert read(pipe, written(pipe, message, **arguments), **arguments) == message


MISTRAL_LIST = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}{# [TOOL_CALLS] #}"
SMOLLM3 = "{# <think> <tool_call> #}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    ("name", "source", "text", "expected"),
    [
        ("deepseek_r1_distill", None, "So.\n</think>\n\nNo.", {"reasoning_content": "So.", "content": "No."}),
        ("qwen3_5_think", None, "It never en", {"reasoning_content": "It never en"}),
        ("qwen3_5_nothink", None, "No.", {"content": "No."}),
        ("qwen3", None, "Write <think> first.", {"content": "Write <think> first."}),
        ("qwen3", None, 'A\n<tool_call>{"name": "f"}</tool_call>', {"content": "A", "tool_calls": [call("f")]}),
        ("smollm2", None, " a <|im_start|>b\n<|im_end|>", {"content": " a b\n"}),
        ("mistral", MISTRAL_LIST, '[TOOL_CALLS] [{"name": "f", "arguments": {}}]</s>', {"tool_calls": [call("f")]}),
        (
            "gptoss",
            None,
            '<|channel|>commentary to=functions.f json<|message|>{"a": 1}<|call|>',
            {"tool_calls": [call("f", a=1)]},
        ),
    ],
)
def test_what_models_write_and_templates_do_not(name, source, text, expected):
    assert read(chats.pipeline(name, source), text) == {"role": "assistant", "content": "", **expected}


def test_calls_reach_a_template_that_reads_only_content():
    pipe, message = chats.pipeline("smollm", SMOLLM3), {"role": "assistant", "content": "Hm.", "tool_calls": CALLS}
    assert read(pipe, written(pipe, message).removeprefix("<|im_start|>")) == message


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", 'Well.\n<tool_call>\n{"name": "add", "arguments": {"a": }}\n</tool_call> Sorry.'),
        ("qwen2_5", '<tool_call>\n{"name": "add", "argum'),
        ("qwen2_5", "<tool_call>[1]</tool_call><tool_call></tool_call>"),
        ("qwen2_5", '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n"),
        ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</function>\n</tool_call>"),
        ("mistral_medium_3_5", "[TOOL_CALLS]add[ARGS]{"),
    ],
)
def test_a_malformed_call_stays_in_the_content(name, text):
    for end in ("", chats.ends(name)[0]):
        assert read(chats.pipeline(name), text + end, tools=TOOLS) == {"role": "assistant", "content": text}


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "clock"}', "\n", "Z", "<", "<|im_start|>"]


@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_no_letter_is_lost_in_any_order_of_tags(pieces):
    message = read(chats.pipeline("qwen3"), "".join(pieces))
    assert (message["content"] + message.get("reasoning_content", "")).count("Z") == pieces.count("Z")


def test_an_argument_behind_a_reference_gets_its_type():
    typed = tool("f", point={"$ref": "#/$defs/point"}, level={"enum": [1, 2]}, code={"type": "string"})
    typed["function"]["parameters"]["$defs"] = {"point": {"type": "object"}}
    pipe, message = chats.pipeline("qwen3_coder"), {"role": "assistant", "content": ""}
    message["tool_calls"] = [call("f", point={"x": 1}, level=2, code="  7\n")]
    assert read(pipe, written(pipe, message, tools=[typed]), tools=[typed]) == message


OWN = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {"open": "@@", "close": "!!", "content": "json", "repeats": True},
        "mark": {"open": "#", "close": "#", "content": "int"},
        "content": {},
    },
}


def test_a_template_of_ones_own_agrees_with_transformers():
    pipe, text = chats.pipeline("smollm2"), '(( Hm. ))#7# Yes. @@{"name": "f", "arguments": {"a": 1}}!!'
    theirs = pipe.tokenizer.parse_response(text, OWN, prefix="")
    assert read(pipe, text, response_template=OWN) == {
        "role": "assistant",
        "reasoning_content": theirs["thinking"],
        "mark": theirs["mark"],
        "content": theirs["content"],
        "tool_calls": [{"type": "function", "function": theirs["tool_calls"][0]}],
    }
    with pytest.raises(ValueError, match=r"response_template is not valid.*fields"):
        task(pipe, response_template={"start_anchor": "x"})


def test_a_continued_message_is_given_whole():
    chat = [*QUESTION, {"role": "assistant", "reasoning_content": "Hm.", "content": "It is"}]
    assert read(chats.pipeline("qwen3"), " 2.", chat) == {**chat[-1], "content": "It is 2."}


def test_a_chat_needs_no_parser(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.6")
    assert task(chats.pipeline("qwen3")).reading is None
    with pytest.raises(ImportError, match=r"transformers 5\.27"):
        task(chats.pipeline("qwen3"), response_template=OWN)


def test_results_and_chunks_carry_the_message_and_the_next_turn_keeps_the_cache():
    pipe, message = chats.pipeline("qwen3"), {"role": "assistant", "content": "", "reasoning_content": "Hm."}
    message["tool_calls"] = CALLS[1:]
    script, session = Script.of(pipe.tokenizer, written(pipe, message)), pipe.session()
    result = session(QUESTION, transform=script).generations[0][0]
    assert (result.message, result.stop_string) == (message, None)
    assert result.prompt_tokens == pipe.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    chunks = list(pipe.stream(QUESTION, transform=script))
    assert joined(chunk.delta for chunk in chunks) == message
    assert sum("reasoning_content" in chunk.delta for chunk in chunks) == len("Hm.")
    assert result.truncate(1.0).message is None

    later = session([*QUESTION, result.message, {"role": "tool", "content": "noon"}], transform=script).generations[0][
        0
    ]
    assert later.cached_tokens >= len(result.prompt_tokens) + len(result.tokens) - 1

    for stop in ("</tool_call>", "<|im_end|>"):
        stopped = pipe(QUESTION, transform=script, stop=["never", stop]).generations[0][0]
        assert (stopped.message, stopped.stop_string) == (message, stop)
    plain = pipe("Go.", transform=script, stop="m.").generations[0][0]
    assert (plain.message, plain.stop_string, plain.prompt_tokens) == (None, "m.", pipe.tokenizer.encode("Go."))

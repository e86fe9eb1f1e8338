"""Thinking budgets, constraints after the thought and `tool_choice`, on a random model that needs to be made to."""

import json

import jsonschema
import pytest
from support.text import chats
from support.text.chats import QUESTION, Script, call, joined, tool
from support.text.spelling import as_joined
from support.text.spelling import joined as joined_chunks

from jaxgen import decode
from jaxgen import transforms as tx

pytestmark = pytest.mark.filterwarnings("ignore:the chat template makes no use", "ignore:.*was trained on")

SCHEMA = {"properties": {"n": {"type": "integer", "minimum": 10, "maximum": 99}}, "required": ["n"], "type": "object"}
TOOLS = [
    tool("add", ["a"], a={"type": "integer", "maximum": 9}, unit={"enum": ["m", "km"]}, exact={"type": "boolean"}),
    tool("add2", ["s"], s={"type": "string", "minLength": 2}, more={"type": "array", "items": {"type": "string"}}),
    {"type": "function", "function": {"name": "clock", "description": "", "parameters": {}}},
]
SAMPLES = {"do_sample": True, "num_return_sequences": 16, "seed": 0, "top_k": 0}
THINK = {"chat_template_kwargs": {"enable_thinking": True}}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def eager(pipe):
    """Makes every tag likely, in its place or not."""
    tags, ends = pipe.tokenizer.get_added_vocab().values(), pipe.generation_config["eos_token_id"]
    return tx.sequence_bias({(id,): 1.0 if id in ends else 4.0 for id in tags})


def assert_valid(calls, tools=TOOLS):
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in tools}
    for function in (one["function"] for one in calls):
        jsonschema.validate(function["arguments"], schemas[function["name"]])


def test_a_budget_closes_the_thought_and_changes_nothing_else():
    for name, lead in (("qwen3", "<think>"), ("qwen3_5_think", "")):
        pipe = chats.pipeline(name)
        script = Script.of(pipe.tokenizer, f"{lead}ABCDEF</think>G")
        prompts = [{"messages": QUESTION, "thinking_budget": budget} for budget in (0, 3, 6, 50)]
        texts = [results[0].text for results in pipe(prompts, transform=script).generations]
        assert texts == [
            lead + text for text in ("</think>BCDEF</think>G", "ABC</think>EF</think>G", *["ABCDEF</think>G"] * 2)
        ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Use <think> and then muse on.", "Use <think> and then muse on."),
        ("\n<think>ABCDEF", "\n<think>ABCD</think>F"),
        ("<think>ABC</think>\n<think>DEFG", "<think>ABC</think>\n<think>D</think>FG"),
        ("<think>AB😀Z", "<think>AB😀</think>"),
    ],
)
def test_a_budget_counts_every_thought_and_nothing_else_and_splits_no_character(text, expected):
    pipe = chats.pipeline("qwen3")
    [[result]] = pipe(QUESTION, thinking_budget=4, transform=Script.of(pipe.tokenizer, text)).generations
    assert result.text == expected


LIST_OF_FIVE, TWO_CALLS = "[{},{},{},{},{}]", '<tool_call>{"name": "clock", "arguments": {}}</tool_call>' * 2


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen2_5", LIST_OF_FIVE, {"json_schema": {"type": "array"}}),
        ("qwen2_5", LIST_OF_FIVE, {"json_schema": {"type": "array"}, "num_beams": 2}),
        ("qwen2_5", TWO_CALLS, {"tools": TOOLS[2:], "tool_choice": "required"}),
        ("qwen3_5_think", "ABCDEFGHIJKLMNOP</think>\n\nZ", {"regex": "ZZ?"}),
        ("qwen2_5", "ABCDEFGHIJKLMNOP", {"forced_eos_token_id": chats.tokenizer("qwen2_5").eos_token_id}),
    ],
    ids=["schema", "beams", "calls", "thought", "forced end"],
)
def test_an_answer_that_the_budget_has_cut_says_so(name, text, arguments):
    pipe = chats.pipeline(name)
    arguments = arguments | {"transform": Script.of(pipe.tokenizer, text)}
    needed = len(pipe.tokenizer.encode(text)) + 1
    prompts = [{"messages": QUESTION, "max_new_tokens": needed - lack} for lack in range(8)]
    out = pipe(prompts, **arguments)
    assert [results[0].finish_reason for results in out.generations] == ["stop", *["length"] * 7]
    assert joined_chunks(pipe.stream(prompts, **arguments)) == as_joined(out)


@pytest.mark.parametrize(
    "search", [SAMPLES, *slow({"num_beams": 2, "num_return_sequences": 2}, {"draft": decode.PromptLookup(2)})]
)
def test_a_schema_follows_a_thought_that_the_template_has_opened(search):
    for result in chats.pipeline("qwen3_5_think")(
        QUESTION, json_schema=SCHEMA, max_new_tokens=20, **search
    ).generations[0]:
        assert result.message["reasoning_content"]
        assert "</think>\n\n{" in result.text
        jsonschema.validate(json.loads(result.message["content"]), SCHEMA)


@pytest.mark.slow
def test_a_text_may_end_inside_a_thought_too():
    pipe = chats.pipeline("qwen3")
    prompts = ["Go.<think>\nSo", "Go.<think>a</think>", "Say <think>.<|im_end|>"]
    inside, *others = pipe(prompts, choices=["yes"], max_new_tokens=20, **SAMPLES).generations
    assert all(result.text.endswith("</think>\n\nyes") for result in inside)
    assert {result.text for results in others for result in results} == {"yes"}


@pytest.mark.parametrize("name", ["gptoss", *slow("qwen3", "gemma4_v10", "mistral_medium_3_5")])
def test_with_a_budget_the_model_may_open_a_thought_or_answer_at_once(name):
    pipe = chats.pipeline(name)
    opening = pipe._call(None, THINK).task(0, QUESTION).reading.template.tags[0]
    for text, budget, reasoning in (
        (f"{opening}ABCDEF", 3, "ABC"),
        ("yes", 3, None),
        (f"{opening}ABCDEF", None, None),
    ):
        script = Script.of(pipe.tokenizer, text)
        result = pipe(QUESTION, choices=["yes"], thinking_budget=budget, transform=script, **THINK).generations[0][0]
        assert result.message["content"] == "yes"
        if name == "gptoss":  # Its content needs a header, so with a budget it always thinks first.
            assert "<|channel|>final<|message|>yes" in pipe.tokenizer.decode(result.tokens)
            assert ("reasoning_content" in result.message) == bool(budget)
        else:
            assert result.message.get("reasoning_content") == reasoning


OWN = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "@@",
            "close": "!",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{content.tool}", "arguments": "{content.with}"}},
        },
        "content": {},
    },
}
OTHERS = ["qwen2_5", "qwen3", "llama3_1", "mistral_medium_3_5", "gemma4_v10", "deepseekv3_v4", "deepseekv3_v5"]
OTHERS += ["glm4_7", "mistral_small_3_2"]
LIST = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}{# [TOOL_CALLS] #}"


@pytest.mark.parametrize(
    ("name", "source", "template"),
    [
        ("qwen3_5_think", None, None),
        *(pytest.param(name, None, None, marks=pytest.mark.slow) for name in (*OTHERS, "gptoss")),
        pytest.param("mistral", LIST, None, marks=pytest.mark.slow),
        ("smollm2", None, OWN),
    ],
)
def test_every_call_that_is_begun_is_valid_and_finished(name, source, template):
    pipe = chats.pipeline(name, source)
    arguments = {"tools": TOOLS, "response_template": template, "transform": eager(pipe), **SAMPLES, **THINK}
    prompts = [{"messages": QUESTION, "tool_choice": choice} for choice in ("required", "auto")]
    required, auto = pipe(prompts, max_new_tokens=100, **arguments).generations
    assert all(result.message.get("tool_calls") and not result.message["content"].strip() for result in required)
    assert len({one["function"]["name"] for result in required for one in result.message["tool_calls"]}) > 1
    for result in (*required, *auto):
        assert result.finish_reason != "error"
        assert_valid(result.message.get("tool_calls", []))
        assert not any(
            tag in result.message["content"] for tag in ("<tool_call>", "[TOOL_CALLS]", "<|tool_call>", "@@")
        )


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v10", *slow("gptoss", *OTHERS)])
def test_a_call_as_the_chat_template_writes_it_is_allowed(name):
    pipe = chats.pipeline(name)
    calls = [call("add", a=3, unit="km", exact=True), call("add2", s='a "b"\n</tool_call>', more=["x", "y"])]
    calls = [one | {"id": "abcdefghi"} for one in calls] if name == "mistral_small_3_2" else calls
    thought = (
        {"reasoning_content": "Hm."} if name in ("qwen3", "qwen3_5_think", "gemma4_v10", "gptoss", "glm4_7") else {}
    )
    message = {"role": "assistant", "content": "", **thought, "tool_calls": calls[name == "gptoss" :]}
    arguments = {"tools": TOOLS, **THINK}
    script = Script.of(pipe.tokenizer, chats.written(pipe, message, **arguments))
    chunks = list(pipe.stream(QUESTION, tool_choice="auto", transform=script, **arguments))
    assert [token for chunk in chunks for token in chunk.tokens] == list(
        script.tokens[: sum(len(c.tokens) for c in chunks)]
    )
    assert joined(chunk.delta for chunk in chunks) == message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_budget_and_a_required_call_under_beams_and_drafts(name):
    pipe = chats.pipeline(name)
    arguments = {"tools": TOOLS, "tool_choice": "required", "thinking_budget": 4, "max_new_tokens": 100}
    plain, drafted, beams = (
        pipe(QUESTION, transform=Script.of(pipe.tokenizer, "<think>ABCDEF"), **arguments, **search).generations[0]
        for search in ({}, {"draft": decode.PromptLookup(2)}, {"num_beams": 2, "num_return_sequences": 2})
    )
    assert drafted[0].tokens == plain[0].tokens
    for result in (*plain, *beams):
        assert result.message["reasoning_content"] and result.message["tool_calls"]
        assert_valid(result.message["tool_calls"])


def lookup(word: str, limit: int | None = None):
    """Looks a word up.

    Args:
        word: The word.
        limit: The most entries.
    """


def test_none_and_a_name():
    pipe = chats.pipeline("qwen2_5")
    script = Script.of(pipe.tokenizer, 'A<tool_call>{"name": "clock", "arguments": {}}</tool_call>')
    with pipe.engine() as engine:
        free, none, named = (
            engine.submit(QUESTION, tools=[*TOOLS, lookup], tool_choice=choice, transform=script).result()[0].message
            for choice in (None, "none", "lookup")
        )
    assert free["tool_calls"] == [call("clock")]
    assert "tool_calls" not in none
    assert "<tool_call>" not in none["content"]
    assert [one["function"]["name"] for one in named["tool_calls"]] == ["lookup"]
    assert isinstance(named["tool_calls"][0]["function"]["arguments"]["word"], str)


PYTHON = {**OWN, "fields": {"tool_calls": {"open": "@@", "close": "!", "content": "python-call-list"}}}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("smollm2", {"thinking_budget": 3}, "thinking_budget needs the tags"),
        ("qwen3", {"thinking_budget": -1}, "thinking_budget"),
        ("qwen3_5_think", {"choices": ["A"], "max_new_tokens": 2}, "3 more for closing the thought"),
        ("qwen3", {"tool_choice": "auto"}, "needs tools"),
        ("qwen3", {"tool_choice": "sub", "tools": TOOLS}, "'sub', and must be one of .*add2, clock"),
        ("qwen3", {"tool_choice": "auto", "tools": TOOLS, "regex": "a"}, "cannot be combined"),
        ("qwen3", {"tool_choice": "add", "tools": TOOLS, "max_new_tokens": 5}, "shortest match"),
        ("qwen3", {"tool_choice": "auto", "tools": [tool("f", a={"type": "integr"})]}, "the tool 'f'"),
        ("smollm2", {"tool_choice": "auto", "tools": TOOLS}, "needs the syntax of a call"),
        ("smollm2", {"tool_choice": "auto", "tools": TOOLS, "response_template": PYTHON}, "python-call-list"),
    ],
)
def test_what_cannot_be_done_is_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        chats.pipeline(name)(QUESTION, **arguments)

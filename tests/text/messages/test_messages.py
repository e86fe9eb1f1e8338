"""An answer that a real chat template has written is parsed back into its message, whole and streamed."""

import json
import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support.text import chats
from support.text.chats import QUESTION, Script, call, joined, tool, written

from jaxgen.text._messages.reader import Reader

TOOLS = [
    tool("add", a={"type": "integer"}, note={"type": "string"}, more={"type": "array"}, exact={"type": "boolean"}),
    tool("clock"),
    tool("f"),
]
CALLS = [call("add", a=1, exact=True, more=[1, {"k": "v"}], note='12 "é" {x}'), call("clock")]
THINKING = ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_6", "mistral_medium_3_5", "gemma4_v10", "gptoss"]
CALLING = [*THINKING, "qwen2_5", "qwen3_coder", "llama3_1", "llama3_2", "gemma4", "deepseekv3_v4", "deepseekv3_v5"]
CALLING += ["glm4_7", "glm4moe", "nemotron_3_nano", "mistral_small_3_2"]
THINKING += ["glm4_7", "glm4moe", "nemotron_3_nano", "mistral_small_3_2"]

pytestmark = pytest.mark.filterwarnings("ignore:the chat template makes no use")


def with_ids(name, calls):
    return [one | {"id": f"abcdefgh{n}"} for n, one in enumerate(calls)] if name == "mistral_small_3_2" else calls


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


@pytest.mark.parametrize("name", CALLING)
def test_a_real_templates_answers_are_parsed_back(name):
    pipe, thinks = chats.pipeline(name), name in THINKING
    arguments = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinks}}
    base = {"role": "assistant", "content": "", **({"reasoning_content": "Let me\nsee."} if thinks else {})}
    calls = with_ids(name, CALLS[:1] if name == "gptoss" else CALLS)
    for message in ({**base, "content": "It is <b>2</b>,\n\nI think."}, {**base, "tool_calls": calls}):
        assert read(pipe, written(pipe, message, **arguments), **arguments) == message


TAGS = ["</tool_call>", "<tool_call>x", "</parameter>.", "<parameter>", "</function>", "[ARGS]", "}", "</arg_value>."]
TEXTS = st.lists(st.sampled_from([*TAGS, "a", " ", "é", '"', "\\", "\n.", "00501", ",b:", "\1"]), max_size=4).map(
    "".join
)
KEYS = st.sampled_from(["a", "B", "max-age", "x.y", "two words", "é", "1"])
NUMBERS = st.integers(-(10**30), 10**30) | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
)
KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def tool_for(arguments, form):
    """One that takes these arguments, with their types in one of several places."""
    kinds = {key: KINDS.get(type(value), "null") for key, value in arguments.items()}
    made = tool("f", **{key: {"type": kind} for key, kind in kinds.items()})
    schema = made["function"]["parameters"]
    if form == "union":
        schema["properties"] |= {key: {"type": [kind, "null"], "description": ""} for key, kind in kinds.items()}
    elif form != "plain":
        inner, schema["properties"] = {"properties": schema["properties"]}, {}
        schema |= {"$ref": "#/$defs/a", "$defs": {"a": inner}} if form == "$ref" else {form: [inner]}
    return made


@pytest.mark.parametrize("name", CALLING)
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.sampled_from(["plain", "union", "anyOf", "allOf", "$ref"]))
def test_any_call_makes_the_round_trip(name, arguments, form):
    assume(not (name.startswith("glm") and "<tool_call>x" in str(arguments)))  # There, that begins another call.
    pipe, settings = chats.pipeline(name), {"tools": [tool_for(arguments, form)]}
    settings["chat_template_kwargs"] = {"enable_thinking": name in THINKING}
    message = {"role": "assistant", "content": "", "tool_calls": with_ids(name, [call("f", **arguments)])}
    message |= {"reasoning_content": "Hm."} if name in THINKING else {}
    parsed = read(pipe, written(pipe, message, **settings), **settings)
    assert json.dumps(parsed, sort_keys=True) == json.dumps(message, sort_keys=True)  # So 1, 1.0 and true differ.


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "integer"]}, "00501", "00501"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"properties": {"x": {}}}, '{"x": 1}', {"x": 1}),
        ({"type": "integer"}, "many", "many"),
        ({"type": "string"}, '"true"', '"true"'),
        ({"type": "string"}, "<rig><parameter>9</parameter></rig>", "<rig><parameter>9</parameter></rig>"),
    ],
)
def test_a_value_with_no_quotes_fits_its_schema_and_loses_nothing(schema, text, value):
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert read(chats.pipeline("qwen3_5_nothink"), text, tools=[tool("f", a=schema)])["tool_calls"] == [
        call("f", a=value)
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", '{"name": "ferry", "parameters": {"decks": 2}}'),
        ("qwen2_5", 'Write <tool_call>{"name": "ferry", "arguments": {}}</tool_call> so.'),
        ("qwen3_coder", "<tool_call>\n<function=ferry>\n</function>\n</tool_call>"),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["no tools", "other tools"])
def test_a_tool_that_was_not_offered_is_not_called(name, text, tools):
    assert read(chats.pipeline(name), text, tools=tools) == {"role": "assistant", "content": text}


def test_deepseek_is_told_of_the_tools():
    pipe = chats.pipeline("deepseekv3_v5")
    prompt = pipe.tokenizer.decode(task(pipe, [{"role": "system", "content": "Be brief."}, *QUESTION], tools=TOOLS).ids)
    assert re.search(r'Be brief\..*"name": "clock".*NAME<.tool.sep.>.*Go\.', prompt, re.DOTALL)


LLAMA_CALL, F = '{"name": "f", "parameters": {}}', {"tool_calls": [call("f")]}
GRANITE = "{% for m in messages %}<|start_of_role|>{{ m.content }}{% endfor %}{# <|tool_call|> #}"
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
        ("qwen3", None, "<think>A</think>\n<think>B</think>C", {"reasoning_content": "AB", "content": "C"}),
        ("llama3_1", None, f"{LLAMA_CALL} Done.", {**F, "content": " Done."}),
        ("llama3_1", None, f"{LLAMA_CALL}; {LLAMA_CALL}<|eom_id|>", {"tool_calls": [call("f")] * 2}),
        ("mistral_medium_3_5", None, "[TOOL_CALLS]f[ARGS]{} Done.</s>", {**F, "content": " Done."}),
        ("smollm", GRANITE, '<|tool_call|>[{"name": "f", "arguments": {}}]', F),
        ("gptoss", None, "<|channel|>analysis to=functions.f <|constrain|>json<|message|>{}<|call|>", F),
        ("gptoss", None, " to=functions.f<|channel|>analysis code<|message|>{}<|call|>", F),
        ("gptoss", None, "<|channel|>final <|constrain|>json<|message|>{}<|return|>", {"content": "{}"}),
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
    assert read(chats.pipeline(name, source), text, tools=TOOLS) == {"role": "assistant", "content": "", **expected}


def test_calls_reach_a_template_that_reads_only_content():
    pipe, message = chats.pipeline("smollm", SMOLLM3), {"role": "assistant", "content": "Hm.", "tool_calls": CALLS}
    assert read(pipe, written(pipe, message).removeprefix("<|im_start|>"), tools=TOOLS) == message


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
        (
            "qwen3_coder",
            "<tool_call>\n<function=add>\n<parameter=note>\nx\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        ),
        ("qwen2_5", '<tool_call>{"name": "add", "arguments": {"a": 1, "a": 2}}</tool_call>'),
        ("mistral_medium_3_5", "[TOOL_CALLS]add[ARGS]{"),
    ],
)
def test_a_malformed_call_stays_in_the_content(name, text):
    for end in ("", chats.ends(name)[0]):
        assert read(chats.pipeline(name), text + end, tools=TOOLS) == {"role": "assistant", "content": text}


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "clock"}', "\n", "Z", "<", "<|im_start|>"]


@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_no_letter_is_lost_in_any_order_of_tags(pieces):
    message = read(chats.pipeline("qwen3"), "".join(pieces), tools=TOOLS)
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


def test_a_constraint_cannot_finish_what_the_prompt_has_begun():
    pipe, chat = chats.pipeline("qwen2_5"), [*QUESTION, {"role": "assistant", "content": '{"de'}]
    with pytest.raises(ValueError, match="could not fit json_schema as a whole"):
        task(pipe, chat, json_schema={"type": "object"})
    new_turn = task(pipe, chat, json_schema={"type": "object"}, continue_final_message=False)
    assert pipe.tokenizer.decode(new_turn.ids).endswith('{"de<|im_end|>\n<|im_start|>assistant\n')
    with pytest.raises(ValueError, match="inside a call"):
        task(pipe, [*QUESTION, {"role": "assistant", "content": '<tool_call>{"na'}], tools=TOOLS, tool_choice="auto")


@pytest.mark.parametrize(
    ("name", "text", "stop", "reasoning", "content"),
    [
        ("qwen3", "<think>Wide?\n\nVery.</think>yes\n\nno", "\n\n", "Wide?\n\nVery.", "yes"),
        ("qwen3_5_think", "A\n\nB</think>\n\nyes\n\nno", "\n\n", "A\n\nB", "yes"),
        ("mistral_medium_3_5", "[THINK]A.B[/THINK]yes.no", ".", "A.B", "yes"),
        ("qwen3", "<think>A</think>yes", "</think>", "A", ""),
        ("qwen3", "Say <think>A.B", ".", None, "Say <think>A"),
    ],
)
def test_only_its_closing_tag_stops_a_thought(name, text, stop, reasoning, content):
    message = read(chats.pipeline(name), text, stop=stop)
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


def test_a_chat_needs_no_parser(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.6")
    assert task(chats.pipeline("qwen3")).reading is None
    with pytest.raises(ImportError, match=r"transformers 5\.27"):
        task(chats.pipeline("qwen3"), response_template=OWN)


def test_results_and_chunks_carry_the_message_and_the_next_turn_keeps_the_cache():
    pipe, message = chats.pipeline("qwen3"), {"role": "assistant", "content": "", "reasoning_content": "Hm."}
    message["tool_calls"] = CALLS[1:]
    script, session = Script.of(pipe.tokenizer, written(pipe, message)), pipe.session()
    options = {"transform": script, "tools": TOOLS[1:2]}
    result = session(QUESTION, **options).generations[0][0]
    assert (result.message, result.stop_string) == (message, None)
    template = {"tools": options["tools"], "add_generation_prompt": True}
    assert result.prompt_tokens == pipe.tokenizer.apply_chat_template(QUESTION, **template)["input_ids"]
    chunks = list(pipe.stream(QUESTION, **options))
    assert joined(chunk.delta for chunk in chunks) == message
    assert sum("reasoning_content" in chunk.delta for chunk in chunks) == len("Hm.")
    assert result.truncate(1.0).message is None

    [[later]] = session([*QUESTION, result.message, {"role": "tool", "content": "noon"}], **options).generations
    assert later.cached_tokens >= len(result.prompt_tokens) + len(result.tokens) - 1

    for stop in ("</tool_call>", "<|im_end|>"):
        stopped = pipe(QUESTION, stop=["never", stop], **options).generations[0][0]
        assert (stopped.message, stopped.stop_string) == (message, stop)
    plain = pipe("Go.", transform=script, stop="m.").generations[0][0]
    assert (plain.message, plain.stop_string, plain.prompt_tokens) == (None, "m.", pipe.tokenizer.encode("Go."))

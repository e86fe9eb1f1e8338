"""Tools and thoughts, under Qwen3's own chat template."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import openai
import pydantic
import pytest
from support.text import chats
from support.text.serving import NAME, serving

from jaxgen import transforms as tx

ADD = chats.tool("add", ["x", "y"], x={"type": "integer"}, y={"type": "integer"})
PING = chats.tool("ping", ["at"], at={"const": 1})
PING["function"]["parameters"]["additionalProperties"] = False
ISBN = {"type": "string", "format": "isbn"}
CALL = '<tool_call>\n{{"name": "add", "arguments": {{"x": {}, "y": 2}}}}\n</tool_call>'
FIRST, SECOND = f"<think>\nAdd.\n</think>\n\n{CALL.format(40)}\n{CALL.format(1)}", "It is 42."


class Agent(tx.Transform):
    """Calls tools in its first turn, and answers once the prompt has an earlier turn's call and its reply."""

    first: chats.Script
    second: chats.Script
    end: int

    takes_padding = True

    def __call__(self, logits, context=None):
        turns = ((context.tokens == self.end) & context.mask).sum(axis=-1, keepdims=True)
        return jnp.where(turns > 2, self.second(logits, context), self.first(logits, context))


@pytest.fixture(scope="module")
def pipe():
    return chats.pipeline("qwen3")


@pytest.fixture(scope="module")
def served(pipe):
    scripts = (chats.Script.of(pipe.tokenizer, text) for text in (FIRST, SECOND))
    with serving(pipe, transform=Agent(*scripts, pipe.tokenizer.eos_token_id), do_sample=False) as served:
        yield served


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_calls_and_thoughts_whole_and_streamed(served):
    [whole] = served.chat(chats.QUESTION, tools=[ADD]).choices
    with served.client.chat.completions.stream(model=NAME, messages=chats.QUESTION, tools=[ADD]) as stream:
        [joined] = stream.get_final_completion().choices
    for choice in (whole, joined):
        message = choice.message
        assert calls_of(message) == [("add", {"x": 40, "y": 2}), ("add", {"x": 1, "y": 2})]
        assert (choice.finish_reason, message.reasoning_content, message.reasoning) == ("tool_calls", "Add.", "Add.")
        assert len({call.id for call in message.tool_calls}) == 2
    assert whole.message.content is None


def test_a_message_that_is_sent_back_is_the_pipelines_own(served, pipe):
    message = served.chat(chats.QUESTION, tools=[ADD]).choices[0].message
    replies = [{"role": "tool", "tool_call_id": call.id, "content": "42"} for call in message.tool_calls]
    options = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": False}}
    reply = served.chat([*chats.QUESTION, message.model_dump(), *replies], tools=[ADD], extra_body=options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (SECOND, "stop")
    assert reply.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens / 2

    calls = [chats.call("add", x=x, y=2) for x in (40, 1)]
    own = {"role": "assistant", "content": "", "reasoning_content": "Add.", "tool_calls": calls}
    template = {"tools": [ADD], "enable_thinking": False, "add_generation_prompt": True, "return_dict": False}
    assert reply.prompt_token_ids == pipe.tokenizer.apply_chat_template([*chats.QUESTION, own, *replies], **template)


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({"tools": [ADD], "tool_choice": "none"}, []),
        ({"tools": [ADD], "tool_choice": "auto"}, [("add", {"x": 40, "y": 2}), ("add", {"x": 1, "y": 2})]),
        ({"tools": [ADD], "parallel_tool_calls": False}, [("add", {"x": 40, "y": 2})]),
        (
            {"tools": [ADD], "response_format": {"type": "json_object"}},
            [("add", {"x": 40, "y": 2}), ("add", {"x": 1, "y": 2})],
        ),
        ({"tools": [ADD, PING], "tool_choice": PING, "parallel_tool_calls": False}, [("ping", {"at": 1})]),
    ],
)
def test_tool_choice_holds_for_a_model_that_would_rather_add(served, fields, calls):
    [choice] = served.chat(chats.QUESTION, **fields).choices
    assert (calls_of(choice.message), choice.message.reasoning) == (calls, "Add.")
    assert (choice.finish_reason == "tool_calls") == bool(calls)


def test_a_required_call_and_a_strict_tool_fit_the_schema(served):
    strict = {**PING, "function": {**PING["function"], "strict": True}}
    for fields in ({"tools": [PING], "tool_choice": "required"}, {"tools": [strict]}):
        calls = calls_of(served.chat(chats.QUESTION, **fields).choices[0].message)
        assert calls and all(call == ("ping", {"at": 1}) for call in calls)


def test_auto_holds_only_strict_tools_to_their_schemas(served):
    reordered = chats.tool("add", y={"type": "integer"}, x={"type": "integer"})
    strict = {**PING, "function": {**PING["function"], "strict": True}}
    for tools in ([reordered], [reordered, strict]):
        calls = calls_of(served.chat(chats.QUESTION, tools=tools, tool_choice="auto").choices[0].message)
        assert calls == [("add", {"x": 40, "y": 2}), ("add", {"x": 1, "y": 2})]


def test_with_tools_an_answer_that_calls_none_fits_the_response_format(served, pipe):
    earlier = [{"role": "assistant", "content": "Hm."}, *chats.QUESTION]
    form, four = {"type": "json_object", "schema": {"const": 42}}, {pipe.tokenizer.convert_tokens_to_ids("4"): 20}
    assert (
        served.chat([*chats.QUESTION, *earlier], tools=[ADD], response_format=form, logit_bias=four)
        .choices[0]
        .message.content
        == "42"
    )


def test_tools_in_an_unknown_syntax_are_refused():
    with serving(chats.pipeline("smollm", "{{ tools }}{{ messages }}")) as served:
        status, reply = served.ask("/v1/chat/completions", {"messages": chats.QUESTION, "tools": [ADD]})
    assert (status, reply["error"]["param"]) == (400, "tools")


def test_a_schema_follows_a_thought_that_has_a_budget(served):
    fields = {"response_format": {"type": "json_object", "schema": {"const": 42}}, "thinking_token_budget": 3}
    message = served.chat(chats.QUESTION, tools=[ADD], tool_choice="none", extra_body=fields).choices[0].message
    assert (message.reasoning, message.content) == ("Ad", "42")


def test_with_no_tools_a_choice_that_needs_none_changes_nothing(served):
    fields = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}
    assert served.chat(chats.QUESTION, max_tokens=4, **fields).choices[0].message.reasoning == "Ad"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_choice": PING}, "tool_choice is 'ping'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"strict": True, "schema": ISBN}}}, "'isbn'"),
        ({"tools": [chats.tool("add", ["x"], x={"type": "cat"})], "tool_choice": "required"}, "cat"),
    ],
)
def test_what_cannot_be_held_to_is_refused(served, fields, message):
    status, reply = served.ask("/v1/chat/completions", {"messages": chats.QUESTION, "tools": [ADD], **fields})
    assert status == 400 and message in reply["error"]["message"]


@pytest.mark.slow
def test_an_inspect_task_with_a_tool(served, tmp_path):
    """inspect-ai pins other versions of some of the tests' packages, so it has an environment of its own."""
    python, environment = tmp_path / "venv/bin/python", {**os.environ, "PYTHONPATH": ""}
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "inspect-ai", "openai"]
    subprocess.run(install, env=environment, check=True)
    environment |= {"JAXGEN_BASE_URL": served.url, "JAXGEN_API_KEY": "none", "no_proxy": "127.0.0.1"}
    environment |= {"XDG_DATA_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    command = [python, Path(__file__).with_name("inspect_task.py"), f"openai-api/jaxgen/{NAME}"]
    ran = subprocess.run(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    assert json.loads(ran.stdout.splitlines()[-1]) == {"status": "success", "accuracy": 1.0, "replies": ["42", "3"]}


FLAT_ADD = {"type": "function", **ADD["function"]}


def summary_of(response):
    def of_item(item):
        return (item.name, json.loads(item.arguments)) if item.type == "function_call" else item.content[0].text.strip()

    return [of_item(item) for item in response.output]


def test_the_responses_api_calls_thinks_and_answers_whole_and_streamed(served, pipe):
    asked = {"model": NAME, "input": "Go.", "tools": [FLAT_ADD]}
    raw = served.client.responses.with_raw_response.create(**asked)
    whole = openai.types.responses.Response.model_validate(json.loads(raw.text))  # Strictly, as the client does not.
    with served.client.responses.stream(**asked) as stream:
        events, joined = list(stream), stream.get_final_response()
    assert summary_of(whole) == summary_of(joined) == ["Add.", ("add", {"x": 40, "y": 2}), ("add", {"x": 1, "y": 2})]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type, whole.status) == ("response.created", "response.completed", "completed")
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens

    calls = whole.output[1:]
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": "42"} for call in calls]
    items = [*chats.QUESTION, *(item.model_dump() for item in whole.output), *outputs]
    events = list(served.client.responses.create(**asked | {"input": items}, stream=True))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == SECOND
    message = {"role": "assistant", "content": "", "reasoning_content": whole.output[0].content[0].text}
    message["tool_calls"] = [chats.call("add", **json.loads(call.arguments)) for call in calls]
    chat = [*chats.QUESTION, message, *[{"role": "tool", "content": "42"}] * 2]
    ids = pipe.tokenizer.apply_chat_template(chat, tools=[ADD], add_generation_prompt=True, return_dict=False)
    assert events[-1].response.usage.input_tokens == len(ids)


def test_the_responses_api_gives_structured_output_and_says_when_it_is_cut(served):
    class Verdict(pydantic.BaseModel):
        fine: bool

    asked = {"model": NAME, "input": "Go.", "instructions": "Be brief."}
    plain = {"chat_template_kwargs": {"enable_thinking": False}}
    assert isinstance(
        served.client.responses.parse(**asked, text_format=Verdict, extra_body=plain).output_parsed, Verdict
    )
    cut = served.client.responses.create(**asked, max_output_tokens=4)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        4,
    )


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "runs no tool itself"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type", "input_text"),
        ({"input": [{"role": "judge", "content": "a"}]}, "input", "one of system"),
        ({"input": None}, "input", "input is required"),
        ({"max_output_tokens": 10**6}, "input", "maximum context length"),
    ],
)
def test_what_the_responses_api_cannot_do_gets_a_400_that_says_why(served, fields, param, message):
    status, body = served.ask("/v1/responses", {"input": "Go.", **fields})
    assert (status, body["error"]["param"]) == (400, param)
    assert message in body["error"]["message"]


@pytest.mark.slow
def test_a_pydantic_ai_agent_with_its_default_settings_calls_a_tool(served, monkeypatch):
    import pydantic_ai

    for name, value in {"OPENAI_BASE_URL": served.url, "OPENAI_API_KEY": "key", "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    agent, called = pydantic_ai.Agent(f"openai:{NAME}"), []

    @agent.tool_plain
    def add(x: int, y: int) -> int:
        called.append((x, y))
        return x + y

    assert agent.run_sync("Go.").output == SECOND
    assert sorted(called) == [(1, 2), (40, 2)]

"""Bad requests, limits and the API key."""

import contextlib
import socket

import openai
import pytest
from support.text.serving import serving
from support.text.spelling import pipeline

from jaxgen.server import create_app

CHAT = [{"role": "user", "content": "a"}]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"prompt": None}, "prompt", "prompt is required"),
        ({"prompt": []}, "prompt", "must be a string"),
        ({"prompt": ["a", 1]}, "prompt[1]", "must be a string"),
        ({"prompt": [10**6]}, "prompt", "the id 1000000"),
        ({"prompt": ["a", "\ud800"]}, "prompt", "prompt[1]: character 0"),
        ({"max_tokens": -1}, "max_tokens", "whole number"),
        ({"max_tokens": True}, "max_tokens", "got true"),
        ({"temperature": "0.7"}, "temperature", "a number"),
        ({"temperature": float("nan")}, "temperature", "got NaN"),
        ({"repetition_penalty": 0}, None, "repetition_penalty"),
        ({"n": 129}, "n", "from 1 to 128"),
        ({"n": 128, "prompt": ["a"] * 9}, "n", "the limit is 1,024"),
        ({"logprobs": 21}, "logprobs", "from 0 to 20"),
        ({"stop": ["a", ""]}, "stop[1]", "1 to 256 characters"),
        ({"logit_bias": {"cat": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "the id 9999"),
        ({"stop_token_ids": [9999]}, "stop_token_ids", "the id 9999"),
        ({"best_of": 3}, "best_of", "not supported"),
        ({"suffix": "b"}, "suffix", "not supported"),
        ({"temprature": 1}, "temprature", "did you mean 'temperature'"),
        ({"generation_config": "config.json"}, "generation_config", "not supported"),
        (with_schema({"type": "cat"}), None, "cat"),
        ({"messages": []}, "messages", "one or more"),
        ({"messages": [{"role": "User", "content": "a"}]}, "messages[0].role", "one of system"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "a string"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages", "no tools here"),
        ({"messages": CHAT, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"messages": CHAT, "max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
        ({"messages": CHAT, "tools": [{"function": {"name": "f"}}]}, "tools", "makes no use of it"),
        ({"messages": CHAT, "tool_choice": "required"}, "tool_choice", "there are no tools"),
        ({"messages": CHAT, "tool_choice": "any"}, "tool_choice", "auto, none, required or a function"),
        ({"messages": CHAT, "tool_choice": {"function": {"name": "none"}}}, "tool_choice.function.name", "other than"),
        ({"messages": CHAT, "reasoning_effort": "low"}, "reasoning_effort", "makes no use of it"),
        ({"messages": CHAT * 4097}, "messages", "the limit is 4,096"),
        ({"messages": CHAT, "tools": [{}] * 513}, "tools", "the limit is 512"),
        ({"messages": CHAT, "continue_final_message": True}, "messages", "last message of the assistant's"),
        ({"messages": CHAT, "modalities": ["audio"]}, "modalities", "not supported"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "cannot set"),
    ],
)
def test_a_bad_request_is_refused_by_name(served, fields, param, message):
    path, body = ("chat/", fields) if "messages" in fields else ("", {"prompt": "a", **fields})
    status, reply = served.ask(f"/v1/{path}completions", {**body, "stream": True})
    assert (status, reply["error"]["type"], reply["error"]["param"]) == (400, "invalid_request_error", param)
    assert message in reply["error"]["message"]
    assert served.pending == 0


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b'{"prompt": ', 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"\xff\xfa\xfb", 400),
        ("/v1/completions", b"[" * 10**5, 400),
        ("/v1/completions", b'{"prompt": "a", "model": "other"}', 404),
        ("/v1/completions", None, 405),
        ("/v1/models/other", None, 404),
        ("/v1/embeddings", b"{}", 404),
        ("/docs", None, 404),
    ],
    ids=range(9),
)
def test_every_error_has_openais_shape(served, path, body, status):
    got, reply = served.ask(path, body)
    assert (got, reply["error"].keys()) == (status, {"message", "type", "param", "code"})


def test_a_large_body_is_refused_before_it_is_read(served):
    assert served.ask("/v1/completions", b"", **{"Content-Length": str(2**23 + 1)})[0] == 413
    assert served.ask("/v1/completions", iter([b" " * 2**20] * 9))[0] == 413


def test_a_text_that_is_too_long_has_openais_code(served):
    rotary = pipeline("smollm2")
    with serving(rotary) as other:
        for server, context in ((served, 48), (other, rotary.model.trained_positions)):
            for length, fields in ((context + 1, {}), (context, {}), (context - 2, {"max_tokens": 3})):
                with pytest.raises(openai.BadRequestError) as caught:
                    server.complete([200] * length, **fields)
                assert caught.value.code == "context_length_exceeded"


def test_a_huge_text_is_refused_before_it_is_tokenised(monkeypatch):
    pipe, lengths = pipeline("smollm2"), []
    encode = type(pipe.tokenizer).__call__
    monkeypatch.setattr(type(pipe.tokenizer), "__call__", lambda *a, **k: lengths.append(len(a[1])) or encode(*a, **k))
    text, call = "a " * 4_000_000, {"function": {"name": "f"}}
    with serving(pipe) as served:
        for path, body in (("", {"prompt": text}), ("chat/", {"messages": [{"role": "user", "content": text}]})):
            assert served.ask(f"/v1/{path}completions", body)[1]["error"]["code"] == "context_length_exceeded"
        assert served.ask("/v1/chat/completions", {"messages": CHAT, "tools": [call] * 50_000})[0] == 400
    assert max(lengths) <= 2**17


def test_only_the_pages_and_hosts_that_are_named_may_call(served, pipe):
    body, page = {"prompt": "a", "max_tokens": 0}, "http://page.test"
    status, reply = served.ask("/v1/completions", body, **{"Origin": page, "Content-Type": "text/plain"})
    assert (status, reply["error"]["code"]) == (403, "origin_not_allowed")
    with serving(pipe, allowed_origins=[page], allowed_hosts=["127.0.0.1"]) as other:
        with contextlib.closing(other.send("/v1/completions", body, Origin=page)) as connection:
            response = connection.getresponse()
            assert (response.status, response.headers["access-control-allow-origin"]) == (200, page)
        with contextlib.closing(other.send("/v1/completions", body, Host="page.test")) as connection:
            assert connection.getresponse().status == 400


def test_no_address_or_file_is_read_for_a_client(served, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/x"
        picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        schemas = {"$ref": url}, {"$ref": file.as_uri()}, str(file)
        for fields in ({"messages": picture}, *map(with_schema, schemas)):
            assert served.ask("/v1/chat/completions", {"messages": CHAT, **fields})[0] == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_the_api_key_guards_all_but_health(pipe):
    with serving(pipe, api_key="key") as served:
        assert served.complete("a", max_tokens=0).choices[0].text == ""
        assert served.ask("/health")[0] == 200
        for path, body in (("models", None), ("models/tiny", None), ("completions", {}), ("chat/completions", {})):
            for headers in ({}, {"Authorization": "Bearer keyé"}, {"Authorization": "Basic key"}):
                status, reply = served.ask(f"/v1/{path}", body, **headers)
                assert (status, reply["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize("options", [{"api_key": ""}, {"top_p": 2}, {"max_queue": 0}, {"include_prompt": True}])
def test_a_bad_argument_fails_when_the_app_is_made(pipe, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        create_app(pipe, **options)

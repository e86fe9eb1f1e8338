"""What the `openai` package gets from a real server, compared with the pipeline."""

import asyncio
import json
from unittest import mock

import jax
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.text.serving import NAME, serving
from support.text.spelling import pipeline, reciting

import jaxgen
from jaxgen import constraints, decode
from jaxgen import transforms as tx

CHAT = [{"role": "user", "content": "the cat"}]
SAMPLED = {"do_sample": True, "top_k": 0, "seed": 1}
IDS = {"return_token_ids": True}


def flat(output):
    return [result for results in output.generations for result in results]


def near(values):
    return pytest.approx(values, abs=1e-4)


def test_models_and_health(served):
    assert [model.id for model in served.client.models.list()] == [NAME]
    assert served.client.models.retrieve(NAME).object == "model"
    assert served.ask("/health") == (200, {"status": "ok", "pending": 0})


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"temperature": 0, "top_p": 0.5}, {}),
        ({"temperature": 0, "n": 2}, {"do_sample": True, "temperature": 0, "num_return_sequences": 2}),
        ({"seed": 1, "n": 2}, {**SAMPLED, "num_return_sequences": 2}),
        ({"seed": 1, "top_k": -1, "user": "me", "best_of": 1, "stop": None}, SAMPLED),
        (
            {"seed": 1, "temperature": 0.7, "top_p": 0.8, "top_k": 9, "min_p": 0.3, "repetition_penalty": 1.5},
            {**SAMPLED, "temperature": 0.7, "top_p": 0.8, "top_k": 9, "min_p": 0.3, "repetition_penalty": 1.5},
        ),
        (
            {"temperature": 0, "presence_penalty": 0.5, "frequency_penalty": 2, "logit_bias": {"200": 9}},
            {"transform": tx.chain(tx.presence_penalty(0.5), tx.frequency_penalty(2), tx.sequence_bias({(200,): 9}))},
        ),
        ({"temperature": 0, "response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_each_field_means_what_the_pipelines_argument_does(served, pipe, fields, arguments):
    prompts = ["the cat", "the cat", "b é"]
    expected = flat(pipe(prompts, max_new_tokens=8, **arguments))
    reply = Completion.model_validate(served.complete(prompts, max_tokens=8, extra_body=fields | IDS).to_dict())
    assert [(c.index, c.text, c.token_ids, c.finish_reason) for c in reply.choices] == [
        (index, result.text, result.tokens, result.finish_reason) for index, result in enumerate(expected)
    ]
    read, made = sum(map(len, pipe.tokenizer(prompts).input_ids)), sum(len(result.tokens) for result in expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (read, made)
    assert reply.usage.total_tokens == read + made


def test_prompts_may_be_ids(served, pipe):
    ids, expected = pipe.tokenizer("the cat").input_ids, flat(pipe("the cat", max_new_tokens=8))[0].text
    for prompt, count in ((ids, 1), ([ids, ids], 2)):
        choices = served.complete(prompt, max_tokens=8, temperature=0, extra_body=IDS).choices
        assert [(choice.text, choice.prompt_token_ids) for choice in choices] == [(expected, ids)] * count


def test_stops_and_a_result_that_fails():
    pipe = reciting("small", {"a": " the cat END sat"})
    cat = pipe.tokenizer.convert_tokens_to_ids("▁cat")
    with serving(pipe, do_sample=False) as served:
        for fields, text in (
            ({}, " the cat END sat"),
            ({"stop": "t E"}, " the ca"),
            ({"stop_token_ids": [cat]}, " the cat"),
            ({"stop_token_ids": [200]}, " the cat END sat"),
        ):
            [choice] = served.complete("a", extra_body=fields).choices
            assert (choice.text, choice.finish_reason) == (text, "stop")
    with serving(pipe, suppress_tokens=list(range(pipe.model.vocab_size))) as served:
        status, reply = served.ask("/v1/completions", {"prompt": "a"})
        assert (status, reply["error"]["type"]) == (500, "server_error")


def test_the_default_length_is_cut_to_the_context(served):
    fields = {"temperature": 0, "logit_bias": {"2": -100}}
    assert served.complete("a", **fields).usage.completion_tokens == 16
    assert served.complete([200] * 40, **fields).usage.total_tokens == 48
    assert served.chat(CHAT, **fields).usage.total_tokens == 48


@pytest.mark.parametrize("max_tokens", [0, 8])
def test_echo_has_the_scores_of_the_prompt_and_then_of_the_result(served, pipe, max_tokens):
    prompt = "the cat é sat"
    [scored], [result] = pipe.score(prompt, top_logprobs=2), flat(pipe(prompt, max_new_tokens=max_tokens))
    fields = {"max_tokens": max_tokens, "temperature": 0, "echo": True, "logprobs": 2}
    choice, lone = served.complete([prompt, ""], **fields, extra_body={"prompt_logprobs": 1}).choices
    assert (choice.text, lone.logprobs.token_logprobs[0], lone.prompt_logprobs) == (prompt + result.text, None, [None])

    got = choice.logprobs
    assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
    assert got.token_logprobs[1:] == near(scored.logprobs + result.logprobs)
    assert "".join(got.tokens) == choice.text
    assert all(choice.text.startswith(token, at) for token, at in zip(got.tokens, got.text_offset, strict=True))
    assert [top[token] for top, token in zip(got.top_logprobs[1:], got.tokens[1:], strict=True)] == got.token_logprobs[
        1:
    ]
    for top, expected in zip(got.top_logprobs[1:], scored.top_logprobs, strict=False):
        assert sorted(top.values(), reverse=True)[:2] == near(expected)

    rows = choice.prompt_logprobs[1:]
    assert [row[str(id)]["logprob"] for row, id in zip(rows, scored.tokens, strict=True)] == near(scored.logprobs)
    assert [row[str(top[0])]["rank"] for row, top in zip(rows, scored.top_tokens, strict=True)] == [1] * len(rows)
    logits = decode.score(pipe.model, [pipe.tokenizer(prompt).input_ids], return_logits="raw").logits[0, 1:]
    ranks = [1 + (own > own[id]).sum() for own, id in zip(logits, scored.tokens, strict=True)]
    assert [row[str(id)]["rank"] for row, id in zip(rows, scored.tokens, strict=True)] == ranks


def test_a_stream_adds_up_to_the_whole_response(served):
    fields = {"max_tokens": 8, "seed": 1, "n": 2, "echo": True, "logprobs": 2, "stop": ["a", "e"], "extra_body": IDS}
    whole = served.complete(["the cat", "b"], **fields)
    *events, last = served.complete(["the cat", "b"], **fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage, {event.usage for event in events}) == ([], whole.usage, {None})
    for choice in whole.choices:
        parts = [part for event in events for part in event.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [id for part in parts[1:] for id in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            assert [one for part in parts for one in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)


def test_a_chat_whole_and_streamed_from_the_async_client(served, pipe):
    expected = flat(pipe(CHAT, max_new_tokens=8, num_return_sequences=2, top_logprobs=2, **SAMPLED))
    fields = {"model": NAME, "messages": CHAT, "max_completion_tokens": 8, "seed": 1, "n": 2}
    fields |= {"logprobs": True, "top_logprobs": 2, "extra_body": IDS}

    async def both():
        async with served.async_client() as client:
            create = client.chat.completions.create
            whole, stream = await asyncio.gather(create(**fields), create(**fields, stream=True))
            return whole, [event async for event in stream]

    whole, events = asyncio.run(both())
    ChatCompletion.model_validate(whole.to_dict())
    assert whole.prompt_token_ids == expected[0].prompt_tokens
    assert len({ChatCompletionChunk.model_validate(event.to_dict()).id for event in events}) == 1
    for choice, result in zip(whole.choices, expected, strict=True):
        parts = [part for event in events for part in event.choices if part.index == choice.index]
        assert choice.message.content == result.message["content"] == "".join(p.delta.content or "" for p in parts)
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", result.finish_reason)
        for entries in (choice.logprobs.content, [entry for part in parts[1:] for entry in part.logprobs.content]):
            assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == result.text
            assert [entry.logprob for entry in entries] == near(result.logprobs)
            assert [top.logprob for e in entries for top in e.top_logprobs] == near(sum(result.top_logprobs, []))  # noqa: RUF017


def test_the_bytes_of_a_character_in_two_tokens_and_the_last_turn():
    tok, begun = pipeline("small").tokenizer, [*CHAT, {"role": "assistant", "content": "a"}]
    ids = [tok.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in (CHAT, begun)]
    with serving(reciting("small", [(ids[0], "ø")]), do_sample=False) as served:
        entries = served.chat(CHAT, logprobs=True, top_logprobs=1).choices[0].logprobs.content
        assert [(entry.bytes, entry.top_logprobs[0].bytes) for entry in entries[:2]] == [([195],) * 2, ([184],) * 2]
        shown = served.complete(ids[0], extra_body={"skip_special_tokens": False})
        assert shown.choices[0].text == "ø</s>"
        new, continued = (
            served.chat(begun, max_tokens=0, extra_body={name: True, **IDS}).prompt_token_ids
            for name in ("add_generation_prompt", "continue_final_message")
        )
    assert new == ids[1]
    assert tok.decode(continued).endswith("[assistant]a")


def test_a_schema_holds_and_is_built_once(served, monkeypatch):
    monkeypatch.setattr(constraints, "json_schema", build := mock.Mock(wraps=constraints.json_schema))
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}
    for seed in (0, 1):
        [choice] = served.chat(CHAT, response_format=form, seed=seed).choices
        assert json.loads(choice.message.content) in ({"a": 1}, {"a": 2})
    assert build.call_count == 1


def test_usage_counts_cached_tokens(served):
    prompt = list(range(140, 170))
    first, second = (served.complete(prompt, max_tokens=8, temperature=0) for _ in range(2))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)] == [0, 30]


def test_the_users_own_rules_and_new_weights_are_what_is_served(pipe):
    rule = tx.no_repeat_ngram(1)
    with serving(pipe, transform=rule, do_sample=False, max_length=9) as served:
        expected = flat(pipe("a", transform=tx.chain(tx.sequence_bias({(200,): 50}), rule), max_length=9))[0]
        assert served.complete("a", logit_bias={"200": 50}).choices[0].text == expected.text
        assert expected.tokens.count(200) == 1
        assert served.complete("a", max_tokens=8).usage.completion_tokens == 8

        trained = jaxgen.Pipeline(jax.tree.map(lambda weight: weight * 2, pipe.model), pipe.tokenizer)
        served.app.state.engine.update_weights(trained.model)
        got = served.complete("the cat", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs
        assert got[1:] == near(trained.score("the cat")[0].logprobs)


@pytest.mark.slow
def test_a_strategy_of_the_users_cannot_be_overridden_in_silence(pipe):
    with serving(pipe, strategy=decode.Beam(3, 2)) as served:
        best = flat(pipe("a", max_new_tokens=8, strategy=decode.Beam(3, 2)))[0]
        assert [choice.text for choice in served.complete("a", max_tokens=8, temperature=0).choices] == [best.text]
        assert "".join(event.choices[0].text for event in served.complete("a", max_tokens=8, stream=True)) == best.text
        for name in ("n", "temperature"):
            status, reply = served.ask("/v1/completions", {"prompt": "a", name: 2})
            assert (status, reply["error"]["param"]) == (400, name)


@pytest.mark.slow
def test_an_encoder_decoder():
    pipe = pipeline("t5")
    with serving(pipe) as served:
        expected = flat(pipe("Hello", max_new_tokens=16))[0].text
        assert served.complete("Hello", temperature=0).choices[0].text == expected
        assert served.ask("/v1/completions", {"prompt": "a", "echo": True})[1]["error"]["param"] == "echo"

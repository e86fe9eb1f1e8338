"""`pipe.engine()`, and prompts with their own settings."""

import concurrent.futures
import threading

import jax
import numpy as np
import pytest
from support import toys
from support.checkpoints import tuned
from support.text.spelling import as_joined, joined, pipeline, reciting

import jaxgen
from jaxgen import transforms as tx
from jaxgen.text import PromptError

CHAT = [{"role": "user", "content": "the cat"}]
CALL = {"max_new_tokens": 8, "do_sample": True, "temperature": 0.9, "stop": "zzz"}
OWN = [
    {"prompt": "a", "seed": 7},
    {"prompt": "the cat", "seed": 7, "temperature": 0.2, "max_length": 9},
    {"messages": CHAT, "seed": 1, "regex": "[0-9]{2}"},
    {"prompt": [1, 5, 6], "do_sample": False, "temperature": None, "stop_strings": ["e"], "include_prompt": True},
]


@pytest.fixture(scope="module")
def pipe():
    return pipeline("small")


def alone(pipe, own):
    arguments = {name: value for name, value in (CALL | own).items() if name not in ("prompt", "messages")}
    for replaced, by in (("max_new_tokens", "max_length"), ("stop", "stop_strings")):
        arguments |= {replaced: None} if by in own else {}
    return pipe(own.get("prompt", own.get("messages")), **arguments).generations[0]


def essentials(results):
    return [(result.text, result.tokens, result.finish_reason) for result in results]


def test_a_prompt_with_its_own_settings_gets_what_it_gets_alone(pipe):
    out = pipe([*OWN, "b"], seed=3, **CALL)
    expected = [alone(pipe, own) for own in OWN] + [pipe(["b"] * 5, seed=3, **CALL).generations[4]]
    assert list(map(essentials, out.generations)) == list(map(essentials, expected))
    assert joined(pipe.stream([*OWN, "b"], seed=3, **CALL)) == as_joined(out)
    assert essentials(dict(pipe.as_completed(OWN[2], **CALL, choices=["no"]))[0]) == essentials(expected[2])
    assert pipe.score({"prompt": "a"}, " cat") == pipe.score("a", " cat")


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"temprature": 1.0}, "did you mean 'temperature'"),
        ({"seed": "x"}, "seed must be an int"),
        ({"batch_size": 2}, "whole call"),
        ({"messages": CHAT}, 'both "prompt" and "messages"'),
        ({"tools": [{"name": "f"}]}, "not a chat"),
    ],
)
def test_a_bad_setting_names_its_prompt(pipe, own, message):
    with pytest.raises(PromptError, match=f"prompt 1: .*{message}"):
        pipe(["a", {"prompt": "b", **own}], max_new_tokens=2)
    with pytest.raises(PromptError, match="prompt 0"):
        pipe.score({"prompt": "b", **own}, " cat")


def test_threads_submit_and_stream_and_each_gets_the_pipelines_answer(pipe):
    expected = [essentials(alone(pipe, own)) for own in OWN]

    def client(n):
        if n % 3:
            return essentials(engine.submit(OWN[n % 4], **CALL).result())
        return [
            (text, tokens, reason) for text, tokens, _, reason in joined(engine.stream(OWN[n % 4], **CALL)).values()
        ]

    with pipe.engine(batch_size=4) as engine, concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(client, range(24))) == expected * 6
        last = engine.submit("a", seed=7, **CALL)
    assert essentials(last.result(timeout=0)) == expected[0]
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit("a")


def test_leaving_a_stream_or_cancelling_frees_the_row_and_an_error_harms_nobody_else(pipe):
    def fails(logits, context):
        raise KeyError

    # Each would run for hours, in the only row.
    pipe = jaxgen.Pipeline(toys.transformer(vocab_size=pipe.model.vocab_size, num_hidden_layers=1), pipe.tokenizer)
    only_cat = tx.allow_tokens(pipe.tokenizer("cat").input_ids[1:])
    endless = {"max_new_tokens": 10**6, "eos_token_id": [], "transform": only_cat}
    with pytest.warns(UserWarning, match="trained on"), pipe.engine(batch_size=1) as engine:
        for _ in engine.stream("a", **endless):
            break
        engine.stream("a", **endless)
        assert engine.submit("a", **endless).cancel()
        with pytest.raises(PromptError, match="holds the id"):
            engine.submit([10**6])
        assert isinstance(engine.submit("a", transform=fails).exception(timeout=60), KeyError)
        assert essentials(engine.submit(OWN[0], **CALL).result(timeout=60)) == essentials(alone(pipe, OWN[0]))
    assert not any(thread.name == "jaxgen-engine" for thread in threading.enumerate())


def test_a_block_that_raises_cancels_what_is_left():
    with pytest.raises(KeyError), reciting("small", {}).engine(batch_size=1) as engine:
        futures = [engine.submit("a", max_new_tokens=50, eos_token_id=[]) for _ in range(20)]
        raise KeyError
    assert futures[-1].cancelled()


def test_a_later_turn_uses_the_cache_until_the_weights_change(pipe):
    prompt, new = list(range(4, 24)), jaxgen.Pipeline(tuned(pipe.model), pipe.tokenizer)
    options = {"max_new_tokens": 4, "eos_token_id": []}
    with pipe.engine() as engine:
        prompt += engine.submit(prompt, **options).result()[0].tokens
        assert engine.submit(prompt, **options).result()[0].cached_tokens == 24
        engine.update_weights(new.model)
        (after,) = engine.submit(prompt, **options).result()
    assert after.cached_tokens == 0
    assert after.logprobs == pytest.approx(new(prompt, **options).generations[0][0].logprobs, abs=1e-4)


def test_nothing_compiles_after_warm_up_and_the_stats_count(pipe, compilations):
    with pipe.engine(batch_size=2, cache_tokens=256) as engine:
        engine.warm_up(**CALL)
        compilations.clear()
        futures = [engine.submit(prompt, **CALL | {"temperature": 0.5}) for prompt in ("a", CHAT, "the cat " * 9)]
        results = [future.result()[0] for future in futures]
    stats = engine.stats()
    assert not compilations
    assert (stats.running, stats.waiting, stats.used_tokens, stats.cache_tokens) == (0, 0, 0, 256)
    assert stats.prompt_tokens == sum(len(result.prompt_tokens) for result in results)
    assert stats.generated_tokens == sum(len(result.tokens) for result in results)


def test_a_prompt_brings_its_own_model(pipe):
    def push(vector, hidden, layer, positions):
        return hidden + vector

    vectors = 3 * np.random.default_rng(0).standard_normal((2, pipe.model.hidden_state_widths[0]), np.float32)
    own = [jaxgen.models.intervene(pipe.model, jax.tree_util.Partial(push, vector)) for vector in vectors]
    out = pipe([{"prompt": "the cat", "model": model} for model in own] + ["the cat"], max_new_tokens=6)
    expected = [jaxgen.Pipeline(model, pipe.tokenizer)("the cat", max_new_tokens=6) for model in (*own, pipe.model)]
    tokens = [results[0].tokens for results in out.generations]
    assert tokens == [each.generations[0][0].tokens for each in expected] and len(set(map(tuple, tokens))) == 3
    with pytest.raises(PromptError, match=r"prompt 1: .* does not share"):
        pipe(["a", {"prompt": "a", "model": tuned(pipe.model)}])

"""A server's own fields, vLLM's fields, several models, and its metrics."""

import concurrent.futures
import contextlib

import jax
import openai
import pytest
from flax import nnx
from prometheus_client.parser import text_string_to_metric_families
from support.text.serving import NAME, serving

from jaxgen import Pipeline, models
from jaxgen import transforms as tx
from jaxgen.server import create_app


def favour(token, by=100.0):
    return tx.sequence_bias({(token,): by})


@pytest.fixture(scope="module")
def tuned(pipe):
    graph, factors, rest = nnx.split(models.add_lora(pipe.model, 2, key=jax.random.key(0)), nnx.LoRAParam, ...)
    return nnx.merge(graph, jax.tree.map(lambda x: jax.random.normal(jax.random.key(1), x.shape), factors), rest)


@pytest.fixture(scope="module")
def served(pipe, tuned):
    with serving(
        pipe, api_key="key", fields={"favour": favour, "chill": tx.temperature}, models={"tuned": tuned}
    ) as served:
        yield served


def tokens(served, model=NAME, **fields):
    body = {"max_tokens": 6, "temperature": 0, "seed": 0, "return_token_ids": True, **fields}
    return [
        choice.token_ids
        for choice in served.client.completions.create(model=model, prompt="the", extra_body=body).choices
    ]


def test_a_field_of_ones_own_becomes_a_transform(served):
    assert tokens(served, favour=140) == [[140] * 6]
    assert tokens(served, favour={"token": 141, "by": 90.0}) == [[141] * 6]
    assert tokens(served, favour={"token": 141, "by": 0.0}) == tokens(served)


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"favour": "140"}, "favour", "must be a number"),
        ({"favour": {"token": [True]}}, "favour", "must be a number"),
        ({"favour": [1] * 5000}, "favour", "more than 4,096"),
        ({"favour": {"tokn": 1}}, "favour", "unexpected keyword argument"),
        ({"chill": -1}, "chill", "temperature"),
        ({"favuor": 1}, "favuor", "did you mean 'favour'"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs", "with one of"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag", "not supported"),
        ({"structured_outputs": {"regex": "("}}, None, r"missing \)|unterminated"),
        ({"xtc": [0.5]}, "xtc", "must be"),
    ],
)
def test_bad_values_get_a_400(served, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        tokens(served, **fields)
    assert raised.value.param == param


SAMPLED = {"do_sample": True, "top_k": 0, "seed": 0}
SAMPLERS = {"top_n_sigma": 2.0, "typical_p": 0.9, "xtc": [0.5, 0.01], "dry": [2.0], "p_less": True}


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"structured_outputs": {"regex": "[a-c]{3}"}}, {"regex": "[a-c]{3}"}),
        ({"structured_outputs": {"choice": ["cat", "mat"]}}, {"choices": ["cat", "mat"]}),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, {"json_schema": {"type": "boolean"}}),
        ({"structured_outputs": {"grammar": 'start: "x" | "yz"'}}, {"grammar": 'start: "x" | "yz"'}),
        ({"favour": 2, "min_tokens": 3}, {"transform": favour(2), "min_new_tokens": 3}),
        ({"favour": 2, "ignore_eos": True}, {"transform": favour(2), "eos_token_id": []}),
        ({"favour": 229, "bad_words": ["the", "cat"]}, {"transform": favour(229), "bad_words": ["the", "cat"]}),
        ({"temperature": 1, **SAMPLERS}, SAMPLED | SAMPLERS),
        ({"use_beam_search": True, "n": 2}, {"num_beams": 2, "num_return_sequences": 2}),
    ],
    ids=lambda settings: ",".join(settings),
)
def test_each_field_means_what_the_pipelines_argument_does(served, pipe, fields, arguments):
    expected = pipe("the", max_new_tokens=6, **{"do_sample": False} | arguments).generations[0]
    assert tokens(served, **fields) == [result.tokens for result in expected]


def test_each_request_picks_its_model_for_its_tokens_and_its_prompts_scores(served, pipe, tuned):
    own = {NAME: pipe, "tuned": Pipeline(tuned, pipe.tokenizer)}
    assert [model.id for model in served.client.models.list()] == list(own)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda name: tokens(served, name), own))
    assert results == [
        [each("the", max_new_tokens=6, do_sample=False).generations[0][0].tokens] for each in own.values()
    ]
    assert results[0] != results[1]
    (choice,) = served.client.completions.create(
        model="tuned", prompt="the cat", echo=True, logprobs=0, max_tokens=0
    ).choices
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(own["tuned"].score("the cat")[0].logprobs, abs=1e-4)
    with pytest.raises(openai.NotFoundError, match="has 'tiny', 'tuned'"):
        tokens(served, "other")


def test_metrics_are_behind_the_key_and_an_unknown_path_lists_the_known_ones(served):
    def metrics():
        with contextlib.closing(served.send("/metrics", Authorization="Bearer key")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
            return {sample.name: sample.value for family in families for sample in family.samples}

    before = metrics()
    tokens(served, favour=140)
    assert metrics()["jaxgen_generated_tokens_total"] == before["jaxgen_generated_tokens_total"] + 6
    assert before["jaxgen_cache_tokens"] == served.app.state.engine.stats().cache_tokens
    assert served.ask("/metrics")[0] == 401
    status, body = served.ask("/v1/embeddings", {})
    assert status == 404
    assert all(path in body["error"]["message"] for path in ("/v1/responses", "/v1/chat/completions", "/metrics"))


def test_after_a_warm_up_plain_requests_compile_nothing(pipe):
    with serving(pipe, warm_up=True, batch_size=1, cache_tokens=128) as served:
        before = served.app.state.engine.stats().compilations
        tokens(served), served.chat([{"role": "user", "content": "a"}], max_tokens=5)
        assert served.app.state.engine.stats().compilations == before > 0


def test_bad_fields_and_models_fail_when_the_app_is_made(pipe):
    with pytest.raises(ValueError, match="fields cannot have 'top_p'"):
        create_app(pipe, fields={"top_p": tx.top_p})
    with pytest.raises(TypeError, match="a function that makes a transform"):
        create_app(pipe, fields={"hot": tx.temperature(2.0)})
    with pytest.raises(ValueError, match="must be the engine's own"):
        create_app(pipe, models={"other": jax.tree.map(lambda weight: weight + 1, pipe.model)})

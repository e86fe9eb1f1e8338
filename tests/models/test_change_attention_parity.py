"""`with_attention` and `with_eviction`, against transformers' sliding window and against a loop in NumPy."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from support import oracle, toys
from support.requests import assert_as_alone, run

import jaxgen
from benchmarks.tiny import TINY
from jaxgen import decode, models

WINDOW = 5
PROMPTS = [(np.arange(length) * 7 % 19 + 4).tolist() for length in (13, 3)]
ENDLESS = {"max_new_tokens": 8, "eos_token_id": ()}


def near(layer, head, query, key):
    return query - key < WINDOW


def only_near(score, *indices):
    return jnp.where(near(*indices), score, -jnp.inf)


def latest(held):
    return held.positions


def heavy(held):
    return held.attention + 100 * (held.positions >= held.positions.max() - 1)


WINDOWED = {
    "mask": functools.partial(models.with_attention, mask=near),
    "score": functools.partial(models.with_attention, score=only_near),
    "eviction": functools.partial(models.with_eviction, slots=WINDOW - 1, importance=latest),
}


def uneven(layer, head, query, key):
    """It leaves some queries no key."""
    return (layer + head + query + 2 * key) % 3 > 0


def tilted(slope, score, layer, head, query, key):
    return score - slope[head] * jnp.log1p(query - key) * (layer + 1)


CHANGED = {
    "rules": lambda model: models.with_attention(model, mask=uneven, score=Partial(tilted, jnp.linspace(0, 1, 8))),
    "eviction": lambda model: models.with_eviction(model, 4, heavy, every=3),
}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Ours without a window, and transformers' with one."""
    kind, fields = TINY["mistral"]
    folder = tmp_path_factory.mktemp("mistral")
    oracle.random_reference(kind, {**fields, "sliding_window": None}).save_pretrained(folder)
    return jaxgen.load_model(folder), oracle.random_reference(kind, {**fields, "sliding_window": WINDOW})


@pytest.mark.parametrize("how", WINDOWED)
def test_a_window_equals_mistrals(how, mistral):
    model, theirs = WINDOWED[how](mistral[0]), mistral[1]
    oracle.assert_same_logits(model, theirs, PROMPTS, [PROMPTS[0][:9], [5, 6]])
    made = decode.generate(model, PROMPTS, max_new_tokens=8, strategy=decode.Beam(2))
    oracle.assert_matches(made, theirs, PROMPTS, max_new_tokens=8, num_beams=2)


def h2o_in_numpy(queries, keys, values, slots, every):
    """One key-value head and its group of query heads, `[tokens, group, size]`."""
    held, results = {}, []
    for position, query in enumerate(queries):
        held[position] = 0.0
        weights = np.exp(query @ keys[list(held)].T / np.sqrt(query.shape[-1]))
        weights /= weights.sum(axis=-1, keepdims=True)
        results.append(weights @ values[list(held)])
        held = {at: total + weight for (at, total), weight in zip(held.items(), weights.sum(axis=0), strict=True)}
        if (position + 1) % every == 0:
            ranked = sorted(held, key=lambda at: held[at] + 100 * (at >= position - 1))
            held = {at: held[at] for at in sorted(ranked[-slots:])}
    return np.array(results)


@pytest.mark.parametrize(("slots", "every"), [(5, 1), (4, 3)])
def test_h2o_equals_a_loop_in_numpy(slots, every):
    model, ids = toys.transformer(num_hidden_layers=1), np.random.default_rng(0).integers(4, toys.VOCAB, (1, 30))
    block, positions = model.decoder.blocks[0], jnp.arange(30)[None, None]
    parts = block.attention.qkv.parts(block.attention_norm(model.embeddings_for(ids[None])))
    queries, keys, values = (part.reshape(1, 1, 30, -1, 8) for part in parts)
    queries, keys = (np.asarray(block.attention.rotary(x, positions, 0))[0, 0] for x in (queries, keys))
    expected = [
        h2o_in_numpy(
            queries[:, 2 * head : 2 * head + 2], keys[:, head], np.asarray(values)[0, 0, :, head], slots, every
        )
        for head in range(2)
    ]
    evicting = models.with_eviction(model, slots, heavy, every)
    seen = decode.activations(evicting, ids, ["heads", "pattern"])
    np.testing.assert_allclose(seen["heads"][0, :, 0], np.concatenate(expected, axis=1), atol=1e-5)
    assert (seen["pattern"] > 0).sum(axis=-1).max() == slots + every
    assert {x.shape[3] for x in jax.tree.leaves(evicting.init_cache(1, 4096))} == {slots + every}


def test_rules_get_the_layer_the_head_and_the_positions():
    model, ids = toys.transformer(), [PROMPTS[0]]
    weights = decode.activations(CHANGED["rules"](model), ids, "pattern")["pattern"][0]
    query, layer, head, key = np.indices(weights.shape)
    np.testing.assert_array_equal(weights > 0, uneven(layer, head, query, key) & (key <= query))
    plain = np.asarray(decode.activations(model, ids, "pattern")["pattern"][0, :, 0])
    expected = (plain * (1 + abs(query - key))[:, 0] ** -np.linspace(0, 1, 8)[head[:, 0]]) * (weights[:, 0] > 0)
    np.testing.assert_allclose(weights[:, 0], expected / np.maximum(expected.sum(-1, keepdims=True), 1e-30), atol=1e-5)


@pytest.mark.parametrize("how", CHANGED)
@oracle.architectures("gemma4", "deepseek_v3", among=[name for name in TINY if name != "whisper"])
def test_chunks_have_no_effect_and_score_gives_back_what_generate_gave(name, how):
    plain = oracle.tiny(name).ours
    model = CHANGED[how](plain)
    made = decode.generate(model, PROMPTS[:1], **ENDLESS)
    scored, before = (decode.score(each, PROMPTS[:1], made.tokens).logprobs for each in (model, plain))
    np.testing.assert_allclose(scored, made.logprobs, atol=2e-4)
    assert abs(scored - before).max() > 1e-3


@pytest.mark.parametrize("how", CHANGED)
def test_prefixes_samples_and_the_engine(how):
    model = CHANGED[how](toys.transformer(num_hidden_layers=1))
    options = {"strategy": decode.Sample(2), "key": jax.random.key(0), **ENDLESS}
    prefix = decode.prefill(model, [PROMPTS[0][:8]])
    whole = decode.generate(model, [PROMPTS[0], PROMPTS[0][:8] + PROMPTS[1]], **options)
    toys.assert_same(decode.generate(model, [PROMPTS[0][8:], PROMPTS[1]], prefix=prefix, **options), whole)
    asked = [{"input_ids": 2 * PROMPTS[0] + [5 + n], **options} for n in range(2)]
    asked.append({"input_ids": PROMPTS[0], "strategy": decode.Beam(2), **ENDLESS})
    assert_as_alone(model, asked, run(decode.Engine(model, batch_size=3), asked))


@pytest.mark.parametrize("how", [pytest.param("eviction", marks=pytest.mark.slow), "rules"])
def test_heads_keep_their_indices_on_a_mesh(how, tmp_path):
    jaxgen.save_model(alone := toys.transformer(num_hidden_layers=1), tmp_path)
    model = CHANGED[how](jaxgen.load_model(tmp_path, mesh=jax.make_mesh((1, 2), ("data", "model"))))
    asked = [{"input_ids": PROMPTS[0], **ENDLESS}]
    assert_as_alone(CHANGED[how](alone), asked, run(decode.Engine(model, batch_size=1), asked))


def test_gradients():
    plain = toys.transformer(num_hidden_layers=1)

    def loss(change, model):
        return decode.score(change(model), PROMPTS[:1]).total_logprob.sum()

    by_mask, by_eviction = (jax.grad(functools.partial(loss, WINDOWED[how]))(plain) for how in ("mask", "eviction"))
    toys.assert_same(by_eviction, by_mask, atol=1e-3)

    def of_slope(slope):
        return loss(
            functools.partial(models.with_attention, mask=uneven, score=Partial(tilted, slope * jnp.ones(4))), plain
        )

    np.testing.assert_allclose(jax.grad(of_slope)(0.5), (of_slope(0.51) - of_slope(0.49)) / 0.02, rtol=0.02)


def in_8_bits(model):
    model = copy.copy(model)
    model.cache_dtype = "int8"
    return model


@pytest.mark.parametrize(
    ("change", "options", "error", "cause"),
    [
        (models.with_attention, {}, ValueError, "needs a mask"),
        (lambda m: models.with_attention(m, mask=lambda *at: at[3]), {}, TypeError, "must return booleans"),
        (lambda m: models.with_attention(m, score=lambda *at: jnp.ones(7)), {}, ValueError, "broadcasts"),
        (lambda m: models.with_eviction(m, 4, lambda held: held.keys), {}, ValueError, "for each head and key"),
        (lambda m: models.with_eviction(m, 0, latest), {}, ValueError, "slots must be at least 1"),
        (lambda m: WINDOWED["eviction"](in_8_bits(m)), {}, ValueError, "cache_dtype"),
        (lambda m: WINDOWED["eviction"](WINDOWED["eviction"](m)), {}, ValueError, "evicts already"),
        (WINDOWED["eviction"], {"draft": decode.PromptLookup(2)}, TypeError, "draft .* with_eviction"),
        (lambda m: WINDOWED["mask"](models.combine(lambda x: x, m)), {}, TypeError, "no site 'pattern'"),
    ],
)
def test_refusals(change, options, error, cause):
    with pytest.raises(error, match=cause):
        decode.generate(change(toys.transformer(num_hidden_layers=1)), PROMPTS[:1], max_new_tokens=2, **options)

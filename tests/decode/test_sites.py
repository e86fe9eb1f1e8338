"""Sites, values per row, attention weights and `Context.key` compose with the rest, or say why not."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from support.own_models import HEADS, WIDTH, Mixer, mixer
from support.requests import assert_as_alone, run
from support.text import families
from support.toys import VOCAB, assert_same, config, padded, row, transformer, trigram, trigram_table

import jaxgen
from jaxgen import decode, models
from jaxgen import transforms as tx
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.testing import check_model

PROMPTS = [[5, 6, 7, 5, 6], [8], [9, 10, 11]]
SHIFTS = np.random.default_rng(0).normal(0, 1, (3, HEADS, WIDTH // HEADS)).astype(np.float32)
KEYS = jax.random.split(jax.random.key(0), 3)
MODEL = transformer()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visited(Mixer):
    """A user's model with a block for each kind of cache, which offers two sites."""

    resizable_cache = True

    @property
    def site_shapes(self):
        return [{"heads": (HEADS, WIDTH // HEADS), "pattern": (HEADS, None)}] * len(self.kinds)

    def call_sites(self, tokens, positions, mask, cache, visits):
        x, caches = self.weights["embedding"][tokens], {}
        for kind, visit in zip(self.kinds, visits, strict=True):
            heads = jnp.split((x @ self.weights[kind]).reshape(*x.shape[:-1], 3 * HEADS, -1), 3, axis=-2)
            mixed, caches[kind] = cache.caches[kind].attend(*heads, positions, mask, visit=visit)
            x = x + self.offer(visit, mixed).reshape(x.shape)
        return x, cache.replace(caches=caches)

    def offer(self, visit, heads):
        return visit("heads", heads)

    def __call__(self, tokens, positions, mask, cache):
        return self.call_sites(tokens, positions, mask, cache, [decode.Visit({})] * len(self.kinds))


def own_model(kind=Visited):
    return kind(mixer("full", "window").weights, ("full", "window"))


def shift(heads, layer, positions, shifts):
    return heads + shifts[:, None, None]


def shifted(shifts=SHIFTS, model=None):
    return models.intervene(model or own_model(), shift, "heads", shifts)


RUNS = {
    "beams": {"strategy": decode.Beam(3, num_return_sequences=2), "return_prefix": True},
    "samples in rows of their own": {"strategy": decode.Sample(2), "return_prefix": True},
    "guidance and a draft": {"generation_config": {"guidance_scale": 2.0}, "draft": decode.PromptLookup(2, 1)},
    "wide beams": {"strategy": decode.Beam(9)},
    "samples after a shared prefix": {"strategy": decode.Sample(2), "prefix": [12, 13, 14, 15]},
    "long prompts": {"prompts": [[4, 5, 6] * 200, [8], [9] * 40]},
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (at > 1)) for at, n in enumerate(RUNS)])
def test_each_prompt_gets_its_own_values_and_attention(name):
    """The reference reads each whole result by itself in one pass, with its values as the only row."""
    settings = {"max_new_tokens": 5, "eos_token_id": (), "return_attention": True, "key": KEYS, **RUNS[name]}
    prompts, start = settings.pop("prompts", PROMPTS), settings.pop("prefix", [])
    model = shifted()
    if start:
        settings["prefix"] = decode.prefill(own_model(), start)
    out = decode.generate(model, prompts, **settings)
    for b, (prompt, results) in enumerate(zip(prompts, out.tolist(), strict=True)):
        alone, texts = shifted(SHIFTS[b : b + 1]), [prompt + tokens[:-1] for tokens in results]
        seen = decode.activations(alone, texts, "pattern", prefix=settings.get("prefix"))["pattern"]
        np.testing.assert_allclose(
            np.asarray(out.attention)[b, ..., : seen.shape[-1]], np.asarray(seen)[:, -5:], atol=1e-4
        )
        if out.prefix is not None:
            after = decode.score(alone, [[4], [4]], [[5], [5]], prefix=out.prefix.take([2 * b, 2 * b + 1]))
            assert_same(after, decode.score(alone, [[*prompt, *tokens, 4] for tokens in results], [[5], [5]]))
    scored = decode.score(model, prompts, out.tokens, prefix=settings.get("prefix"), return_attention=True)
    assert_same((scored.logprobs, scored.attention), (out.logprobs, out.attention))


def test_streams_steps_jit_and_the_engine_give_the_same_attention():
    model, settings = shifted(), {"max_new_tokens": 4, "return_attention": [1]}
    out = decode.generate(model, PROMPTS, **settings)
    assert out.attention.shape == (3, 1, 4, 1, HEADS, 8)
    steps = [step.attention for step in decode.stream(model, PROMPTS, **settings)]
    assert_same(np.stack(steps, axis=2), out.attention[:, :, : len(steps)])

    @jax.jit
    def traced(model, inputs):
        first = decode.step(model, decode.init(model, **inputs, **settings))[1]
        return decode.generate(model, **inputs, **settings), first.attention

    assert_same(traced(model, padded(PROMPTS)), (out, out.attention[:, :, 0]))
    one = shifted(SHIFTS[:1])
    asked = [{"input_ids": prompt, **settings} for prompt in (*PROMPTS[:2], [4] * 40)]
    asked.append({"input_ids": [5], "max_new_tokens": 4})
    assert_as_alone(one, asked, run(decode.Engine(one, batch_size=4), asked))


def test_a_pipeline_returns_attention_and_hands_its_seed_to_a_transform():
    pipe = families.pipeline("bytes")
    first, again, other = (
        pipe("Hello", max_new_tokens=4, output_attentions=True, transform=noisy, seed=seed).generations[0][0]
        for seed in (0, 0, 1)
    )
    assert first.tokens == again.tokens != other.tokens
    expected = decode.score(pipe.model, [first.prompt_tokens], [first.tokens], return_attention=True).attention
    np.testing.assert_allclose(first.attention, expected[0], atol=1e-4)


@pytest.mark.slow
def test_rows_and_sites_on_a_mesh(tmp_path):
    models.save_model(MODEL, tmp_path)
    shifts, results = np.random.default_rng(0).normal(size=(4, 4, 8)).astype(np.float32), []
    for mesh in (None, jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])):
        plain = jaxgen.load_model(tmp_path, mesh=mesh)
        settings = {"max_new_tokens": 4, "strategy": decode.Beam(2), "return_attention": True}
        results.append([decode.generate(shifted(shifts[:n], plain), [*PROMPTS, [4]][:n], **settings) for n in (3, 4)])
        results[-1].append(decode.activations(plain, PROMPTS, ["neurons", "pattern"]))
    assert_same(*results)


def test_activations_are_the_same_under_vmap_and_their_gradient_reaches_a_closure():
    inputs = padded(PROMPTS)

    def total(amount):
        model = models.intervene(MODEL, lambda neurons, *_: neurons + amount, "neurons", layers=[0])
        return (decode.activations(model, sites="pattern", layers=[1], **inputs)["pattern"] ** 2).sum()

    low, high = jax.vmap(total)(jnp.array([-1e-2, 1e-2]))
    value, slope = jax.value_and_grad(total)(0.0)
    plain = (decode.activations(MODEL, sites="pattern", layers=[1], **inputs)["pattern"] ** 2).sum()
    np.testing.assert_allclose(value, plain, rtol=1e-5)
    assert abs(slope) > 0.1
    np.testing.assert_allclose(slope, (high - low) / 2e-2, rtol=2e-2)


@pytest.mark.slow
def test_the_gradient_of_score_reaches_a_closure():
    def total(amount, hold):
        model = models.intervene(own_model(), hold(lambda amount, heads, *_: heads + amount, amount), "heads")
        return decode.score(model, [[5]], [[6, 7]]).total_logprob.sum()

    closed, traced = (jax.grad(total)(0.1, hold) for hold in (functools.partial, Partial))
    assert abs(traced) > 0.01
    np.testing.assert_allclose(closed, traced, rtol=1e-4)


def test_under_jit_a_prefix_is_read_and_a_row_with_a_bad_token_is_nan():
    prefix, ids = decode.prefill(own_model(), [[4, 5, 6], [7]]), np.array([[8, 9], [10, VOCAB]])
    seen = jax.jit(lambda ids, prefix: decode.activations(own_model(), ids, "heads", prefix=prefix))(ids, prefix)
    assert_same(seen["heads"][0], decode.activations(own_model(), [4, 5, 6, 8, 9], "heads")["heads"][0, 3:])
    assert np.isnan(seen["heads"][1]).all()


def test_what_is_not_asked_for_costs_nothing():
    def traced(call):
        ids, cache = np.zeros((1, 1, 1), np.int32), MODEL.init_cache(1, 16)
        return str(jax.make_jaxpr(lambda model, *given: call(model)(*given))(MODEL, ids, ids, ids == 0, cache))

    plain = traced(lambda model: model)
    assert traced(lambda model: lambda *given: model.call_sites(*given, [decode.Visit({})] * 2)) == plain
    edited = traced(lambda model: models.intervene(model, lambda x, *_: x, "heads", layers=[1]))
    assert (plain.count("_run_visited_block"), edited.count("name=_run_visited_block")) == (0, 1)


def test_the_same_intervention_in_another_block_compiles_nothing(compilations):
    prefix = decode.prefill(MODEL, PROMPTS)
    for layer in range(2):
        compilations.clear()
        decode.activations(models.intervene(MODEL, same, "heads", layers=[layer]), PROMPTS, prefix=prefix)
    assert not compilations


def test_call_layers_runs_on_sites():
    ids = np.array([[PROMPTS[0]]], np.int32)
    given = ids, np.arange(5, dtype=np.int32)[None, None], ids > 0, MODEL.init_cache(1, 16)
    states, _ = models.intervene(MODEL, lambda x, *_: x + 1).call_layers(*given, lambda x, i: x * (2 + i))
    seen = decode.activations(models.intervene(MODEL, lambda x, i, _: (x + 1) * (2 + i)), ids[0], ["input", "block"])
    assert_same([state[0, 0] for state in states[:2]], [seen["input"][0, :, 0], seen["block"][0, :, 0]])
    assert_same(MODEL.logits(states[2])[0, 0], MODEL.lens(seen["block"][0, :, 1]))


class Scanned(decode.ModelWrapper):
    """Two more blocks, whose index is traced."""

    hidden_state_widths = (WIDTH,) * 3

    def call_layers(self, tokens, positions, mask, cache, edit):
        x, cache = self.model(tokens, positions, mask, cache)
        _, states = jax.lax.scan(lambda x, index: (edit(2 * x, index),) * 2, x, jnp.arange(2))
        return [x, *states], cache

    def __call__(self, tokens, positions, mask, cache):
        states, cache = self.call_layers(tokens, positions, mask, cache, lambda x, index: x)
        return states[-1], cache


def test_a_model_that_scans_its_blocks_takes_an_intervention():
    model = models.intervene(Scanned(mixer("full")), lambda x, layer, _: x + 3 * layer, layers=[1])
    hidden = decode.generate(model, [5], max_new_tokens=2, return_hidden=True).hidden
    assert_same(hidden[..., 2, :], 4 * hidden[..., 0, :] + 3)


def noisy(logits, context):
    return logits + 3 * jax.vmap(jax.vmap(lambda key: jax.random.normal(key, logits.shape[-1:])))(context.key)


FLAT = trigram(np.zeros((VOCAB,) * 3, np.float32))
NOISY = {"max_new_tokens": 6, "strategy": decode.Sample(2), "transform": noisy, "return_logits": "processed"}


def test_a_context_has_a_key_for_each_hypothesis_and_position():
    out = decode.generate(FLAT, PROMPTS, key=KEYS, **NOISY)
    assert len(np.unique(out.logits[..., 0])) == 3 * 2 * 6
    assert_same(decode.score(FLAT, PROMPTS, out.tokens, transform=noisy, key=KEYS).token_scores, out.token_scores)
    assert noisy(jnp.zeros((2, 1, 4)), tx.Context.from_tokens([[[1]], [[2]]], key=KEYS[0])).std(axis=0).all()


@pytest.mark.slow
def test_a_contexts_keys_are_the_same_with_a_draft_and_in_the_engine():
    drafted = decode.generate(FLAT, PROMPTS[1], key=KEYS[1:2], draft=decode.PromptLookup(2, 1), **NOISY)
    assert_same(drafted, row(decode.generate(FLAT, PROMPTS, key=KEYS, **NOISY), 1))
    asked = [{"input_ids": prompt, "key": key, **NOISY} for prompt, key in zip(PROMPTS, KEYS, strict=True)]
    assert_as_alone(FLAT, asked, run(decode.Engine(FLAT, batch_size=3), asked))


def test_a_contexts_keys_are_not_the_strategys():
    class Compares(decode.Greedy):
        def step(self, state, frontier):
            own, other = map(jax.random.key_data, (frontier.keys, frontier.context.key))
            is_shared = (own[:, :, None] == other[:, None]).all(axis=-1).any(axis=-1)
            return state, frontier.extend(5 + is_shared, jnp.zeros(is_shared.shape))

    out = decode.generate(trigram(trigram_table(VOCAB)), [4], max_new_tokens=3, strategy=Compares(), key=KEYS[0])
    assert out.tolist() == [[[5, 5, 5]]]


def faulty(offer):
    return own_model(
        jax.tree_util.register_dataclass(
            dataclasses.dataclass(frozen=True)(type("Faulty", (Visited,), {"offer": offer}))
        )
    )


class Tiled(decode.ModelWrapper):
    prompt_count = 3

    def logits(self, hidden):
        return self.model.logits(hidden) * (1 + jnp.arange(len(hidden)) % 3)[:, None, None, None]


FAULTS = {
    "sites: block 0 declares 'heads'": lambda: faulty(lambda self, visit, heads: heads),
    "sites: block 0 does not go on": lambda: faulty(lambda self, visit, heads: (visit("heads", heads), heads)[1]),
    "sites: block 0 must offer 'heads' in the shape": lambda: faulty(
        lambda self, visit, heads: visit("heads", heads[..., None])
    ),
    "prompt count": lambda: Tiled(own_model()),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", FAULTS)
def test_check_model_names_a_fault_of_sites_or_rows(message):
    with pytest.raises(AssertionError, match=f"^{message}"):
        check_model(FAULTS[message]())


@pytest.mark.slow
def test_check_model_passes_sites_and_rows():
    assert check_model(shifted()) is None
    assert check_model(Scanned(mixer("full"))) is None


def family(model_type, **changes):
    return jax.tree.map(
        lambda weight: np.zeros(weight.shape, np.float32), blueprint(config("llama", model_type=model_type, **changes))
    )


def hybrid():
    return family("qwen3_5_text", full_attention_interval=2, linear_num_key_heads=1, linear_num_value_heads=1)


def generate(model, **settings):
    return decode.generate(model, PROMPTS, **{"max_new_tokens": 2, **settings})


def same(value, *_):
    return value


MISTAKES = {
    r"block 0 has no such site.*layers among \[1\]": lambda: decode.activations(hybrid(), [5], "pattern"),
    "return_attention asks for 'pattern', and block 0": lambda: generate(hybrid(), return_attention=True),
    "one shape at 'heads'": lambda: decode.activations(hybrid(), [5], "heads"),
    "intervene asks for the site 'neurons'": lambda: models.intervene(family("mixtral"), same, "neurons"),
    "site 'head'; this model's are attention, block": lambda: decode.activations(MODEL, [5], ["head"]),
    "site 'encoder.block'": lambda: decode.activations(MODEL, [5], "encoder.block"),
    "in block 2; the blocks are 0 to 1": lambda: decode.activations(MODEL, [5], "heads", layers=[2]),
    "takes a list of layers, got 1": lambda: generate(MODEL, return_attention=1),
    "at least one site": lambda: decode.activations(MODEL, [5], []),
    "nothing to read": lambda: decode.activations(MODEL, None, prefix=decode.prefill(MODEL, [5])),
    "'pattern' can only be read; intervene at 'heads'": lambda: models.intervene(MODEL, same, "pattern"),
    "Mixer offers none": lambda: decode.activations(mixer("full"), [5]),
    "embeddings is for decoders": lambda: decode.activations(transformer("t5"), embeddings=np.zeros((1, 1, 32))),
    r"activations of pattern, with [\d,.]+ GiB": lambda: decode.activations(
        own_model(), np.ones((1, 2**20), int), "pattern"
    ),
    r"return_attention, with [\d,.]+ GiB": lambda: generate(own_model(), max_new_tokens=2**19, return_attention=True),
    "rows must be arrays that each have one row per prompt": lambda: shifted((SHIFTS, SHIFTS[:2])),
    "each of 2 prompts.*this call has 3": lambda: generate(shifted(SHIFTS[:2])),
    "each of 3 prompts.*this call has 1": lambda: decode.score(own_model(), [5, 6], reference=shifted()),
    "2 prompts, as from intervene": lambda: generate(own_model(), draft=decode.DraftModel(shifted(SHIFTS[:2]))),
    r"different numbers of prompts: \[2, 3\]": lambda: generate(models.combine(same, shifted(), shifted(SHIFTS[:2]))),
    r"intervene\(rows=\), and an engine": lambda: decode.Engine(shifted(), batch_size=3),
    "a Pipeline regroup": lambda: jaxgen.Pipeline(
        shifted(model=families.pipeline("bytes").model), families.tokenizer("bytes")
    ).score(["the cat"] * 3),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()

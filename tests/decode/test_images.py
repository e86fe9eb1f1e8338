"""Images crossed with the ways to run. Each result must be that of one plain call, which transformers checks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import requests, toys
from support.images import SEEING, image, joined, prompt, seeing, their_inputs, their_logprobs
from support.oracle import IMAGE, architectures

from jaxgen import decode, load_model, models
from jaxgen import transforms as tx
from jaxgen.models._layers.vision.encoder import ImageEncoder

RULES = {"max_new_tokens": 5, "eos_token_id": (), "transform": tx.suppress_tokens([IMAGE])}
LONG = [4, 5, 6, 7] * 7


@pytest.fixture
def encodings(monkeypatch):
    calls, encode = [], ImageEncoder.__call__
    monkeypatch.setattr(ImageEncoder, "__call__", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


def assert_as_theirs(pair, ids, images, result):
    for new, logprobs in zip(result.tolist()[0], result.logprobs[0], strict=True):
        expected = their_logprobs(pair.theirs, ids, images, new)[-len(new) :]
        np.testing.assert_allclose(logprobs[: len(new)], expected, rtol=1e-4, atol=1e-4)


def finished(engine, *asked):
    return [requests.result_of(own) for own in requests.run(engine, asked, [0] * len(asked))]


@architectures("gemma3", "idefics3", "qwen4", among=SEEING)
def test_the_engine_tells_images_apart_and_encodes_each_once_for_samples_and_later_turns(name, encodings):
    pair, sampled = seeing(name), {"strategy": decode.Sample(2), "key": jax.random.key(0), **RULES}
    engine = decode.Engine(pair.ours, batch_size=2)
    # The same ids, and the image lies across the end of a chunk and of a page.
    prompts = [prompt(name, LONG, seed, [8, 9]) for seed in (0, 3)]
    results = finished(engine, *({"input_ids": ids, "images": images, **sampled} for ids, images in prompts))
    for (ids, images), result in zip(prompts, results, strict=True):
        assert_as_theirs(pair, ids, images, result)
    assert len(encodings) == 2

    ids, images = prompt(name, LONG, 3, [8, 9, *results[1].tolist()[0][1], 5], 1, [6])
    assert_as_theirs(pair, ids, images, *finished(engine, {"input_ids": ids, "images": images, **sampled}))
    assert len(encodings) == 3


@architectures("qwen3_vl", among=SEEING)
def test_any_prompt_cut_into_a_prefix_and_the_rest(name):
    pair, text = seeing(name), st.lists(st.integers(4, 12), min_size=1, max_size=20)
    pieces = st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=1), text), min_size=1, max_size=2)

    @settings(max_examples=6)
    @given(pieces, pieces)
    def check(first, second):
        start, rest = (prompt(name, *(x for seeds, ids in own for x in (*seeds, ids))) for own in (first, second))
        prefix = decode.prefill(pair.ours, [start[0]], images=start[1])
        result = decode.generate(pair.ours, [rest[0]], images=rest[1], prefix=prefix, **RULES)
        assert_as_theirs(pair, start[0] + rest[0], start[1] + rest[1], result)

    check()


@architectures("gemma3", among=SEEING)
def test_beams_under_jit_and_an_image_across_chunks(name, encodings):
    pair, (ids, images) = seeing(name), prompt(name, LONG, 0, [8], 0, [9])
    assert_as_theirs(pair, ids, images, decode.generate(pair.ours, [ids], images=images, **RULES))
    assert len(encodings) == 1
    run = jax.jit(
        lambda model, ids, images: decode.generate(model, ids, images=images, strategy=decode.Beam(2), **RULES)
    )
    assert_as_theirs(pair, ids, images, run(pair.ours, np.array([ids]), joined(images)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "idefics3", "qwen3_vl"])
def test_drafts_guidance_streams_and_returned_prefixes(name):
    pair, (ids, images) = seeing(name), prompt(name, [4, 5], 0, [8, 9, 8])
    asked, engine = {"input_ids": ids, "images": images, **RULES}, decode.Engine(pair.ours, batch_size=2)
    drafts = {"draft": decode.PromptLookup(2)}, {"draft": decode.DraftModel(toys.transformer(), 2)}
    for more in (*drafts, {"generation_config": {"guidance_scale": 2.0}}, {"strategy": decode.Beam(2)}):
        for result in decode.stream(pair.ours, **asked, **more).result(), *finished(engine, asked | more):
            assert_as_theirs(pair, ids, images, result)
    for more in {}, {"strategy": decode.Beam(2)}:
        (result,) = finished(engine, asked | more | {"return_prefix": True})
        later = decode.generate(pair.ours, [[7]], prefix=result.prefix.take([0]), **RULES)
        assert_as_theirs(pair, [*ids, *result.tolist()[0][0], 7], images, later)


@architectures("qwen4_moe", among=["gemma4", "qwen4_moe"])
def test_on_a_mesh(name):
    pair, (ids, images) = seeing(name), prompt(name, [4, 5], 0, [8, 9])
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    model, asked = load_model(pair.folder, vision=True, mesh=mesh), {"input_ids": ids, "images": images, **RULES}
    for result in decode.generate(model, **asked), *finished(decode.Engine(model, batch_size=2), asked):
        assert_as_theirs(pair, ids, images, result)


def test_the_gradient_of_a_score_reaches_the_pixels_and_the_decoders_factors():
    pair, (ids, [arrays]) = seeing("gemma3"), prompt("gemma3", [4], 0, [8])
    graph, factors, rest = nnx.split(models.add_lora(pair.ours, 2, key=jax.random.key(0)), nnx.LoRAParam, ...)

    def total(factors, pixels):
        model = nnx.merge(graph, factors, rest)
        return decode.score(model, [ids], [[5, 6]], images={"pixel_values": pixels}).total_logprob.sum()

    of_factors, of_pixels = jax.jit(jax.grad(total, (0, 1)))(factors, arrays["pixel_values"])
    inputs = their_inputs(pair.theirs, ids, [arrays], [5, 6])
    pixels = inputs["pixel_values"].requires_grad_()
    (expected,) = torch.autograd.grad(pair.theirs(**inputs).logits[0].log_softmax(-1)[[-3, -2], [5, 6]].sum(), pixels)
    np.testing.assert_allclose(of_pixels, expected, rtol=1e-3, atol=1e-4)
    assert set(of_factors) == {"decoder"}
    assert any(np.any(leaf) for leaf in jax.tree.leaves(of_factors))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Averaging(decode.Model):
    """The logits are the mean of what a token sees. An image is two vectors that see each other."""

    table: jax.Array
    vocab_size, image_token_id, resizable_cache = 4, 3, True

    def encode_images(self, images):
        vectors = jnp.reshape(images["pixel_values"], (-1, 4))
        return decode.ImageVectors(vectors, ahead=1 - jnp.arange(len(vectors)) % 2)

    def init_cache(self, batch, slots, encoded=None):
        return models.KVCache.empty(layers=2, batch=batch, slots=slots, heads=1, head_size=4)

    def __call__(self, tokens, positions, mask, cache):
        x, sight = self.table[getattr(tokens, "ids", tokens)], None
        if isinstance(tokens, decode.Mixed):
            x = jnp.where(tokens.images.mask[..., None], tokens.images.vectors, x)
            sight = models.Sight(last=positions + tokens.images.ahead * tokens.images.mask)
        x = x[..., None, :]
        for layer in range(2):
            x, cache = cache.attend(layer, 0 * x, x, x, positions, mask, sight=sight)
        return x[..., 0, :], cache

    def logits(self, hidden):
        return hidden


def test_a_model_of_ones_own_takes_images():
    rng, ids = np.random.default_rng(0), [0] * 31 + [3, 3, 1]
    table, pixels = rng.normal(size=(4, 4)).astype(np.float32), 30 * rng.normal(size=(1, 2, 4)).astype(np.float32)
    x, seen = np.vstack([table[ids[:31]], pixels[0], table[1]]), np.tri(34)
    seen[31, 32] = 1
    expected = (np.linalg.matrix_power(seen / seen.sum(axis=1, keepdims=True), 2) @ x)[-1]
    model = Averaging(jnp.asarray(table))
    asked = {"input_ids": ids, "images": {"pixel_values": pixels}, "max_new_tokens": 1, "return_logits": "raw"}
    for result in decode.generate(model, **asked), *finished(decode.Engine(model, batch_size=1), asked):
        np.testing.assert_allclose(result.logits[0, 0, 0], expected, atol=1e-5)


ARRAYS, IDS = image("gemma3", 0)[0], [4, *[IMAGE] * 9, 5]


@pytest.mark.parametrize(
    ("ids", "images", "message"),
    [
        ([IDS], None, "holds the image token 23: pass"),
        ([IDS[2:]], ARRAYS, "holds 8 image tokens .id 23., and the images have 9"),
        ([IDS[:-1]], ARRAYS, "must end with text"),
        ([[*IDS[:5], 4], IDS[5:]], ARRAYS, "begin in one row"),
        ([IDS], ARRAYS | {"input_ids": [IDS]}, "an argument of its own"),
        ([IDS], ARRAYS | {"pixel_values_videos": [1.0]}, "images has 'pixel_values_videos'"),
        ([IDS], {"pixel_values": np.zeros((1, 3, 8, 8))}, r"this model reads \(any, 3, 24, 24\)"),
    ],
)
def test_bad_images_are_refused_before_anything_compiles(ids, images, message, compilations):
    model = seeing("gemma3").ours
    compilations.clear()
    with pytest.raises(ValueError, match=message):
        decode.generate(model, ids, images=images, max_new_tokens=1)
    assert not compilations


def test_without_vision_an_image_is_an_error_and_so_is_a_cut_through_one():
    pair = seeing("gemma3")
    with pytest.raises(ValueError, match="load it with vision=True"):
        decode.generate(load_model(pair.folder), [IDS], images=ARRAYS, max_new_tokens=1)
    ids, images = prompt("idefics3", [4], 0, [5])
    with pytest.raises(ValueError, match="would undo an image"):
        decode.prefill(seeing("idefics3").ours, [ids], images=images).truncate(5)

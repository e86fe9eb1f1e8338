"""What reaches inside a model composes with the rest, and says why where it cannot."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from support.own_models import Mixer, mixer
from support.toys import VOCAB, assert_same, row, transformer, trigram, trigram_table

from jaxgen import decode, models
from jaxgen import transforms as tx

PROMPTS, NEGATIVE = [[5, 6, 7, 5, 6], [8]], [9, 10, 11]
GUIDED = {"generation_config": {"guidance_scale": 2.0}, "negative_prompt_ids": NEGATIVE, "eos_token_id": ()}
VECTORS = np.random.default_rng(0).normal(0, 0.5, (2, 3, 16)).astype(np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Open(Mixer):
    """A user's model of one block, which offers its layers and its embeddings."""

    hidden_state_widths = (16, 16)

    def embeddings_for(self, tokens):
        return self.weights["embedding"][tokens]

    def call_layers(self, tokens, positions, mask, cache, edit):
        x = tokens if tokens.ndim == 4 else self.embeddings_for(tokens)
        (kind,) = self.kinds
        heads = jnp.split((x @ self.weights[kind]).reshape(*x.shape[:-1], 6, -1), 3, axis=-2)
        update, own = cache.caches[kind].attend(*heads, positions, mask)
        return [x, edit(x + update.reshape(x.shape), 0)], cache.replace(caches={kind: own})

    def __call__(self, tokens, positions, mask, cache):
        states, cache = self.call_layers(tokens, positions, mask, cache, lambda x, layer: x)
        return states[-1], cache


def own_model(kind="full"):
    return Open(mixer(kind).weights, (kind,))


def add(vector, hidden, layer, positions):
    return hidden + vector


class EarlyExit(tx.Transform):
    model: decode.Model
    hidden_layers: tuple = jax.tree.static()

    def __call__(self, logits, context):
        return logits + self.model.logits(context.hidden[:, :, 0])


def test_each_transform_finds_its_own_layers_also_with_a_draft():
    model = own_model()
    transform = tx.chain(EarlyExit(model, (0, 1)), tx.chain(EarlyExit(model, (-1,))))
    settings = {"max_new_tokens": 8, "transform": transform, "return_logits": "processed", "return_hidden": [-1, 0]}
    out = decode.generate(model, PROMPTS, **settings, eos_token_id=())
    np.testing.assert_allclose(out.hidden[:, :, 1:, 1], model.embeddings_for(out.tokens[..., :-1]), atol=1e-6)
    expected = 2 * model.logits(out.hidden[..., 0, :]) + model.logits(out.hidden[..., 1, :])
    np.testing.assert_allclose(out.logits, expected, atol=1e-4)

    scored = decode.score(model, PROMPTS, out.tokens, transform=transform)
    np.testing.assert_allclose(scored.token_scores, out.token_scores, atol=1e-4)

    steps = decode.stream(model, PROMPTS, **settings, eos_token_id=(), draft=decode.PromptLookup(2, 1))
    np.testing.assert_allclose(np.stack([step.hidden for step in steps], axis=2), out.hidden, atol=1e-4)
    assert_same(steps.result(), out)


def test_a_new_vector_scale_or_weight_compiles_nothing(compilations):
    def run(value):
        steered = models.intervene(own_model(), Partial(add, VECTORS[0, 0] * value))
        model = models.combine(Partial(weigh, value), steered, own_model())
        return decode.generate(model, PROMPTS, max_new_tokens=4, generation_config={"guidance_scale": value}).scores

    def weigh(weight, a, b):
        return a + weight * b

    before = run(2.0)
    compilations.clear()
    after = run(3.0)
    assert compilations == []
    assert not np.allclose(before, after)


def test_gradients_reach_a_steering_vector_and_a_soft_prompt():
    @jax.jit
    def loss(vectors):
        model = models.intervene(own_model(), Partial(add, vectors[1, 0]))
        soft = decode.prefill(model, embeddings=vectors[:1])
        return decode.score(model, [[5], [6]], [[7, 8], [9, 4]], prefix=soft).total_logprob.sum()

    direction = np.random.default_rng(1).normal(size=VECTORS.shape).astype(np.float32)
    slope = (loss(VECTORS + 1e-3 * direction) - loss(VECTORS - 1e-3 * direction)) / 2e-3
    gradient = jax.grad(loss)(VECTORS)
    assert np.abs(gradient[0]).min() > 0 and np.abs(gradient[1, 0]).min() > 0
    np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-2)


def test_embeddings_take_positions_and_are_no_tokens_to_a_transform():
    def spell(logits, context):
        return logits.at[..., 0].set(context.length).at[..., 1].set(context.tokens[..., 1])

    model, mask = own_model(), [[1, 1, 1], [0, 0, 0]]
    soft = decode.prefill(model, embeddings=VECTORS, attention_mask=mask, prefix=decode.prefill(model, [4]))
    assert np.asarray(soft.tokens)[:, :5].tolist() == [[4, -1, -1, -1, 0], [4, 0, 0, 0, 0]]
    settings = {"max_new_tokens": 1, "transform": spell, "return_logits": "processed", "return_prefix": True}
    out = decode.generate(model, [[7, 8], [9]], prefix=soft, **settings)
    assert out.logits[:, 0, 0, :2].tolist() == [[3, 7], [2, 9]]
    assert_same(
        decode.generate(model, [[7, 8], [9]], prefix=out.prefix.truncate([4, 1]), **settings).logits, out.logits
    )
    with pytest.raises(ValueError, match="row 0 of input_ids has no real token"):
        decode.generate(model, prefix=soft, max_new_tokens=1)


def test_guidance_is_the_same_with_a_draft_in_a_rolling_batch_and_over_turns():
    model = own_model("window")
    out = decode.generate(model, PROMPTS, max_new_tokens=8, **GUIDED)
    for draft in (decode.DraftModel(model, 2), None):
        turn = decode.generate(model, PROMPTS, max_new_tokens=8, draft=draft, return_prefix=True, **GUIDED)
        assert_same(turn.replace(prefix=None), out)
        joined = [prompt + results[0] for prompt, results in zip(PROMPTS, out.tolist(), strict=True)]
        assert_same(decode.score(model, None, [[4], [5]], prefix=turn.prefix), decode.score(model, joined, [[4], [5]]))
    for index, result in decode.generate_many(model, PROMPTS * 2, batch_size=3, max_new_tokens=8, **GUIDED):
        assert_same(result, row(out, index % 2))


def test_a_members_prefix_is_as_if_the_prompt_began_with_it():
    model, start = own_model("window"), [9, 10, 11, 12]
    after = models.combine(lambda logprobs: logprobs, model, prefixes=[start])
    expected = decode.generate(model, [start + prompt for prompt in PROMPTS], max_new_tokens=8)
    assert_same(decode.generate(after, PROMPTS, max_new_tokens=8, draft=decode.PromptLookup(2, 1)), expected)


def test_a_draft_of_ones_own_saves_steps_and_changes_nothing():
    class Known(decode.Draft):
        tokens: jax.Array
        num_tokens = 3

        def guess(self, context):
            return self.tokens[context.num_generated[..., None] + jnp.arange(3)]

    model = trigram(trigram_table(VOCAB))
    plain = decode.generate(model, [5], max_new_tokens=8)
    settings = {"max_new_tokens": 8, "draft": Known(plain.tokens[0, 0])}
    assert_same(decode.generate(model, [5], **settings), plain)
    state, _ = decode.step(model, decode.init(model, [5], **settings))
    assert state._progress.search.steps.tolist() == [4]
    with pytest.raises(ValueError, match=r"Known.guess must return ids of shape \(1, 1, 3\), got float32"):
        decode.generate(model, [5], max_new_tokens=8, draft=Known(jnp.zeros(8)))


def generate(model=None, **settings):
    return decode.generate(model or own_model(), PROMPTS, **{"max_new_tokens": 2, **settings})


class Traced(tx.Transform):
    hidden_layers: tuple


def first(*logprobs):
    return logprobs[0]


MISTAKES = {
    r"vocabularies have \[24, 5\]": lambda: models.combine(first, own_model(), trigram(trigram_table(5))),
    "all be decoders": lambda: models.combine(first, own_model(), transformer("t5")),
    "an entry for each of the 1": lambda: models.combine(first, own_model(), prefixes=[None, None]),
    "combine must return logits of shape": lambda: generate(models.combine(jnp.sum, own_model())),
    "combine has 3 rows, and 2": lambda: generate(models.combine(first, own_model(), prefixes=[[[4], [5], [6]]])),
    "combine, the prompt.*would take 11 positions": lambda: generate(
        models.combine(first, trigram(trigram_table(VOCAB), max_positions=10), prefixes=[[4] * 4])
    ),
    r"return_hidden asks for layer 2; the model's are 0 \(the embeddings\) to 1": lambda: generate(return_hidden=[2]),
    "EarlyExit.hidden_layers asks for layer -3": lambda: generate(transform=EarlyExit(own_model(), (-3,))),
    "Traced.hidden_layers sets a shape": lambda: generate(transform=Traced((0,))),
    "return_hidden must be a list": lambda: generate(return_hidden=1),
    "return_hidden needs the model's layers, and Mixer offers none": lambda: generate(
        mixer("full"), return_hidden=True
    ),
    "intervene needs the model's layers": lambda: models.intervene(mixer("full"), add),
    "intervene must return states of shape": lambda: generate(models.intervene(own_model(), lambda x, *_: x[0])),
    r"return_hidden, with [\d,.]+ GiB": lambda: decode.generate(
        transformer(hidden_size=512), [5], max_new_tokens=2**17, strategy=decode.Beam(256), return_hidden=[0] * 9
    ),
    "DraftModel.*hidden_layers": lambda: generate(
        transform=EarlyExit(own_model(), (0,)), draft=decode.DraftModel(own_model())
    ),
    r"embeddings must be \[batch, length, 16\]": lambda: decode.prefill(own_model(), embeddings=VECTORS[..., :8]),
    "Mixer takes no embeddings": lambda: decode.prefill(mixer("full"), embeddings=VECTORS),
    "input_ids or embeddings": lambda: decode.prefill(own_model(), [4], embeddings=VECTORS),
    "negative prompt needs a guidance_scale": lambda: generate(negative_prompt_ids=NEGATIVE),
    "negative_prompt_ids has 3 rows": lambda: generate(**GUIDED | {"negative_prompt_ids": [[4]] * 3}),
    "negative prompt and its new tokens": lambda: generate(**GUIDED | {"negative_prompt_ids": [4] * 9}, capacity=8),
    "score does not take guidance": lambda: decode.score(own_model(), PROMPTS, generation_config={"guidance_scale": 2}),
    "reference must prefill the prefix again": lambda: decode.score(
        own_model(), PROMPTS, prefix=decode.prefill(own_model(), embeddings=VECTORS), reference=own_model()
    ),
    "guidance_scale is for decoders": lambda: generate(transformer("t5"), **GUIDED),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()

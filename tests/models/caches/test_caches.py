"""The caches of single layers, against attention written out in NumPy, and caches inside caches."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from support import toys
from support.own_models import mixer

from jaxgen import decode
from jaxgen.models import Caches, FullCache, KVCache, SourceCache, WindowCache
from jaxgen.testing import check_model

SIZES = {"batch": 1, "heads": 2, "head_size": 4}
QUERIES, KEYS, VALUES = np.random.default_rng(0).normal(size=(3, 1, 1, 140, 2, 4)).astype(np.float32)


@jax.jit
def attend(cache, at, mask):
    return cache.attend(*(jnp.take(x, at, axis=2) for x in (QUERIES, KEYS, VALUES)), at[None, None], mask, soft_cap=1.5)


def formula(length, window):
    scores = 1.5 * np.tanh(np.einsum("qhd,shd->hqs", QUERIES[0, 0, :length], KEYS[0, 0, :length]) / 2 / 1.5)
    back = np.arange(length)[:, None] - np.arange(length)
    weights = softmax(np.where((back >= 0) & (back < window), scores, -np.inf), axis=-1)
    return np.einsum("hqs,shd->qhd", weights, VALUES[0, 0, :length])


@pytest.mark.parametrize(
    ("slots", "window", "chunks"),
    [(512, None, [126, 1, 1, 1, 1]), (8, None, [3, 5]), (16, 5, [1, 3, 7, 1, 3]), (8, 20, [3, 5])],
    ids=["past a span", "chunks as wide as the cache", "a ring that wraps", "a ring that does not"],
)
def test_chunks_with_filler_give_the_formula(slots, window, chunks):
    kind = FullCache.empty if window is None else lambda **sizes: WindowCache.empty(window=window, **sizes)
    cache, start, outputs = kind(slots=slots, **SIZES), 0, []
    for size in chunks:
        width = 1 if size == 1 else max(size, 8)
        mixed, cache = attend(cache, start + np.arange(width), (np.arange(width) < size)[None, None])
        _, cache = attend(cache, start + size + np.arange(width), np.zeros((1, 1, width), bool))  # It leaves no trace.
        outputs.append(mixed[0, 0, :size])
        start += size
    np.testing.assert_allclose(np.concatenate(outputs), formula(start, window or start), atol=1e-5)


@pytest.mark.parametrize("reorders", [False, True])
def test_a_second_fork_raises(reorders):
    with pytest.raises(ValueError, match="forked already"):
        KVCache.empty(layers=1, slots=4, **SIZES).fork(2, 4, reorders).fork(2, 4, reorders)


def test_a_ring_refuses_a_wider_window():
    with pytest.raises(ValueError, match="window is 5, and this WindowCache keeps only 4"):
        WindowCache.empty(window=4, slots=8, **SIZES).attend(
            *(QUERIES[:, :, :1],) * 3, np.zeros((1, 1, 1), int), np.ones((1, 1, 1), bool), window=5
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pair(decode.Model):
    """Two models in one step, whose caches need no code to nest."""

    members: tuple
    vocab_size = toys.VOCAB

    def init_cache(self, batch, slots, encoded=None):
        return Caches(tuple(member.init_cache(batch, slots) for member in self.members))

    def __call__(self, tokens, positions, mask, cache):
        steps = [member(tokens, positions, mask, own) for member, own in zip(self.members, cache.members, strict=True)]
        logits = sum(member.logits(hidden) for member, (hidden, _) in zip(self.members, steps, strict=True))
        return logits, Caches(tuple(own for _, own in steps))

    def logits(self, hidden):
        return hidden


def test_caches_nest():
    assert check_model(Pair((toys.transformer(num_hidden_layers=1), mixer("window", "recurrent")))) is None


def test_wide_beams_move_their_own_past():
    """More tokens than are moved at once. Reading each result again must give its log-probabilities."""
    model = mixer("full", "window")
    beams = decode.generate(model, [[5, 6]], max_new_tokens=40, strategy=decode.Beam(9, 9), eos_token_id=())
    np.testing.assert_allclose(decode.score(model, [[5, 6]], beams.tokens).logprobs, beams.logprobs, atol=1e-4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listener(decode.Model):
    """Its encoder reads vectors, and it attends over them from the last token."""

    table: jax.Array
    vocab_size, decoder_start_token_id, max_positions = toys.VOCAB, 0, 6

    def encode(self, source, mask):
        return SourceCache.of(source["frames"][:, :, None], source["frames"][:, :, None], source["real"])

    def init_cache(self, batch, slots, encoded=None):
        return encoded

    def __call__(self, tokens, positions, mask, cache):
        return self.table[tokens] + 3 * cache.attend(self.table[tokens][..., None, :], scale=1.0)[..., 0, :], cache

    def logits(self, hidden):
        return hidden @ self.table[::-1].T


def test_an_encoder_of_ones_own_reads_any_source():
    rng = np.random.default_rng(0)
    table, frames = rng.normal(size=(toys.VOCAB, 4)).astype(np.float32), rng.normal(size=(3, 9, 4)).astype(np.float32)
    model, counts = Listener(jnp.asarray(table)), [9, 4, 7]
    source = {"frames": frames, "real": np.arange(9) < np.array(counts)[:, None]}
    expected = []
    for row, count in zip(frames, counts, strict=True):
        tokens = [0, 5]
        for _ in range(4):
            query = table[tokens[-1]]
            tokens.append(int(((query + 3 * softmax(row[:count] @ query) @ row[:count]) @ table[::-1].T).argmax()))
        expected.append([tokens[2:]])

    given = {"source": source, "decoder_input_ids": [0, 5]}
    result = decode.generate(model, None, max_new_tokens=4, **given)
    assert result.tolist() == expected == decode.stream(model, None, max_new_tokens=4, **given).result().tolist()
    many = dict(decode.generate_many(model, None, batch_size=2, max_new_tokens=4, **given))
    assert [many[index].tolist()[0] for index in range(3)] == expected
    np.testing.assert_allclose(decode.score(model, None, result.tokens, **given).logprobs, result.logprobs, atol=1e-5)
    with pytest.raises(ValueError, match="with source, input_ids must be None"):
        decode.generate(model, [[1]], source=source, max_new_tokens=1)
    with pytest.raises(ValueError, match="one row per prompt, got shapes"):
        decode.generate(model, source=(frames, frames[:2]), max_new_tokens=1)

"""`classify` gives a row the outputs that it has alone, however it is padded, split or compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import toys
from support.checkpoints import assert_same_weights

from jaxgen import decode, load_model, models, save_model

ROWS = [[5, 6, 7, 8, 9, 10, 11, 12, 13], [14], [15, 16, 17, 4]]


@pytest.fixture(scope="module")
def judge():
    judge, rng = models.add_head(toys.transformer("llama"), 2, kind="token"), np.random.default_rng(0)
    judge.classifier = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), judge.classifier)
    return judge


def alone(judge, row):
    """By the protocol's plain calls."""
    ids = np.array([[row]])
    hidden, _ = judge(ids, np.arange(len(row))[None, None], ids >= 0, judge.init_cache(1, len(row)))
    return np.asarray(judge.label_logits(hidden))[0, 0]


def test_any_padding_and_any_split_into_a_prefix(judge):
    rng = np.random.default_rng(1)
    rows = rng.integers(3, judge.vocab_size, (3, 9)).tolist()
    expected = np.stack([alone(judge, row) for row in rows])
    for trial in range(6):
        cuts = rng.integers(0, 10, 3) if trial else [9, 0, 4]
        prefix = decode.prefill(judge, [row[:cut] for row, cut in zip(rows, cuts, strict=True)])
        ids, mask, each = np.full((3, 12), -7), np.zeros((3, 12), int), np.zeros((3, 12, 2))
        for b, cut in enumerate(cuts):
            at = b, np.sort(rng.permutation(12)[: 9 - cut])
            ids[at], mask[at], each[at] = rows[b][cut:], 1, expected[b, cut:]
        given = {"attention_mask": mask, "prefix": prefix}
        np.testing.assert_allclose(decode.classify(judge, ids, **given), expected[:, -1], atol=1e-4)
        np.testing.assert_allclose(decode.classify(judge, ids, **given, per_token=True), each, atol=1e-4)


def test_after_a_prefix_only_the_new_step_is_read(judge):
    seen = []

    class Counted(decode.ModelWrapper):
        def __call__(self, tokens, positions, mask, cache):
            jax.debug.callback(seen.append, mask.sum())
            return self.model(tokens, positions, mask, cache)

    turn = decode.generate(judge, ROWS[:1], max_new_tokens=3, eos_token_id=[], return_prefix=True)
    text = ROWS[0] + turn.tolist()[0][0]
    outputs = decode.classify(Counted(judge), [[5, 6], []], prefix=turn.prefix)
    np.testing.assert_allclose(outputs, alone(judge, [*text, 5, 6])[[-1, -3]], atol=1e-4)
    jax.effects_barrier()
    assert sum(seen) == 2 + 2  # Each row also reads the prefix's last token.


def test_under_jit_a_bad_row_is_nan_and_a_mesh_changes_nothing(judge, tmp_path):
    batch, expected = toys.padded(ROWS), np.asarray(decode.classify(judge, ROWS))
    batch["input_ids"][1, -1] = judge.vocab_size
    save_model(judge, tmp_path)
    assert_same_weights(load_model(tmp_path), judge)
    outputs = jax.jit(decode.classify)(load_model(tmp_path, mesh=jax.make_mesh((2,), ("model",))), **batch)
    np.testing.assert_allclose(outputs, np.where([[1], [0], [1]], expected, np.nan), atol=1e-4)


def test_a_head_is_float32_and_adding_one_leaves_the_model_alone():
    model = toys.transformer("llama", dtype="bfloat16")
    head = nnx.state(models.add_head(model, kind="value"), nnx.PathContains("classifier"))
    assert [weight.dtype for weight in jax.tree.leaves(head)] == [np.float32] * 2
    assert model.label_names is None


def test_misuse_is_named(judge):
    plain = toys.transformer("llama")
    for call, error, message in [
        (lambda: decode.classify(plain, ROWS), ValueError, "no classification head"),
        (lambda: decode.classify(models.combine(lambda a, b: a, judge, judge), ROWS), ValueError, "no classification"),
        (lambda: decode.classify(toys.transformer("t5"), ROWS), ValueError, "is for decoders"),
        (lambda: decode.classify(judge, [[5], []]), ValueError, "row 1 of input_ids has no real token"),
        (lambda: decode.classify(judge, ROWS, per_token="yes"), TypeError, "per_token must be"),
        (lambda: models.add_head(plain, 2, kind="value"), ValueError, "one output"),
        (lambda: models.add_head(plain, ["a", "a"]), ValueError, "different names"),
        (lambda: models.add_head(plain, kind="reward"), ValueError, "kind must be"),
    ]:
        with pytest.raises(error, match=message):
            call()

import jax
import numpy as np
from support import toys

from jaxgen import decode
from jaxgen.models._checkpoints.blueprint import blueprint

ROWS, TOKENS, WIDTH = 4, 256, 32
ONE_STATE = 4 * ROWS * TOKENS * WIDTH


def working_space(**changes):
    config = toys.config("llama", hidden_size=WIDTH, intermediate_size=8 * WIDTH, **changes)
    model = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, np.float32), blueprint(config))

    def loss(model, reference, ids, mask):
        scores = decode.score(model, ids, attention_mask=mask, entropy=True, reference=reference)
        return (scores.logprobs + scores.entropy + scores.kl).sum()

    ids = jax.ShapeDtypeStruct((ROWS, TOKENS), np.int32)
    return jax.jit(jax.grad(loss)).lower(model, model, ids, ids).compile().memory_analysis().temp_size_in_bytes


def test_another_block_costs_its_inputs_and_not_its_activations():
    # The feed-forward layer's first product alone is 16 states.
    # Under three blocks, XLA's buffers overlap in other ways, which saves a fixed amount.
    assert working_space(num_hidden_layers=5) - working_space(num_hidden_layers=3) < 2 * 8 * ONE_STATE


def test_entropy_and_kl_never_hold_all_the_logits():
    vocab = 2**20
    assert working_space(num_hidden_layers=1, vocab_size=vocab) < 4 * ROWS * TOKENS * vocab / 2


def test_rematerialised_blocks_keep_their_forward_derivative_and_map_over_rows():
    def total(model, ids):
        return decode.score(model, ids[None]).total_logprob.sum()

    @jax.jit
    def both(model, rows):
        gradients = jax.vmap(jax.grad(total), (None, 0))(model, rows)
        last = jax.tree.map(lambda each: each[1], gradients)
        return last, jax.jvp(lambda model: total(model, rows[1]), (model,), (last,))[1]

    gradient, slope = jax.device_get(both(toys.transformer(num_hidden_layers=1), np.array([[5, 6, 7], [9, 1, 2]])))
    assert slope > 0
    np.testing.assert_allclose(slope, sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)), rtol=1e-4)

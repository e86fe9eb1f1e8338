import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from support import toys
from support.oracles.searches import STRATEGIES

import jaxgen
from jaxgen import decode
from jaxgen.models._checkpoints.checkpoint import Checkpoint

PROMPTS = [[5, 6, 7, 8, 9, 5, 6], [9, 1, 2, 8], [4, 4, 4, 4, 4]]  # Three rows, which no data axis here divides.
ARGUMENTS = {"max_new_tokens": 8, "key": jax.random.key(0)}
MESHES = [(8, 1), (1, 4), (2, 4)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(kind, shape=None, quantize=None, **changes):
        folder = tmp_path_factory.mktemp(kind)
        changes = {"num_key_value_heads": 4, "num_attention_heads": 8, **changes} if kind == "llama" else changes
        jaxgen.save_model(toys.transformer(kind, **changes), folder)
        return jaxgen.load_model(folder, mesh=shape and jax.make_mesh(shape, ("data", "model")), quantize=quantize)

    return load


def strategy_cases():
    """Every combination. Those in the quick suite still cover each strategy, and each mesh for each kind of model."""
    for i, name in enumerate(STRATEGIES):
        for j, kind in enumerate(("llama", "t5")):
            for k, shape in enumerate(MESHES):
                marks = [] if i % 2 == j and i // 2 % 3 == k else [pytest.mark.slow]
                yield pytest.param(name, kind, shape, marks=marks, id=f"{name}-{kind}-{shape[0]}x{shape[1]}")


@pytest.mark.parametrize(("name", "kind", "shape"), list(strategy_cases()))
def test_a_mesh_gives_the_results_of_one_device(load, name, kind, shape):
    prompts = [*PROMPTS, [7]] if shape == (2, 4) else PROMPTS
    run = functools.partial(decode.generate, input_ids=prompts, strategy=STRATEGIES[name], **ARGUMENTS)
    toys.assert_same(run(load(kind, shape)), run(load(kind)))


def test_stream_score_int8_drafts_and_generate_many_on_a_mesh(load):
    one, many = load("llama", None, "int8"), load("llama", (2, 4), "int8")
    expected = decode.generate(one, PROMPTS, **ARGUMENTS)
    toys.assert_same(decode.stream(many, PROMPTS, draft=decode.PromptLookup(2), **ARGUMENTS).result(), expected, 1e-3)
    scores = decode.score(many, PROMPTS, expected.tokens, target_mask=expected.mask)
    np.testing.assert_allclose(scores.logprobs, expected.logprobs, atol=1e-3)
    results = dict(decode.generate_many(many, PROMPTS, batch_size=2, **ARGUMENTS))
    assert [results[index].tolist()[0] for index in range(3)] == expected.tolist()


def share_on_one_device(tree):
    leaves = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim > 1]
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) / sum(leaf.nbytes for leaf in leaves)


def test_weights_and_cache_are_really_split(load):
    model = load("llama", (2, 4))
    assert share_on_one_device(model) == 1 / 4
    state = decode.init(model, PROMPTS, strategy=decode.Sample(2), **ARGUMENTS)
    for held in (state, decode.step(model, state)[0]):
        keys_and_values = [leaf for leaf in jax.tree.leaves(held._memory.cache) if leaf.dtype == np.float32]
        assert share_on_one_device(keys_and_values) == 1 / 8


def test_each_slice_of_the_checkpoint_is_read_once_and_alone(load, monkeypatch):
    reads, blocks = [], Checkpoint.blocks

    def counted(self, weight, *ranges):
        pieces = list(blocks(self, weight, *ranges))
        reads.append((weight, sum(block.size for _, block in pieces)))
        return pieces

    monkeypatch.setattr(Checkpoint, "blocks", counted)
    model = load("gpt2", (2, 4))
    projections = [(weight, size) for weight, size in reads if weight.is_projection]
    assert all(4 * size == np.prod(weight.shape) for weight, size in projections)
    assert len(projections) == 4 * len({weight for weight, _ in projections}) > 0
    toys.assert_same(jax.tree.leaves(model), jax.tree.leaves(toys.transformer("gpt2")), atol=0)


def test_heads_and_a_vocabulary_that_do_not_divide_are_replicated(load):
    odd = {"num_key_value_heads": 2, "vocab_size": 25}
    model = load("llama", (1, 4), **odd)
    assert 1 / 4 < share_on_one_device(model) < 1
    toys.assert_same(*(decode.generate(m, PROMPTS, **ARGUMENTS) for m in (model, load("llama", **odd))))


def test_a_model_that_the_user_sharded_is_respected(load):
    mesh = jax.make_mesh((4,), ("fsdp",))
    model = jax.tree.map(lambda weight: jax.device_put(weight, NamedSharding(mesh, jax.P("fsdp"))), load("llama"))
    result = decode.generate(model, PROMPTS, **ARGUMENTS)
    assert result.scores.devices() == set(mesh.devices.flat)
    toys.assert_same(result, decode.generate(load("llama"), PROMPTS, **ARGUMENTS))


def test_a_mesh_with_other_axes_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'data', 'model' or 'expert', got \('x',\)"):
        jaxgen.load_model(tmp_path, mesh=jax.make_mesh((2,), ("x",)))


def test_the_mesh_may_be_the_current_one(load):
    expected = decode.generate(load("llama"), PROMPTS, max_new_tokens=8)
    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"))):
        result = decode.generate(load("llama", (2, 4), num_hidden_layers=2), PROMPTS, max_new_tokens=8)
    toys.assert_same(result, expected)


def test_one_model_on_two_meshes_in_turn_and_each_new_cache_is_on_its_mesh(tmp_path):
    jaxgen.save_model(model := toys.transformer(num_hidden_layers=1), tmp_path)
    expected = decode.generate(model, [[5, 6]] * 4, max_new_tokens=2).tolist()
    for shape in ((4, 2), (2, 4)):
        sharded = jaxgen.load_model(tmp_path, mesh=jax.make_mesh(shape, ("data", "model")))
        assert decode.generate(sharded, [[5, 6]] * 4, max_new_tokens=2).tolist() == expected
        assert {len(leaf.devices()) for leaf in jax.tree.leaves(decode.prefill(sharded, [[5]] * 4)._cache)} == {8}

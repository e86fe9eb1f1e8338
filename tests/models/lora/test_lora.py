import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from support import toys
from support.checkpoints import assert_same_weights, edit_json, tuned

import jaxgen
from jaxgen import decode
from jaxgen.models import add_lora, merge_lora, save_adapter

KEY = jax.random.key(0)
PROMPTS, TARGETS = [[5, 6, 7], [9]], [[10, 11], [4, 12, 13]]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def logprobs(model):
    return np.asarray(decode.score(model, PROMPTS, TARGETS).logprobs)


def trained(model):
    graph, factors, frozen = nnx.split(model, nnx.LoRAParam, ...)
    return nnx.merge(graph, tuned(factors), frozen)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    jaxgen.save_model(toys.transformer(), folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module")
def model(base):
    return trained(add_lora(jaxgen.load_model(base), 2, key=KEY, alpha=3))


@pytest.fixture
def adapter(model, tmp_path):
    save_adapter(model, tmp_path / "adapter")
    return tmp_path / "adapter"


def test_fresh_factors_and_merging_change_no_output(base, model):
    plain = jaxgen.load_model(base)
    np.testing.assert_allclose(logprobs(add_lora(plain, 2, key=KEY, alpha=3)), logprobs(plain), atol=1e-6)
    assert np.abs(logprobs(model) - logprobs(plain)).max() > 0.1
    np.testing.assert_allclose(logprobs(merged := merge_lora(model)), logprobs(model), atol=1e-4)
    assert jax.tree.structure(merged) == jax.tree.structure(plain)


def test_the_blocks_stay_of_one_structure_and_new_factors_compile_nothing(model, compilations):
    assert len({jax.tree.structure(block) for block in model.decoder.blocks}) == 1
    before, other = logprobs(model), trained(model)
    compilations.clear()
    assert np.abs(logprobs(other) - before).max() > 0.1
    assert not compilations


def test_updating_the_new_model_leaves_the_old_one_alone():
    plain = nnx.clone(toys.transformer())
    adapted = add_lora(plain, 2, key=KEY, targets="q_proj")
    nnx.update(adapted, tuned(nnx.state(adapted)))
    assert_same_weights(plain, toys.transformer())


def test_targets_are_the_ends_of_names(tmp_path):
    save_adapter(add_lora(toys.transformer(), 3, key=KEY, targets=["v_proj", "layers.1.mlp.up_proj"]), tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / WEIGHTS)
    assert {name.removeprefix("base_model.model.model.layers."): x.shape for name, x in tensors.items()} == {
        f"{module}.lora_{factor}.weight": shape
        for module, outputs in (("0.self_attn.v_proj", 16), ("1.self_attn.v_proj", 16), ("1.mlp.up_proj", 48))
        for factor, shape in (("A", (3, 32)), ("B", (outputs, 3)))
    }
    assert len({x.tobytes() for name, x in tensors.items() if "lora_A" in name}) == 3


def test_an_adapter_loads_beside_its_base_and_by_itself(base, model, adapter):
    assert_same_weights(jaxgen.load_model(base, adapter=adapter), model)
    assert_same_weights(alone := jaxgen.load_model(adapter), model)
    assert jax.tree.structure(alone) == jax.tree.structure(model)


def test_an_adapter_over_merged_weights_names_no_base(model, tmp_path):
    save_adapter(add_lora(merge_lora(model), 2, key=KEY), tmp_path)
    with pytest.raises(ValueError, match=r"does not name its base; call load_model\(base, adapter="):
        jaxgen.load_model(tmp_path)


def test_an_adapter_in_a_checkpoints_own_folder_is_applied(model, adapter):
    jaxgen.save_model(toys.transformer(), adapter)
    assert_same_weights(jaxgen.load_model(adapter), model)
    assert_same_weights(jaxgen.load_model(adapter, adapter=adapter), model)
    with pytest.raises(ValueError, match="adapter beside its weights"):
        jaxgen.load_model(adapter, bridge=True)
    (adapter / "model.safetensors").unlink()
    assert_same_weights(jaxgen.load_model(adapter), model)


def descended(model):
    """The loss, and the model after a step of gradient descent on its factors."""
    graph, factors, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def loss(factors, frozen):
        return -decode.score(nnx.merge(graph, factors, frozen), PROMPTS, TARGETS).total_logprob.sum()

    value, gradient = jax.device_get(jax.jit(jax.value_and_grad(loss))(factors, frozen))
    return value, gradient, nnx.merge(graph, jax.tree.map(lambda x, g: x - 1e-3 * g, factors, gradient), frozen)


@pytest.mark.parametrize(
    "options",
    [{"quantize": "int8"}, pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow)],
    ids=["int8", "bfloat16"],
)
def test_factors_train_over_small_weights(model, adapter, options):
    small = jaxgen.load_model(adapter, **options)
    np.testing.assert_allclose(logprobs(small), logprobs(model), atol=0.1)
    before, gradient, stepped = descended(small)
    assert all(leaf.any() and leaf.dtype == np.float32 for leaf in jax.tree.leaves(gradient))
    assert -logprobs(stepped).sum() < before - 0.1


def test_factors_on_a_mesh(base, model, adapter):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    plain, spread = jaxgen.load_model(base, mesh=mesh), jaxgen.load_model(adapter, mesh=mesh)
    np.testing.assert_allclose(logprobs(spread), logprobs(model), atol=1e-4)
    assert all(len(leaf.devices()) == 4 for leaf in jax.tree.leaves(add_lora(plain, 2, key=KEY)))
    merged = merge_lora(spread)
    toys.assert_same(merged, merge_lora(model))
    for one, other in zip(jax.tree.leaves(merged), jax.tree.leaves(plain), strict=True):
        assert one.sharding.is_equivalent_to(other.sharding, one.ndim)


@pytest.mark.slow
def test_a_mesh_gives_the_gradient_of_one_device(model, adapter):
    spread = jaxgen.load_model(adapter, mesh=jax.make_mesh((2, 2), ("data", "model")))
    toys.assert_same(descended(spread)[:2], descended(model)[:2])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rank": 0}, ValueError, "rank must be at least 1"),
        ({"alpha": float("nan")}, ValueError, "alpha must be positive"),
        ({"alpha": "8"}, TypeError, "alpha must be a number"),
        ({"key": 0}, TypeError, "key must be a JAX random key"),
        ({"targets": []}, ValueError, "targets is empty"),
        ({"targets": ["q_proj", "proj"]}, ValueError, "'proj' names no projection of this model; it has .*v_proj"),
        ({"targets": "lm_head"}, ValueError, "'lm_head' names no projection"),
        ({"model": toys.trigram(toys.trigram_table(4))}, TypeError, "add_lora needs a model from load_model"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        add_lora(**{"model": toys.transformer(), "rank": 2, "key": KEY, **arguments})


def test_routed_experts_are_refused_by_name():
    with pytest.raises(ValueError, match=r"'w1' names .*experts"):
        add_lora(toys.transformer(model_type="mixtral", num_local_experts=2), 2, key=KEY, targets="w1")


def test_calls_in_the_wrong_order_say_what_to_call(model, adapter, tmp_path):
    with pytest.raises(ValueError, match=r"save_adapter.*merge_lora"):
        jaxgen.save_model(model, tmp_path / "whole")
    with pytest.raises(ValueError, match="fold them in with merge_lora"):
        add_lora(model, 2, key=KEY)
    with pytest.raises(ValueError, match="merge_lora needs a model with LoRA factors"):
        merge_lora(toys.transformer())
    with pytest.raises(ValueError, match="save_adapter needs a model with LoRA factors"):
        save_adapter(toys.transformer(), tmp_path / "whole")
    with pytest.raises(TypeError, match="cannot be merged into int8"):
        merge_lora(jaxgen.load_model(adapter, quantize="int8"))
    with pytest.raises(ValueError, match=r"has no config\.json"):
        jaxgen.load_model(adapter, adapter=adapter)
    assert not (tmp_path / "whole").exists()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("bias", "all"),
        ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2]]),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(adapter, option, value):
    edit_json(adapter / CONFIG, **{option: value})
    with pytest.raises(ValueError, match=f"sets {option}="):
        jaxgen.load_model(adapter)


def test_an_unknown_key_is_ignored_with_a_warning_as_in_peft(model, adapter):
    edit_json(adapter / CONFIG, unsloth_fixed=True, a_later_option=None)
    with pytest.warns(UserWarning, match="ignoring unsloth_fixed in the adapter"):
        assert_same_weights(jaxgen.load_model(adapter), model)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("rank_pattern", {"(": 2}),
        ("rank_pattern", ["q_proj"]),
        ("alpha_pattern", {"never_matched[": 2}),
        ("alpha_pattern", {"q_proj": "2"}),
        ("target_modules", "*_proj"),
        ("target_modules", [3]),
        ("exclude_modules", {"q_proj": True}),
        ("layers_to_transform", "0"),
        ("layers_pattern", ["("]),
        ("r", True),
        ("lora_alpha", None),
    ],
)
def test_a_malformed_field_is_named(adapter, field, value):
    edit_json(adapter / CONFIG, **{field: value})
    with pytest.raises(ValueError, match=f"^{field} in the adapter .* must be"):
        jaxgen.load_model(adapter)


def test_an_adapter_that_targets_none_of_its_tensors(adapter):
    edit_json(adapter / CONFIG, target_modules=["c_attn"])
    with pytest.raises(ValueError, match="holds no factors for this model that its target_modules selects"):
        jaxgen.load_model(adapter)


def test_a_quantised_base_is_named_with_the_way_round_it(base, model, adapter, tmp_path):
    jaxgen.save_model(toys.transformer(), small := tmp_path / "base-bnb-4bit")
    edit_json(small / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    edit_json(adapter / CONFIG, base_model_name_or_path=str(small))
    with pytest.raises(ValueError, match=r"base-bnb-4bit: .*quantization_config.*load_model\(base, adapter="):
        jaxgen.load_model(adapter)
    assert_same_weights(jaxgen.load_model(base, adapter=adapter), model)


def test_the_format_has_a_version_and_a_later_one_is_refused(adapter):
    with safetensors.safe_open(adapter / WEIGHTS, "numpy") as file:
        assert file.metadata() == {"format": "pt", "jaxgen_adapter_version": "2"}
    tensors = safetensors.numpy.load_file(adapter / WEIGHTS)
    safetensors.numpy.save_file(tensors, adapter / WEIGHTS, metadata={"jaxgen_adapter_version": "3"})
    with pytest.raises(ValueError, match="version 3 of the format; upgrade jaxgen"):
        jaxgen.load_model(adapter)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: dict(list(tensors.items())[1:]), r"lora_[AB] is missing"),
        (lambda tensors: {name: x[:-1] for name, x in tensors.items()}, r"lora_A has shape \(1, \d+\)"),
        (lambda tensors: {name.replace("layers.1", "layers.2"): x for name, x in tensors.items()}, "holds .*layers.2"),
        (lambda tensors: {**tensors, "base_model.model.lm_head.lora_A.weight": np.ones((2, 32))}, "holds .*lm_head"),
        (lambda tensors: {}, "holds no factors"),
    ],
    ids=["missing", "shape", "layer", "head", "empty"],
)
def test_tensors_that_do_not_fit(adapter, edit, message):
    edit_json(adapter / CONFIG, target_modules=".*(_proj|lm_head)")
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(adapter / WEIGHTS)), adapter / WEIGHTS)
    with pytest.raises(ValueError, match=message):
        jaxgen.load_model(adapter)


def test_a_base_given_by_a_relative_path_is_found_from_elsewhere(base, tmp_path, monkeypatch):
    monkeypatch.chdir(base.parent)
    save_adapter(add_lora(jaxgen.load_model(base.name), 2, key=KEY), tmp_path)
    assert json.loads((tmp_path / CONFIG).read_text())["base_model_name_or_path"] == str(base.resolve())

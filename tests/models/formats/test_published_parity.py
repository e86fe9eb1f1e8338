"""Each published format gives the results of the dequantised model, and stays in its bits."""

import functools
import json

import jax
import numpy as np
import pytest
import safetensors.torch
import transformers
from flax import nnx
from support import oracle, toys
from support.checkpoints import WEIGHTS, assert_same_weights, edit_json, tuned
from support.oracles import quantised

import jaxgen
from jaxgen import decode, models
from jaxgen.models._formats.quantized import Quantized

PROMPTS, TARGETS = [[5, 6, 7, 8], [9]], [[10, 11, 12], [13, 14, 15, 16, 17]]
FORMATS = {
    "mxfp4": quantised.mxfp4,
    "fp8": quantised.fp8,
    "packed int4 with zero points": functools.partial(quantised.compressed_tensors, symmetric=False),
    "nf4, fused with floats": functools.partial(
        quantised.nf4, ends=("q_proj", "v_proj", "up_proj", "down_proj", "head")
    ),
    "fp8 with narrow last blocks, fused with floats": functools.partial(
        quantised.fp8, name="qwen3_5_moe", block=(7, 20)
    ),
    "fp8 with one scale": functools.partial(quantised.fp8, name="ministral3", block=None),
    "packed int4, experts": functools.partial(quantised.compressed_tensors, name="qwen3_moe"),
    "packed int8 by rows": functools.partial(
        quantised.compressed_tensors, num_bits=8, group_size=None, strategy="channel", symmetric=False
    ),
    "nf4 with plain scales": functools.partial(quantised.nf4, name="phi3", nested=False),
}
QUICK = list(FORMATS)[:4]

pytestmark = pytest.mark.filterwarnings("error:loading the checkpoint without")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def made(name):
        return (folder := tmp_path_factory.mktemp("quantised")), FORMATS[name](folder)

    return made


@oracle.architectures(*QUICK, among=FORMATS)
def test_logits_equal_those_of_the_dequantised_model(name, made):
    folder, theirs = made(name)
    oracle.assert_same_logits(jaxgen.load_model(folder), theirs, PROMPTS, TARGETS)


@oracle.architectures(among=FORMATS)
def test_tokens_on_a_mesh_equal_those_of_the_dequantised_model(name, made):
    folder, theirs = made(name)
    ours = jaxgen.load_model(folder, mesh=jax.make_mesh((2, 2), ("expert", "model"), devices=jax.devices()[:4]))
    oracle.assert_matches(decode.generate(ours, PROMPTS, max_new_tokens=6), theirs, PROMPTS, max_new_tokens=6)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_in_their_bits_when_read_in_blocks_sharded_or_saved(name, made, tmp_path, monkeypatch):
    model = jaxgen.load_model(folder := made(name)[0])
    weights = [x for x in jax.tree.leaves(model, lambda x: isinstance(x, Quantized)) if isinstance(x, Quantized)]
    codes = [x for x in jax.tree.leaves(weights) if x.dtype == np.uint32]
    stored = safetensors.torch.load_file(folder / WEIGHTS).items()
    ends = ".weight", "_blocks", "_packed"
    narrow = [x for name, x in stored if name.endswith(ends) and str(x.dtype) != "torch.float32"]
    assert sum(x.nbytes for x in codes) == sum(x.nbytes for x in narrow) > 0

    monkeypatch.setattr("jaxgen.models._checkpoints.checkpoint._NUMBERS_PER_READ", 100)
    mesh = jax.make_mesh((2, 4), ("expert", "model"))
    jaxgen.save_model(sharded := jaxgen.load_model(folder, mesh=mesh), tmp_path)
    assert_same_weights(sharded, model)
    assert_same_weights(again := jaxgen.load_model(tmp_path), model)
    assert jax.tree.structure(again.decoder) == jax.tree.structure(model.decoder)
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@oracle.architectures("nf4, fused with floats", among=QUICK)
def test_lora_has_the_gradient_that_it_has_over_the_dequantised_model(name, made, tmp_path):
    folder, theirs = made(name)
    models.save_adapter(adapted(jaxgen.load_model(folder)), tmp_path / "adapter")
    (tmp_path / "floats").mkdir()
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "floats" / WEIGHTS)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    (tmp_path / "floats" / "config.json").write_text(json.dumps(config))

    def gradient(model):
        graph, factors, frozen = nnx.split(model, nnx.LoRAParam, ...)

        def loss(factors, frozen):
            return decode.score(nnx.merge(graph, factors, frozen), PROMPTS, TARGETS).total_logprob.sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(factors, frozen))

    ours = jaxgen.load_model(tmp_path / "adapter")
    toys.assert_same(gradient(ours), gradient(adapted(jaxgen.load_model(tmp_path / "floats"))), atol=2e-3)


def adapted(model):
    graph, factors, frozen = nnx.split(models.add_lora(model, 2, key=jax.random.key(0)), nnx.LoRAParam, ...)
    return nnx.merge(graph, tuned(factors), frozen)


def group(**changes):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False}
    return {"config_groups": {"group_0": {"weights": weights | changes}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (QUICK[0], {"quant_method": "awq"}, "quant_method 'awq' in quantization_config is not supported"),
        (QUICK[0], {"jaxgen_version": 3}, "version 3 of jaxgen's format"),
        (QUICK[0], {"quant_method": "fp8"}, "lacks the tensors"),
        (QUICK[1], {"weight_block_size": [8, 8]}, r"weight_scale_inv has shape .* config.json implies"),
        (QUICK[1], {"weight_block_size": None}, "has no weight_block_size"),
        (QUICK[1], {"weight_block_size": [4]}, r"weight_block_size=\[4\]"),
        (QUICK[1], {"quant_method": "mxfp4"}, "leaves no place"),
        (QUICK[2], {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        (QUICK[2], {"transform_config": {"config_groups": {"u": {}}}}, "transform_config="),
        (QUICK[2], group(num_bits=3), "num_bits=3"),
        (QUICK[2], group(actorder="group"), "actorder='group'"),
        (QUICK[2], group(group_size=24), "fit no scheme"),
        (QUICK[2], group(symmetric=True), "fit no scheme"),
        (QUICK[3], {"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type='fp4'"),
        (QUICK[3], {"load_in_8bit": True}, "load_in_8bit=True"),
    ],
)
def test_other_formats_and_settings_that_do_not_fit_are_refused(name, changes, message, made, tmp_path):
    (tmp_path / WEIGHTS).symlink_to((folder := made(name)[0]) / WEIGHTS)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        jaxgen.load_model(tmp_path)


@pytest.mark.parametrize("name", QUICK)
def test_a_config_of_another_size_is_refused(name, made, tmp_path):
    jaxgen.save_model(jaxgen.load_model(made(name)[0]), tmp_path / "ours")
    FORMATS[name](tmp_path / "theirs")
    for folder in tmp_path.iterdir():
        edit_json(folder / "config.json", intermediate_size=32)
        with pytest.raises(ValueError, match=r"config\.json implies"):
            jaxgen.load_model(folder)

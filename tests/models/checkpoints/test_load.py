"""Reading a checkpoint from a folder."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support import toys
from support.checkpoints import INDEX, WEIGHTS, assert_same_weights, edit_json, edit_tensors, shard, tuned

from jaxgen import load_model, save_model

NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def model():
    return toys.transformer("llama")


@pytest.fixture
def folder(model, tmp_path):
    save_model(model, tmp_path)
    return tmp_path


def test_the_index_decides_against_a_stray_file(model, folder):
    zeros = {name: tensor * 0 for name, tensor in safetensors.numpy.load_file(folder / WEIGHTS).items()}
    shard(folder)
    safetensors.numpy.save_file(zeros, folder / "consolidated.safetensors")
    assert_same_weights(load_model(folder), model)


@pytest.mark.parametrize("shards_remain", [True, False])
def test_a_single_file_comes_before_an_index(model, folder, shards_remain):
    shard(folder)
    save_model(newer := tuned(model), folder / "newer")
    (folder / "newer" / WEIGHTS).rename(folder / WEIGHTS)
    for path in () if shards_remain else folder.glob("model-*"):
        path.unlink()
    assert_same_weights(load_model(folder), newer)


def test_the_file_that_the_config_names_comes_first_until_a_save(model, folder):
    save_model(newer := tuned(model), folder / "newer")
    edit_json(folder / "config.json", transformers_weights=f"newer/{WEIGHTS}")
    assert_same_weights(loaded := load_model(folder), newer)
    save_model(newest := tuned(loaded), folder)
    assert_same_weights(load_model(folder), newest)


def test_a_subfolder(model, folder):
    save_model(newer := tuned(model), folder / "runs" / "step-9")
    assert_same_weights(load_model(folder, subfolder="runs/step-9"), newer)
    with pytest.raises(ValueError, match=r"has no runs/config\.json"):
        load_model(folder, subfolder="runs")
    with pytest.raises(ValueError, match=r"subfolder='\.\.' is outside"):
        load_model(folder / "runs", subfolder="..")


@pytest.mark.parametrize("argument", ["subfolder", "token", "cache_dir"])
def test_an_argument_of_the_wrong_type(folder, argument):
    with pytest.raises(TypeError, match=f"{argument} must be"):
        load_model(folder, **{argument: 3})


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("head", ["v_head.summary.weight", "score.weight", "classification_head.dense.bias"])
def test_the_head_of_another_task_is_left_out_with_a_warning(model, folder, head, bare):
    prefix = "model." if bare else ""
    edit_tensors(folder, lambda tensors: {k.removeprefix(prefix): v for k, v in tensors.items()} | {head: np.ones(2)})
    with pytest.warns(UserWarning, match=f"without the tensor {head}, which generation does not use"):
        assert_same_weights(load_model(folder), model)
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"holds the tensors (model\.)?layers\.1\."):
        load_model(folder)


@pytest.mark.parametrize(
    ("stored", "fields", "expected"),
    [
        ("float32", {"dtype": "bfloat16"}, "bfloat16"),
        ("float32", {"dtype": None, "torch_dtype": "float16"}, "float16"),
        ("bfloat16", {"dtype": None}, "bfloat16"),
        ("float64", {"dtype": None}, "float32"),
    ],
)
def test_auto_is_the_dtype_of_the_config_or_else_of_the_file(folder, stored, fields, expected):
    edit_tensors(folder, lambda tensors: {name: tensor.astype(jnp.dtype(stored)) for name, tensor in tensors.items()})
    edit_json(folder / "config.json", **fields)
    assert {weight.dtype.name for weight in jax.tree.leaves(load_model(folder, dtype="auto"))} == {expected}


def test_weights_go_to_the_default_device(folder):
    with jax.default_device(device := jax.devices()[-1]):
        assert {weight.device for weight in jax.tree.leaves(load_model(folder))} == {device}


@pytest.mark.parametrize(
    ("kind", "prefix", "buffers"),
    [
        ("gpt2", "transformer.", {"h.0.attn.bias": np.ones((1, 1, 60, 60), bool), "h.1.attn.masked_bias": np.ones(())}),
        ("llama", "model.", {"layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)}),
    ],
)
@pytest.mark.parametrize("bare", [False, True])
def test_names_with_or_without_the_prefix_and_old_buffers(kind, prefix, buffers, bare, tmp_path):
    save_model(model := toys.transformer(kind), tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {prefix + name: value for name, value in buffers.items()})
    if bare:
        edit_tensors(tmp_path, lambda tensors: {name.removeprefix(prefix): value for name, value in tensors.items()})
    assert_same_weights(load_model(tmp_path), model)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_a_tied_weight_is_one_array_under_whichever_names_it_is_stored(names, tmp_path):
    def rename(tensors):
        embedding = tensors.pop("model.embed_tokens.weight")
        return tensors | dict.fromkeys(names, embedding)

    save_model(model := toys.transformer("llama", tie_word_embeddings=True), tmp_path)
    edit_tensors(tmp_path, rename)
    assert_same_weights(load_model(tmp_path), model)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_weight_read_in_many_blocks(kind, tmp_path, monkeypatch):
    save_model(model := toys.transformer(kind), tmp_path)
    monkeypatch.setattr("jaxgen.models._checkpoints.checkpoint._NUMBERS_PER_READ", 100)
    assert_same_weights(load_model(tmp_path), model)


@pytest.mark.parametrize("stored", ["float64", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize("dtype", ["float32", jnp.bfloat16, np.dtype("float16")], ids=str)
def test_dtypes(model, folder, stored, dtype):
    edit_tensors(folder, lambda tensors: {name: tensor.astype(jnp.dtype(stored)) for name, tensor in tensors.items()})
    expected = jax.tree.map(lambda weight: np.asarray(weight).astype(jnp.dtype(stored)).astype(dtype), model)
    assert_same_weights(load_model(folder, dtype=dtype), expected)


@pytest.mark.parametrize("dtype", ["int8", "float64", None])
def test_other_dtypes_are_refused(folder, dtype):
    with pytest.raises(ValueError, match=f"one of auto, float32, bfloat16, float16; got {dtype!r}"):
        load_model(folder, dtype=dtype)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: {name: tensors[name] for name in tensors.keys() - {NORM}}, f"lacks the tensor {NORM}$"),
        (lambda tensors: {k: v for k, v in tensors.items() if "lm_head" not in k}, "lacks the tensor lm_head.weight"),
        (lambda tensors: {NORM: tensors[NORM]}, r"lacks the tensors .* and \d+ more"),
        (lambda tensors: tensors | {NORM: np.ones(31)}, rf"{NORM} has shape \(31,\), and config.json implies \(32,\)"),
        (lambda tensors: tensors | {"lm_head.bias": np.ones(2)}, "holds the tensor lm_head.bias, for which"),
        (lambda tensors: tensors | {NORM: np.ones(32, np.int8)}, f"{NORM} in .* has the dtype I8"),
    ],
)
def test_wrong_tensors_are_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=message):
        load_model(folder)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_named(folder, kept):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{WEIGHTS} is truncated"):
        load_model(folder)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (None, "has no weight_map"),
        ({NORM: "lost.safetensors"}, "has no lost.safetensors"),
        ({NORM: f"../{WEIGHTS}"}, "outside the checkpoint"),
        ({"other.weight": "shard.safetensors"}, "places the tensor other.weight in .*, which does not hold it"),
    ],
)
def test_a_wrong_index(folder, places, message):
    (folder / WEIGHTS).rename(folder / "shard.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    with pytest.raises(ValueError, match=message):
        load_model(folder)


@pytest.mark.parametrize("file", ["config.json", WEIGHTS])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(ValueError, match=f"has no {file}"):
        load_model(folder)


def test_a_path_that_is_no_folder(folder):
    for name in (folder / "absent", str(folder / WEIGHTS), "./absent"):
        with pytest.raises(ValueError, match="is not a folder; a checkpoint is"):
            load_model(name)
    with pytest.raises(ValueError, match="revision='main' is for Hub names"):
        load_model(folder, revision="main")
    with pytest.raises(TypeError, match="a Hub name or a folder, got None"):
        load_model(None)


def test_a_pytorch_file_without_pytorch_says_what_to_install(folder, monkeypatch):
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pytorch_model\.bin .* pip install torch"):
        load_model(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; these are: bart, .*gpt2, .*t5"),
        ({"model_type": ["llama"]}, "is not supported"),
        (
            {"rope_scaling": {"type": "axial"}},
            "RoPE type 'axial' .*: default, dynamic, linear, llama3, longrope, proportional, yarn",
        ),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}, "short_factor .* a list of 4 numbers"),
        ({"rope_scaling": {"type": "yarn", "factor": 0}}, "factor in config.json must be a number above 0"),
        ({"model_type": "mixtral", "num_local_experts": 1}, "num_experts_per_tok .* is 2, and there are 1 experts"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3"}, "lacks text_config"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers .* for each layer"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "factor in config.json must be a number"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "lacks hidden_size, which a llama model needs"),
        ({"hidden_size": "32"}, "hidden_size in config.json must be a whole number, 1 or more, got '32'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers .* got 0"),
        ({"num_hidden_layers": 1.5}, "num_hidden_layers .* got 1.5"),
        ({"num_hidden_layers": 1}, r"holds the tensors model\.layers\.1\."),
        ({"num_key_value_heads": 3}, r"num_key_value_heads \(3\) must divide"),
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps in config.json must be a number"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings in config.json must be true or false"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "linear_attention"]}, "layer_types must be"),
        ({"model_type": "gpt2", "num_attention_heads": 5}, "5 attention heads, which do not divide"),
    ],
)
def test_a_wrong_config_is_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load_model(folder)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_broken_json_is_named_with_its_line(folder, file):
    (folder / file).write_text('{\n"eos_token_id": 3,\n oops}')
    with pytest.raises(ValueError, match=f"{file} is not valid JSON: .* line 3"):
        load_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_other_programs_save_them(folder, encoding):
    clean = load_model(folder)
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text(), parse_int=float), indent=2)
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    loaded = load_model(folder)
    assert_same_weights(loaded, clean)
    assert jax.tree.structure(loaded.decoder) == jax.tree.structure(clean.decoder)
    assert (loaded.eos_token_id, loaded.generation_config) == (clean.eos_token_id, clean.generation_config)


def test_null_in_a_config_is_the_default(folder):
    clean = load_model(folder)
    edit_json(folder / "config.json", rms_norm_eps=None, rope_scaling=None, rope_theta=None, head_dim=None)
    assert jax.tree.structure(load_model(folder).decoder) == jax.tree.structure(clean.decoder)


def test_token_ids_come_from_the_generation_config_and_then_from_the_config(folder):
    edit_json(folder / "config.json", eos_token_id=7, pad_token_id=8, num_beams=4)
    edit_json(folder / "generation_config.json", eos_token_id=[0, 6], pad_token_id=None, _from_model_config=True)
    model = load_model(folder)
    assert (model.eos_token_id, model.pad_token_id) == ((0, 6), 8)
    assert "num_beams" not in model.generation_config

    (folder / "generation_config.json").unlink()
    model = load_model(folder)
    assert model.eos_token_id == (7,)
    assert model.generation_config == {"eos_token_id": 7, "pad_token_id": 8, "num_beams": 4}

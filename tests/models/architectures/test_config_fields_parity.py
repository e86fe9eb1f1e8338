"""Changes each field of each config class in turn: we give transformers' logits, or an error that names the field.

The fields are found in the installed transformers, so a new architecture needs only its line in `TINY`, and a field
that a later release adds is tried as soon as it appears.
"""

import contextlib
import dataclasses
import inspect
import json
import re

import jax
import numpy as np
import pytest
import transformers
from support.checkpoints import edit_tensors
from support.oracle import TINY, architectures, assert_same_logits, config_json, load_pair, logits_alone, reference_of

from jaxgen.models._checkpoints.blueprint import architecture_of, blueprint

PROMPT, TARGET = [9, 8, 17, 12, 9, 21, 14, 10, 11], [13, 22, 8, 19]

LINEAR = {"rope_type": "linear", "factor": 4.0}
OTHER_VALUES = {
    "activation_function": ["relu", "gelu"],
    "architectures": [["Other"]],
    "attn_logit_softcapping": [0.5],
    "begin_suppress_tokens": [[5]],
    "decoder_vocab_size": [30],
    "dense_act_fn": ["silu"],
    "dtype": ["float16"],
    "feed_forward_proj": ["gated-silu"],
    "final_logit_softcapping": [0.5],
    "forced_eos_token_id": [5],
    "head_dim": [16],
    "hidden_act": ["relu"],
    "hidden_activation": ["relu"],
    "hybrid_override_pattern": ["*ME-"],
    "id2label": [{"0": "only"}],
    "is_causal": [False],
    "label2id": [{"only": 0}],
    "layer_types": [["full_attention", "sliding_attention"], ["full_attention", "linear_attention"]],
    "layers_block_type": [["attention", "mamba", "moe", "mlp"]],
    "mamba_dt_limit": [[0.5, 1.0]],
    "mamba_hidden_act": ["relu"],
    "mamba_ssm_cache_dtype": ["float16"],
    "mlp_hidden_act": ["silu"],
    "mlp_layer_types": [["sparse", "dense"]],
    "mlp_only_layers": [[1]],
    "mtp_hybrid_override_pattern": ["M"],
    "mtp_layers_block_type": [["moe"]],
    "n_inner": [40],
    "no_rope_layers": [[0, 1]],
    "original_max_position_embeddings": [8],
    "output_gate_type": ["silu", "sigmoid"],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{"1": {"intermediate_size": 40}}, {"1": {"head_dim": 8}}],
    "ple_layer_ids": [[], [1, 2]],
    "problem_type": ["regression"],
    "rope_parameters": [LINEAR, {"sliding_attention": LINEAR, "full_attention": LINEAR}],
    "rope_scaling": [LINEAR],
    "rotary_pct": [0.5],
    "summary_activation": ["tanh"],
    "summary_type": ["last"],
    "suppress_tokens": [[5]],
    "time_step_limit": [[0.5, 1.0]],
    "torch_dtype": ["float16"],
    "transformers_version": ["4.0.0"],
    "use_bidirectional_attention": [True, "all", "vision"],
}
"""For the fields whose value gives no hint of another. Any other that is unset is tried as a switch and as a number."""

NOT_SETTINGS = {
    "attn_implementation",
    "experts_implementation",
    "model_type",
    "name_or_path",
    "text_config",
    "vision_config",
}
"""How transformers runs the model, and which model it is."""

SLOW = {
    "deepseek_v3",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
    "glm4_moe_lite",
    "gpt_oss",
    "granite",
    "ministral3",
    "nemotron_h",
    "olmo3",
    "qwen3_5_moe",
    "qwen4_moe",
}


def fields_of(name, folder, monkeypatch):
    """The config, and the fields that its class declares or takes, or that the model reads from it."""
    read, original = set(), transformers.PreTrainedConfig.__getattribute__

    def recording(config, field):
        caller = inspect.currentframe().f_back.f_globals["__name__"]
        if re.match(r"transformers\.(models\.(?!auto)|masking_utils|modeling_rope_utils)", caller):
            read.add(field)
        return original(config, field)

    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedConfig, "__getattribute__", recording)
        config = run(config_json(*TINY[name]), folder)[0].config
    kind = type(config)
    declared = {field.name for field in dataclasses.fields(kind)} | kind.attribute_map.keys()
    code = inspect.getsource(kind.__post_init__) + inspect.getsource(kind.convert_rope_params_to_dict)
    code += inspect.getsource(transformers.PreTrainedConfig.__post_init__)
    taken = set(re.findall(r'kwargs\.(?:get|pop|setdefault)\(\s*"(\w+)"', code))
    fields = declared | taken | {field for field in read if not hasattr(kind, field)} | {"layer_types"}
    return config, sorted(field for field in fields - NOT_SETTINGS if field in declared or not field.startswith("_"))


def other_values(config, field):
    value = vars(config)[field] if field in vars(config) else getattr(config, field, None)
    if field in OTHER_VALUES:
        return [other for other in OTHER_VALUES[field] if other != value]
    if value is None:
        return [True, 2]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [2 * value if 0 < value <= 64 else 1]
    assert isinstance(value, float), f"{type(config).__name__} has a new field, {field}; add it to OTHER_VALUES"
    return [0.3]


def run(settings, folder):
    (folder / "config.json").write_text(json.dumps(settings))
    theirs = reference_of(transformers.AutoConfig.from_pretrained(folder))
    return theirs, logits_alone(theirs, PROMPT, TARGET)


def is_same_model(*configs):
    with contextlib.suppress(ValueError):
        one, other = map(blueprint, configs)
        one.origin = other.origin
        return jax.tree.flatten(one) == jax.tree.flatten(other)
    return False


def assert_honoured_or_refused(settings, field, theirs, folder):
    theirs.save_pretrained(folder)
    if theirs.config.tie_word_embeddings and settings.get("tie_word_embeddings") is False:
        # transformers ties a new T5 whatever its config says, where the published ones hold a head.
        edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": theirs.lm_head.weight.detach().numpy()})
    (folder / "config.json").write_text(json.dumps(settings))
    try:
        pair = load_pair(folder)
    except ValueError as error:
        assert field in str(error)
        return
    assert_same_logits(pair.ours, pair.theirs, [PROMPT], [TARGET], atol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["unread", "every"])
@architectures(*TINY.keys() - SLOW)
def test_a_changed_field_is_honoured_or_refused(name, every, tmp_path, monkeypatch):
    """The quick run tries the fields that we do not read, and compiles only if one changes transformers' logits."""
    base = config_json(*TINY[name])
    config, fields = fields_of(name, tmp_path, monkeypatch)
    architecture, before = architecture_of(base)[0], run(base, tmp_path)[1]
    ours = {*architecture.sizes, *architecture.defaults, *architecture.aliases}
    accepted, failures = 0, []
    for field in fields if every else sorted(set(fields) - ours):
        for value in other_values(config, field):
            settings, theirs = {**base, field: value}, None
            with contextlib.suppress(Exception):  # What transformers cannot run is no checkpoint.
                theirs, after = run(settings, tmp_path)
            accepted += theirs is not None
            if theirs is None or (np.array_equal(before, after) and (not every or is_same_model(base, settings))):
                continue
            try:
                assert_honoured_or_refused(settings, field, theirs, tmp_path)
            except Exception as error:
                failures.append(f"{field}={value!r}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    assert accepted >= 10

"""Checks a `config.json`, and builds its blueprint: the model with a `Stored` in place of each weight."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jaxgen._core.arguments import token_ids
from jaxgen.config._fields import SUPPORTED
from jaxgen.models._architectures import ARCHITECTURES, MULTIMODAL
from jaxgen.models._architectures.architecture import Architecture, Config
from jaxgen.models._formats import reader_of
from jaxgen.models._layers.transformer import Origin, Transformer

_NULL_IS_A_VALUE = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "norm_topk_prob",
    "num_key_value_heads",
    "q_lora_rank",
    "rope_interleave",
    "sliding_window",
)
_MAY_BE_ZERO = (
    "first_k_dense_replace",
    "hidden_size_per_layer_input",
    "max_window_layers",
    "num_kv_shared_layers",
    "num_nextn_predict_layers",
    "seed",
)


def text_model(config: Config) -> Config:
    """The config of the part of a checkpoint that reads and writes text."""
    return MULTIMODAL[kind].text_config(config) if (kind := str(config.get("model_type"))) in MULTIMODAL else config


def architecture_of(config: Config) -> tuple[Architecture, Config]:
    """The architecture, and the config with its defaults filled in."""
    if not isinstance(kind := config.get("model_type"), str) or kind not in ARCHITECTURES:
        raise ValueError(
            f"the architecture {kind!r} is not supported; these are: {', '.join(sorted({*ARCHITECTURES, *MULTIMODAL}))}"
            ". Other causal models of transformers may load with bridge=True, or --bridge on the command line"
        )
    reader_of(config)  # Raises for a format that cannot be read.
    return ARCHITECTURES[kind], _complete(config, ARCHITECTURES[kind])


def blueprint(
    config: Config, generation_config: Mapping[str, Any] | None = None, optional: frozenset[str] = frozenset()
) -> Transformer:
    architecture, fields = architecture_of(config)
    try:
        model = architecture.build(fields, optional)
    except KeyError as missing:
        raise ValueError(f"config.json lacks {missing}, which a {config['model_type']} model needs") from None

    if generation_config is None:
        generation_config = _generation_fields(fields)
    # transformers refuses 32.0 for a size, so a saved config has the converted values.
    understood = {name: fields[name] for name, value in config.items() if value is not None or fields[name] is None}
    model.origin = Origin(json.dumps(understood), json.dumps(generation_config), optional)

    def token(name: str) -> Any:
        value = fields.get(name) if generation_config.get(name) is None else generation_config[name]
        try:
            return None if value is None else SUPPORTED[name][0](value)
        except TypeError as allowed:
            raise ValueError(f"the checkpoint's {name} must be {allowed}, got {value!r}") from None

    model.eos_token_id = token_ids("the checkpoint's eos_token_id", token("eos_token_id") or ())
    model.pad_token_id = None if (pad := token("pad_token_id")) is None or pad < 0 else pad
    if model.encoder is not None:
        starts = (token(name) for name in ("decoder_start_token_id", "bos_token_id", "pad_token_id"))
        model.decoder_start_token_id = next((start for start in starts if start is not None), 0)
    return model


def layout_of(whole: Config, *, with_vision: bool) -> Architecture:
    """The architecture by which the tensors of a checkpoint with this config are named."""
    architecture, family = architecture_of(text_model(whole))[0], MULTIMODAL.get(str(whole.get("model_type")))
    return architecture if family is None else family.around(architecture, with_vision=with_vision)


def add_vision(model: Transformer, whole: Config) -> Transformer:
    """Gives the blueprint of a checkpoint's text model that of its image encoder."""
    kind = str(whole.get("model_type"))
    if kind not in MULTIMODAL or (vision := MULTIMODAL[kind].vision) is None:
        known = ", ".join(name for name, family in MULTIMODAL.items() if family.vision)
        raise ValueError(f"vision=True does not work with the architecture {kind!r}; it does with: {known}")
    if not isinstance(inner := whole.get("vision_config"), dict):
        raise ValueError("vision=True needs a checkpoint with an image encoder, and config.json has no vision_config")
    outer = {name: whole[name] for name in whole if name in vision.outer or vision.aliases.get(name) in vision.outer}
    fields = _filled({**inner, **outer}, {**vision.defaults, **vision.outer}, vision.aliases)
    if not isinstance(token := fields["image_token_id"], int) or not 0 <= token < model.vocab_size:
        raise ValueError(f"image_token_id in config.json must be an id below {model.vocab_size}, got {token!r}")
    encoder = vision.build(fields, architecture_of(text_model(whole))[1], model)
    # It runs once for each image, so quantising it would cost accuracy and save little.
    model.vision = nnx.data(jax.tree.map(lambda weight: dataclasses.replace(weight, is_projection=False), encoder))
    model.origin = dataclasses.replace(model.origin, with_vision=json.dumps(whole))
    return model


def _generation_fields(config: Config) -> dict[str, Any]:
    """Checkpoints older than `generation_config.json` keep these settings in `config.json`."""
    fields = {name: value for name, value in config.items() if name in SUPPORTED and value is not None}
    if config.get("force_bos_token_to_be_generated"):
        fields.setdefault("forced_bos_token_id", config.get("bos_token_id"))
    return fields


def _complete(config: Config, architecture: Architecture) -> Config:
    if config.get("is_causal") not in (None, True):
        raise ValueError("is_causal=false in config.json is not supported: a decoder must not see later tokens")
    for name in architecture.refused + ("per_layer_config",) * (not architecture.varies_by_layer):
        if config.get(name):
            raise ValueError(f"{name}={config[name]!r} in config.json is not supported")
    return _filled(config, architecture.defaults, architecture.aliases, architecture.sizes)


def _filled(config: Config, defaults: Config, aliases: Mapping[str, str], sizes: tuple[str, ...] = ()) -> Config:
    """Fills in the defaults, and checks that each field has its default's type. With no default, that is an int."""
    config = {**config, **{ours: config[alias] for alias, ours in aliases.items() if config.get(alias) is not None}}
    if missing := [name for name in sizes if config.get(name) is None]:
        raise ValueError(f"config.json lacks {', '.join(missing)}, which a {config['model_type']} model needs")
    fields = {**defaults, **config}
    for name, default in {**dict.fromkeys(sizes), **defaults}.items():
        if name.endswith("_token_id"):  # The generation config may override these, so `blueprint` checks them.
            continue
        if fields[name] is not None:
            fields[name] = _checked(name, fields[name], int if default is None else type(default))
        elif name not in _NULL_IS_A_VALUE:
            fields[name] = default
    return fields


def _checked(name: str, value: Any, kind: type) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    least = 0 if name in _MAY_BE_ZERO else 1
    allowed, is_allowed = {
        bool: ("true or false", isinstance(value, bool)),
        dict: ("an object", isinstance(value, dict)),
        float: ("a number, 0 or more", is_number and value >= 0),
        int: (f"a whole number, {least} or more", is_number and value >= least and value == int(value)),
        list: ("a list", isinstance(value, list)),
        str: ("a string", isinstance(value, str)),
    }[kind]
    if not is_allowed:
        raise ValueError(f"{name} in config.json must be {allowed}, got {value!r}")
    return kind(value)

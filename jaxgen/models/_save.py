"""Writes a model as a transformers checkpoint."""

import collections
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgen._core.json import read_json
from jaxgen._core.warn import warn
from jaxgen._protocols.model import Model
from jaxgen.models._architectures import MULTIMODAL
from jaxgen.models._architectures.architecture import Architecture
from jaxgen.models._checkpoints.blueprint import add_vision, architecture_of, blueprint, layout_of, text_model
from jaxgen.models._checkpoints.heads import config_fields, set_head
from jaxgen.models._checkpoints.writing import on_host, saving, write_folder
from jaxgen.models._formats import saved
from jaxgen.models._formats.quantized import Fused, Quantized
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.transformer import Transformer
from jaxgen.models._lora.factors import has_factors

_WEIGHTS = "model.safetensors"


def save_model(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes a model from `load_model`, with its current weights, as a checkpoint that transformers reads too.

    The folder gets `model.safetensors`, `config.json` and `generation_config.json`. All three are written aside and
    then moved in, so a failed write leaves an earlier checkpoint whole. Other files, such as a tokenizer's, are kept.
    If the weights are sharded over several hosts, every host must call this, and host 0 writes.
    Quantised weights are written in their own bits, in a layout that only jaxgen reads. A model with an image encoder
    is written whole, and one without it as a text model.

    Raises:
        TypeError: The model did not come from `load_model`.
        ValueError: A weight no longer has the shape that the config gives it, or the model has LoRA factors.
        OSError: A file could not be written.

    Example:
        ```python
        jaxgen.save_model(model, "checkpoint")
        again = jaxgen.load_model("checkpoint")
        ```
    """
    if not isinstance(model, Transformer):
        raise TypeError(f"save_model needs a model from load_model without bridge=True, got {type(model).__name__}")
    if has_factors(model):
        raise ValueError(
            "this model has LoRA factors: call models.save_adapter to write them, or save models.merge_lora(model)"
        )
    config = json.loads(model.origin.with_vision or model.origin.config)
    layout = _layout(model, config)
    if model.vision is not None:
        config = _as_loaded(config)
    for outdated in ("torch_dtype", "transformers_weights", "quantization_config"):
        config.pop(outdated, None)
    if any(isinstance(weight, Quantized) for _, weight in layout):
        config["quantization_config"] = {saved.VERSION_KEY: saved.VERSION}
    config["dtype"] = model.embedding.weight.get_value().dtype.name
    if labels := config_fields(model.classifier):
        config = {name: value for name, value in config.items() if name != "num_labels"} | labels
    configs = {"config.json": config, "generation_config.json": model.generation_config}

    folder = Path(folder).expanduser()
    with saving(weights := jax.tree.leaves(model)) as writes:
        whole = map(on_host, weights)
        try:
            if writes:
                write_folder(folder, _WEIGHTS, _tensors(layout, whole, config, model.predicts_tokens), configs)
                _remove_shards(folder)
        finally:
            # Every host must join in gathering every weight, even if it does not write or has failed half way.
            collections.deque(whole, maxlen=0)


def _layout(model: Transformer, config: dict[str, Any]) -> list[tuple[Stored, Any]]:
    """The model's weights, each of one format, and where they belong in the checkpoint."""
    places = jax.tree.leaves(_blueprint_of(model, config))
    if len(weights := jax.tree.leaves(model, lambda node: isinstance(node, Quantized))) != len(places):
        raise ValueError(f"the model has {len(weights)} weights, and its config describes {len(places)}")
    layout: list[tuple[Stored, Any]] = []
    for stored, weight in zip(places, weights, strict=True):
        if weight.shape != stored.shape:
            raise ValueError(f"{', '.join(stored.tensors)} has shape {weight.shape}; the config implies {stored.shape}")
        layout += (
            zip(stored.by_tensor(), weight.parts, strict=True) if isinstance(weight, Fused) else [(stored, weight)]
        )
    return layout


def _unfused(stored: Stored, weight: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The rows of each of the checkpoint's tensors."""
    for copy, array in zip(stored.unstacked(), [weight] if stored.copies is None else weight, strict=True):
        tensors = {name: np.empty((copy.rows_of(name), *array.shape[1:]), array.dtype) for name in copy.tensors}
        for run in copy.runs():
            tensors[run.name][run.source :][: run.count] = array[run.target :][: run.count]
        yield from tensors.items()


def _tensors(
    layout: list[tuple[Stored, Any]], arrays: Iterator[np.ndarray], config: dict[str, Any], predicts_tokens: bool
) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for stored, weight in layout:
        if isinstance(weight, Quantized):
            for field in weight.array_dtypes:
                end = f"{saved.NAMES[type(weight)]}.{field}"
                tensors |= {name.removesuffix("weight") + end: rows for name, rows in _unfused(stored, next(arrays))}
        else:
            shapes = stored.tensors
            for name, rows in _unfused(stored, next(arrays)):
                tensors[name] = np.ascontiguousarray(rows.T if stored.transposed else rows).reshape(shapes[name])

    architecture, complete = layout_of(config, with_vision=True), architecture_of(text_model(config))[1]
    tensors |= architecture.constants(complete)
    embedding, *copies = architecture.tied(complete)
    if predicts_tokens and not complete["tie_word_embeddings"] and embedding in tensors:
        tensors = dict.fromkeys(copies, tensors[embedding]) | tensors
    tensors = _stacked(tensors, architecture) if architecture.saves_stacked else tensors
    if (family := MULTIMODAL.get(config["model_type"])) is None or family.vision is None:
        return tensors
    of_text_model = rf"^model\.(?!({family.vision.tensors})\.)"
    return {re.sub(of_text_model, family.text_prefix, name): tensor for name, tensor in tensors.items()}


def _as_loaded(whole: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config without the parts that have not been loaded, and without its parts' own dtypes."""
    if whole.get("audio_config"):
        warn("saving the model without its audio encoder, which jaxgen does not load")
    vision: Any = MULTIMODAL[whole["model_type"]].vision
    whole = dict(vision.when_saved(whole))
    for part in ("text_config", "vision_config"):
        whole[part] = {name: value for name, value in whole[part].items() if name not in ("dtype", "torch_dtype")}
    return whole


def _stacked(tensors: dict[str, np.ndarray], architecture: Architecture) -> dict[str, np.ndarray]:
    """Joins the tensors of each layer's experts, as `StackedExperts` takes them apart."""
    for owner in {name.partition(".experts.0.")[0] for name in tensors if ".experts.0." in name}:
        for name in (f"{owner}.experts.{last}" for last in architecture.stacked_experts):
            held, experts = architecture.stacked_tensors(name), list[np.ndarray]()
            while held[0].format(len(experts)) in tensors:
                experts.append(np.concatenate([tensors.pop(each.format(len(experts))) for each in held]))
            if experts:
                tensors[name] = np.stack(experts)
    return tensors


def _blueprint_of(model: Transformer, config: dict[str, Any]) -> Transformer:
    head = None if model.classifier is None else model.classifier.blueprint()
    body = blueprint(text_model(config), optional=model.origin.optional_tensors)
    body = body if model.vision is None else add_vision(body, config)
    return set_head(body, head, predicts_tokens=model.predicts_tokens)


def _remove_shards(folder: Path) -> None:
    """Removes an earlier checkpoint's shards, which loaders ignore once there is a single file."""
    if (index := folder / f"{_WEIGHTS}.index.json").is_file():
        shards = set(read_json(index).get("weight_map", {}).values()) - {_WEIGHTS}
        index.unlink(missing_ok=True)
        for path in folder.glob("*.safetensors"):
            if path.name in shards:
                path.unlink(missing_ok=True)

"""Writes a model as a transformers checkpoint."""

import collections
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgen._core.json import read_json
from jaxgen._protocols.model import Model
from jaxgen.models._checkpoints.blueprint import architecture_of, blueprint
from jaxgen.models._checkpoints.writing import on_host, saving, write_folder
from jaxgen.models._formats.int8 import Quantized
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.transformer import Transformer
from jaxgen.models._lora.factors import has_factors

_WEIGHTS = "model.safetensors"


def save_model(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes a model from `load_model`, with its current weights, as a checkpoint that transformers reads too.

    The folder gets `model.safetensors`, `config.json` and `generation_config.json`. All three are written aside and
    then moved in, so a failed write leaves an earlier checkpoint whole. Other files, such as a tokenizer's, are kept.
    If the weights are sharded over several hosts, every host must call this, and host 0 writes.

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
        raise TypeError(f"save_model needs a model from load_model, got {type(model).__name__}")
    if has_factors(model):
        raise ValueError(
            "this model has LoRA factors: call models.save_adapter to write them, or save models.merge_lora(model)"
        )
    if isinstance(model.embedding.weight.get_value(), Quantized):
        raise TypeError(
            "an int8 model cannot be saved as an ordinary checkpoint; save the float model that it came from"
        )
    config = json.loads(model.origin.config)
    layout = _layout(model, config)
    for outdated in ("torch_dtype", "transformers_weights"):
        config.pop(outdated, None)
    config["dtype"] = model.embedding.weight.get_value().dtype.name
    configs = {"config.json": config, "generation_config.json": model.generation_config}

    folder = Path(folder).expanduser()
    with saving(weights := jax.tree.leaves(model)) as writes:
        whole = map(on_host, weights)
        try:
            if writes:
                write_folder(folder, _WEIGHTS, _tensors(layout, whole, config), configs)
                _remove_shards(folder)
        finally:
            # Every host must join in gathering every weight, even if it does not write or has failed half way.
            collections.deque(whole, maxlen=0)


def _layout(model: Transformer, config: dict[str, Any]) -> list[Stored]:
    """Where each of the model's weights belongs in the checkpoint."""
    layout = jax.tree.leaves(blueprint(config, optional=model.origin.optional_tensors))
    if len(weights := jax.tree.leaves(model)) != len(layout):
        raise ValueError(f"the model has {len(weights)} weights, and its config describes {len(layout)}")
    for stored, weight in zip(layout, weights, strict=True):
        if weight.shape != stored.shape:
            raise ValueError(f"{', '.join(stored.tensors)} has shape {weight.shape}; the config implies {stored.shape}")
    return layout


def _tensors(layout: list[Stored], weights: Iterable[np.ndarray], config: dict[str, Any]) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for stored, weight in zip(layout, weights, strict=True):
        tensors |= {name: np.empty(shape, weight.dtype) for name, shape in stored.tensors.items()}
        for copy, array in zip(stored.unstacked(), np.array(weight, copy=None, ndmin=3), strict=True):
            array = array.reshape(copy.shape)
            for run in copy.runs():
                rows = (tensors[run.name].T if copy.transposed else tensors[run.name])[run.source :][: run.count]
                rows[...] = array[run.target :][: run.count].reshape(rows.shape)

    architecture, complete = architecture_of(config)
    if not complete["tie_word_embeddings"]:
        embedding, *copies = architecture.tied(complete)
        tensors = dict.fromkeys(copies, tensors[embedding]) | tensors
    return tensors


def _remove_shards(folder: Path) -> None:
    """Removes an earlier checkpoint's shards, which loaders ignore once there is a single file."""
    if (index := folder / f"{_WEIGHTS}.index.json").is_file():
        shards = set(read_json(index).get("weight_map", {}).values()) - {_WEIGHTS}
        index.unlink(missing_ok=True)
        for path in folder.glob("*.safetensors"):
            if path.name in shards:
                path.unlink(missing_ok=True)

"""Reads and writes LoRA factors in the format of the PEFT library."""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxgen._core.json import read_json
from jaxgen._core.warn import warn
from jaxgen._protocols.model import Model
from jaxgen.models._architectures import MULTIMODAL
from jaxgen.models._architectures.architecture import Architecture
from jaxgen.models._checkpoints.blueprint import architecture_of, text_model
from jaxgen.models._checkpoints.files import Files
from jaxgen.models._checkpoints.heads import SCORE, VALUE_HEAD, head_among, set_head
from jaxgen.models._checkpoints.tensor_files import SafetensorsFile, TorchFile, open_tensors
from jaxgen.models._checkpoints.writing import on_host, saving, write_folder
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Classifier
from jaxgen.models._layers.experts import Experts
from jaxgen.models._layers.transformer import Source, Transformer
from jaxgen.models._lora.factors import (
    Projection,
    checked_adapted,
    checked_plain,
    factors_of,
    is_named,
    projections,
    with_factors,
)
from jaxgen.models._lora.layer import Factors, last_word
from jaxgen.models._lora.peft_config import PeftConfig

T = TypeVar("T")
_Path: TypeAlias = str | os.PathLike[str]

CONFIG, _WEIGHTS, _TORCH_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_ROOT = "base_model.model."
_TENSOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
_IMAGE_ENCODER = re.compile(
    rf"{_ROOT}(model\.)?({'|'.join(family.vision.tensors for family in MULTIMODAL.values() if family.vision)})\."
)

_VERSION_KEY, _VERSION = "jaxgen_adapter_version", 2
"""The version of what `save_adapter` writes, in the weights' metadata, since PEFT warns of unknown keys in a config.

Version 1 has no such key, and names the modules of a multimodal checkpoint as if its text model stood alone.
"""

_OUTSIDE_TEXT_MODEL = r"(?!model\.({}\.)?({})\b).*"


class Adapter:
    """A PEFT folder whose config has been checked."""

    def __init__(self, files: Files) -> None:
        self._files, self._config = files, PeftConfig(files.name, read_json(files.require(CONFIG)))

    @property
    def base(self) -> Source:
        """The checkpoint that it was trained on."""
        if not (name := self._config.fields.get("base_model_name_or_path")):
            raise ValueError(
                f"the adapter {self._files.name} does not name its base; "
                f"call load_model(base, adapter={self._files.name!r})"
            )
        return Source(name, self._config.fields.get("revision"))

    def added_to(self, model: Transformer) -> Transformer:
        architecture, files = architecture_of(json.loads(model.origin.config))[0], self._files
        file = open_tensors(files.find(_WEIGHTS) or files.find(_TORCH_WEIGHTS) or files.require(_WEIGHTS))
        if (version := file.metadata.get(_VERSION_KEY)) not in (None, str(_VERSION)):
            raise ValueError(f"the adapter {files.name} is in version {version} of the format; upgrade jaxgen")
        modules, factors = projections(model), {}
        labels = {"id2label": {str(index): label for index, label in enumerate(model.label_names or ())}}
        head = head_among(model, lambda name: file.shapes.get(_ROOT + name, ()), labels)
        keys = [key for key in file.shapes if key not in _keys_of(head)]
        if model.origin.is_multimodal and (encoders := list(filter(_IMAGE_ENCODER.match, keys))):
            if model.vision is not None:
                raise ValueError(
                    f"the adapter {files.name} holds {encoders[0]}, and an image encoder takes no factors. Merge it "
                    "in PEFT and load the result; or for text alone, load it without vision=True"
                )
            keys = [key for key in keys if not _IMAGE_ENCODER.match(key)]
        for (name, theirs), pair in self._tensors(file, keys, architecture, modules, _has_experts(model)).items():
            rank = self._config.rank(theirs)
            for factor, shape in (("A", (rank, modules[name].inputs)), ("B", (modules[name].outputs, rank))):
                if factor not in pair or pair[factor].shape != shape:
                    found = f"has shape {pair[factor].shape}" if factor in pair else "is missing"
                    raise ValueError(
                        f"in the adapter {self._files.name}, {theirs}.lora_{factor} {found}; "
                        f"its config and this model imply {shape}"
                    )
            factors[name] = Factors(pair["A"], pair["B"], self._config.alpha(theirs))
        adapted = with_factors(model, modules, factors)
        head = jax.tree.map(lambda stored: self._whole(file, stored), head)
        set_head(adapted, head, predicts_tokens=model.predicts_tokens)
        is_version_1 = version is None and "peft_version" not in self._config.fields
        if architecture.opens_multimodal and not is_version_1 and not any("language_model" in k for k in file.shapes):
            # It was trained on the text-only class, so it keeps that class's names.
            adapted.origin = dataclasses.replace(adapted.origin, adapts_multimodal=False)
        return adapted

    def _whole(self, file: SafetensorsFile | TorchFile, stored: Stored) -> jax.Array:
        if (found := file.shapes[key := _ROOT + stored.parts[0][0]]) != stored.shape:
            raise ValueError(
                f"in the adapter {self._files.name}, {key} has shape {found}; this model's is {stored.shape}"
            )
        return jax.device_put(np.array(file.read(key, (slice(None),)), np.float32))

    def _tensors(
        self,
        file: SafetensorsFile | TorchFile,
        keys: list[str],
        architecture: Architecture,
        modules: Mapping[str, Projection],
        has_experts: bool,
    ) -> dict[tuple[str, str], dict[str, Any]]:
        """The factors A and B of each targeted module, by our name for it and the adapter's."""
        files = self._files
        pairs: dict[tuple[str, str], dict[str, Any]] = collections.defaultdict(dict)
        untargeted = set()
        for key in keys:
            theirs = match["module"] if (match := _TENSOR.fullmatch(key)) else key
            if architecture.ignores(theirs):
                continue  # Such as an audio encoder's, which is not loaded either.
            name = architecture.renamed(theirs)
            name = name if name in modules else architecture.prefix + name
            if match and not self._config.targets(theirs):
                untargeted.add(theirs)
            elif match and name in modules:
                pairs[name, theirs][match["factor"]] = np.array(file.read(key, (slice(None),)), np.float32)
            else:
                raise ValueError(
                    f"the adapter {files.name} holds {key}, which is no factor of a projection of this model; "
                    "embeddings, the output head and routed experts take none"
                )
        if not pairs:
            targeted = " that its target_modules selects" if untargeted else ""
            raise ValueError(f"the adapter {files.name} holds no factors for this model{targeted}")
        if untargeted and has_experts and isinstance(self._config.fields.get("target_modules"), str):
            raise ValueError(
                f"the adapter {files.name} holds factors for {min(untargeted)}, which its config does not target. In "
                "a model with experts PEFT may apply them all the same, so give target_modules as a list of names"
            )
        if untargeted:
            warn(
                f"leaving out the factors of {len(untargeted)} modules, such as {min(untargeted)}, as PEFT does: "
                f"the config of the adapter {files.name} does not target them"
            )
        return pairs


def _has_experts(model: Transformer) -> bool:
    return any(isinstance(module, Experts) for _, module in nnx.iter_modules(model))


def _keys_of(head: Classifier | None) -> list[str]:
    """An adapter's names for the weights of a classification head, which it holds whole."""
    return [] if head is None else [_ROOT + stored.parts[0][0] for stored in jax.tree.leaves(head.blueprint())]


def base_and_adapter(
    files: Files, adapter: _Path | None, token: str | bool | None, cache_dir: _Path | None
) -> tuple[Files, Adapter | None]:
    """The checkpoint and the adapter that `load_model` was given. `files` may be an adapter's."""
    if adapter is not None:
        return files, Adapter(Files(adapter, token=token, cache_dir=cache_dir))
    has_config = files.find("config.json") is not None  # Asked first, since a file that exists pins the Hub's commit.
    if files.find(CONFIG) is None:
        return files, None
    if has_config and files.has_weights:
        return files, Adapter(files)
    base = (found := Adapter(files)).base
    try:
        of_base = Files(base.name, base.revision, token=token, cache_dir=cache_dir)
        architecture_of(text_model(read_json(of_base.require("config.json"))))
    except ValueError as error:
        raise ValueError(
            f"the base that the adapter {files.name} names cannot be loaded: {base.name}: {error}. "
            f"To use another copy of that base, call load_model(base, adapter={files.name!r})"
        ) from error
    return of_base, found


def load_adapter(
    model: Model,
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Model:
    """Returns a model that is already loaded, with the factors of a PEFT adapter. It shares the arrays of `model`.

    `name` is a name on the Hub or a folder, and the other arguments are those of `load_model`.

    Raises:
        TypeError: The model did not come from `load_model`.
        ValueError: It has factors already, or the adapter does not fit it.

    Example:
        ```python
        models.save_adapter(models.add_lora(model, 8, key=jax.random.key(0)), "adapter")
        policy = models.load_adapter(model, "adapter")
        ```
    """
    model = checked_plain("load_adapter", model)
    return Adapter(Files(name, revision, subfolder, token, cache_dir)).added_to(model)


def source_of(files: Files) -> Source | None:
    """How an adapter names this checkpoint. PEFT has no field for a subfolder on the Hub."""
    if files.folder is not None:
        return Source(str((files.folder / files._subfolder).resolve()), None)
    return None if files._subfolder.parts else Source(files.name, files.revision)


def save_adapter(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes a model's LoRA factors, and any classification head, as an adapter that PEFT reads too.

    The folder gets `adapter_model.safetensors` and `adapter_config.json`, which names the checkpoint that the model was
    loaded from. As with `save_model`, a failed write leaves an earlier adapter whole, and other files are kept.
    If the factors are sharded over several hosts, every host must call this, and host 0 writes.

    Raises:
        TypeError: The model did not come from `load_model`.
        ValueError: It has no factors.
        OSError: A file could not be written.

    Example:
        ```python
        models.save_adapter(models.add_lora(model, 8, key=jax.random.key(0)), "adapter")
        policy = jaxgen.load_model("distilbert/distilgpt2", adapter="adapter")
        ```
    """
    model = checked_adapted("save_adapter", model)
    factors = factors_of(model, modules := projections(model))
    start = model.origin.text_prefix if model.origin.adapts_multimodal else "model."
    arrays = {
        f"{_ROOT}{re.sub('^model[.]', start, name)}.lora_{factor}.weight": parameter.get_value()
        for name, pair in factors.items()
        for factor, parameter in (("A", pair.a), ("B", pair.b))
    }
    arrays |= zip(_keys_of(model.classifier), jax.tree.leaves(model.classifier), strict=True)
    configs, metadata = {CONFIG: _config(model, modules, factors)}, {_VERSION_KEY: str(_VERSION)}
    with saving(arrays.values()) as writes:
        tensors = {name: on_host(array) for name, array in arrays.items()}
        if writes:
            write_folder(Path(folder).expanduser(), _WEIGHTS, tensors, configs, metadata)


def _config(model: Transformer, modules: Mapping[str, Projection], factors: Mapping[str, Factors]) -> dict[str, Any]:
    transposed = any(modules[name].stored.transposed for name in factors)
    excluded = {}
    if model.origin.adapts_multimodal:
        # PEFT matches the ends of names, and these fit the text model both by itself and inside the multimodal one.
        factors = {name.removeprefix("model."): pair for name, pair in factors.items()}
        modules = {name.removeprefix("model."): module for name, module in modules.items()}
        parts = sorted({name.partition(".")[0] for name in factors})
        excluded = {
            "exclude_modules": _OUTSIDE_TEXT_MODEL.format(model.origin.text_prefix.split(".")[1], "|".join(parts))
        }
    rank, rank_pattern = _usual_and_others({name: pair.rank for name, pair in factors.items()})
    alpha, alpha_pattern = _usual_and_others({name: pair.alpha for name, pair in factors.items()})
    words = sorted(set(map(last_word, factors)))
    words_suffice = all(name in factors for name in modules for word in words if is_named(name, word))
    task = "CAUSAL_LM" if not model.is_encoder_decoder else "SEQ_2_SEQ_LM" if model.source_vocab_size else None
    saved = {}
    if (head := model.classifier) is not None and head.name != VALUE_HEAD:  # PEFT has no model with a value head.
        task = "SEQ_CLS" if head.name == SCORE and head.bias is None else "TOKEN_CLS"
        saved = {"modules_to_save": [head.name]}
    return {
        "peft_type": "LORA",
        "task_type": task,
        **saved,
        "base_model_name_or_path": model.origin.adapts and model.origin.adapts.name,
        "revision": model.origin.adapts and model.origin.adapts.revision,
        "target_modules": words if words_suffice else list(factors),
        **excluded,
        "r": rank,
        "rank_pattern": rank_pattern,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "alpha_pattern": alpha_pattern,
        "fan_in_fan_out": transposed,
        "bias": "none",
    }


def _usual_and_others(values: Mapping[str, T]) -> tuple[T, dict[str, T]]:
    usual = collections.Counter(values.values()).most_common(1)[0][0]
    return usual, {name: value for name, value in values.items() if value != usual}

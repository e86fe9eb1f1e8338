"""Reads and writes LoRA factors in the format of the PEFT library."""

import collections
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import safetensors.numpy

from jaxgen._core.json import read_json
from jaxgen._core.warn import warn
from jaxgen._protocols.model import Model
from jaxgen.models._checkpoints.atomic_write import written_aside
from jaxgen.models._checkpoints.blueprint import architecture_of
from jaxgen.models._checkpoints.files import Files
from jaxgen.models._checkpoints.tensor_files import open_tensors
from jaxgen.models._layers.transformer import Source, Transformer
from jaxgen.models._lora.factors import Projection, checked_adapted, factors_of, is_named, projections, with_factors
from jaxgen.models._lora.layer import Factors, last_word

T = TypeVar("T")
_Path: TypeAlias = str | os.PathLike[str]

CONFIG, _WEIGHTS, _TORCH_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TENSOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")

_READ = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "base_model_name_or_path", "revision"}
_SHOWN_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_OF_NO_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),  # Each serves only an option that is refused.
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The others also change the base's weights.
}
"""Any other option must be off, so that one which PEFT adds later is refused too."""


class Adapter:
    """A PEFT folder whose config has been checked."""

    def __init__(self, files: Files) -> None:
        self._files, self._config = files, read_json(files.require(CONFIG))
        for name, value in self._config.items():
            if value and name not in _READ | _SHOWN_BY_TENSORS | _OF_NO_EFFECT and value not in _ALLOWED.get(name, ()):
                raise ValueError(
                    f"the adapter {files.name} sets {name}={value!r}, which is not supported; merge it into its base "
                    "with PEFT's merge_and_unload, and load that checkpoint"
                )

    @property
    def base(self) -> Source:
        """The checkpoint that it was trained on."""
        if not (name := self._config.get("base_model_name_or_path")):
            raise ValueError(
                f"the adapter {self._files.name} does not name its base; "
                f"call load_model(base, adapter={self._files.name!r})"
            )
        return Source(name, self._config.get("revision"))

    def added_to(self, model: Transformer) -> Transformer:
        modules, factors = projections(model), {}
        for name, pair in self._tensors(model, modules).items():
            rank, alpha = self._setting("r", "rank_pattern", name), self._setting("lora_alpha", "alpha_pattern", name)
            for factor, shape in (("A", (rank, modules[name].inputs)), ("B", (modules[name].outputs, rank))):
                if factor not in pair or pair[factor].shape != shape:
                    found = f"has shape {pair[factor].shape}" if factor in pair else "is missing"
                    raise ValueError(
                        f"in the adapter {self._files.name}, {name}.lora_{factor} {found}; "
                        f"its config and this model imply {shape}"
                    )
            scale = rank**0.5 if self._config.get("use_rslora") else 1.0
            factors[name] = Factors(pair["A"], pair["B"], alpha * scale)
        return with_factors(model, modules, factors)

    def _setting(self, name: str, exceptions: str, module: str) -> Any:
        patterns = (self._config.get(exceptions) or {}).items()
        matching = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        value = next(matching, self._config.get(name))
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"{name} in the adapter {self._files.name} must be a positive number, got {value!r}")
        return value

    def _tensors(self, model: Transformer, modules: Mapping[str, Projection]) -> dict[str, dict[str, Any]]:
        architecture, files = architecture_of(json.loads(model.origin.config))[0], self._files
        file = open_tensors(files.find(_WEIGHTS) or files.find(_TORCH_WEIGHTS) or files.require(_WEIGHTS))
        pairs: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for key in file.shapes:
            match = _TENSOR.fullmatch(key)
            name = architecture.renamed(match["module"]) if match else key
            if architecture.ignored and re.search(f"(?:{architecture.ignored})$", name):
                continue  # Such as an image encoder's, which is not loaded either.
            name = name if name in modules else architecture.prefix + name
            if not match or name not in modules:
                raise ValueError(
                    f"the adapter {files.name} holds {key}, which is no factor of a projection of this model; "
                    "embeddings, the output head and routed experts take none"
                )
            pairs[name][match["factor"]] = np.array(file.read(key, (slice(None),)), np.float32)
        if not pairs:
            raise ValueError(f"the adapter {files.name} holds no factors for this model")
        return pairs


def base_and_adapter(
    files: Files, adapter: _Path | None, token: str | bool | None, cache_dir: _Path | None
) -> tuple[Files, Adapter | None]:
    """The checkpoint and the adapter that `load_model` was given. `files` may be an adapter's."""
    if adapter is not None:
        return files, Adapter(Files(adapter, token=token, cache_dir=cache_dir))
    if files.find("config.json") is not None:
        if files.folder is not None and files.find(CONFIG):
            warn(f"loading {files.name} without the adapter beside it; to add that, pass it as adapter too")
        return files, None
    if files.find(CONFIG) is None:
        return files, None
    base = (found := Adapter(files)).base
    try:
        (of_base := Files(base.name, base.revision, token=token, cache_dir=cache_dir)).require("config.json")
    except ValueError as error:
        raise ValueError(f"the base that the adapter {files.name} names cannot be loaded: {error}") from error
    return of_base, found


def source_of(files: Files) -> Source | None:
    """How an adapter names this checkpoint. PEFT has no field for a subfolder on the Hub."""
    if files.folder is not None:
        return Source(str((files.folder / files._subfolder).resolve()), None)
    return None if files._subfolder.parts else Source(files.name, files.revision)


def save_adapter(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes a model's LoRA factors as an adapter that PEFT reads too.

    The folder gets `adapter_model.safetensors` and `adapter_config.json`, which names the checkpoint that the model was
    loaded from. As with `save_model`, a failed write leaves an earlier adapter whole, and other files are kept.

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
    tensors = {
        f"base_model.model.{name}.lora_{factor}.weight": np.ascontiguousarray(parameter.get_value())
        for name, pair in factors.items()
        for factor, parameter in (("A", pair.a), ("B", pair.b))
    }
    folder = Path(folder).expanduser()
    with written_aside(folder) as aside:
        try:
            safetensors.numpy.save_file(tensors, aside / _WEIGHTS, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {folder / _WEIGHTS}: {error}") from error
        (aside / CONFIG).write_text(json.dumps(_config(model, modules, factors), indent=2) + "\n", encoding="utf-8")
        (aside / _WEIGHTS).chmod((aside / CONFIG).stat().st_mode)


def _config(model: Transformer, modules: Mapping[str, Projection], factors: Mapping[str, Factors]) -> dict[str, Any]:
    rank, rank_pattern = _usual_and_others({name: pair.rank for name, pair in factors.items()})
    alpha, alpha_pattern = _usual_and_others({name: pair.alpha for name, pair in factors.items()})
    words = sorted(set(map(last_word, factors)))
    words_suffice = all(name in factors for name in modules for word in words if is_named(name, word))
    task = "CAUSAL_LM" if not model.is_encoder_decoder else "SEQ_2_SEQ_LM" if model.source_vocab_size else None
    return {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": model.origin.adapts and model.origin.adapts.name,
        "revision": model.origin.adapts and model.origin.adapts.revision,
        "target_modules": words if words_suffice else list(factors),
        "r": rank,
        "rank_pattern": rank_pattern,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "alpha_pattern": alpha_pattern,
        "fan_in_fan_out": any(modules[name].stored.transposed for name in factors),
        "bias": "none",
    }


def _usual_and_others(values: Mapping[str, T]) -> tuple[T, dict[str, T]]:
    usual = collections.Counter(values.values()).most_common(1)[0][0]
    return usual, {name: value for name, value in values.items() if value != usual}

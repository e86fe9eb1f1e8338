"""Matches the tensors of a checkpoint to the weights of a blueprint, and reads them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgen._core.warn import warn
from jaxgen.models._architectures.architecture import Architecture, Config
from jaxgen.models._checkpoints.tensor_files import (
    JoinedShards,
    SafetensorsFile,
    StackedExperts,
    TorchFile,
    open_tensors,
)
from jaxgen.models._formats import reader_of
from jaxgen.models._formats.module import Module
from jaxgen.models._formats.stored import Stored

_NUMBERS_PER_READ = 2**19
_SHARD = re.compile(r"(.*)\.shard_(\d+)\.weight")


class Checkpoint:
    """Tensors under the names that the architecture gives them.

    Attributes:
        optional: The optional tensors that are present. A usually tied tensor counts only if it differs.
        predicts_tokens: Whether it has an output projection, of its own or tied.
    """

    def __init__(self, files: dict[Path, list[str] | None], architecture: Architecture, config: Config) -> None:
        self._architecture, self._spare = architecture, tuple(architecture.spare(config))
        self._constants = architecture.constants(config)
        self._files: dict[str, SafetensorsFile | TorchFile | StackedExperts | JoinedShards] = {}
        shards: dict[str, dict[int, tuple[Any, str]]] = {}
        for path, names in files.items():
            file = open_tensors(path)
            for name in file.shapes if names is None else names:
                if name not in file.shapes:
                    raise ValueError(f"the index places the tensor {name} in {path}, which does not hold it")
                if held := architecture.stacked_tensors(name):
                    is_transposed = architecture.transposes_experts and _is_transposed(name, file.shapes[name], config)
                    experts = StackedExperts(file, name, held, is_transposed)
                    self._files |= dict.fromkeys(experts.shapes, experts)
                elif shard := _SHARD.fullmatch(name):
                    shards.setdefault(f"{shard[1]}.weight", {})[int(shard[2])] = file, name
                else:
                    self._files[name] = file
        for name, parts in shards.items():
            self._files[name] = JoinedShards(name, [parts[index] for index in sorted(parts)])
        self._spellings = {architecture.renamed(key): key for key in self._files}
        self._reader = reader_of(config)
        self._layouts: dict[str, object] = {}  # For each quantised weight: its format and its arrays' widths.

        embedding, *copies, head = self._tied = architecture.tied(config)
        # Tied tensors are stored once, under any of their names.
        stand_ins = [name for name in self._tied if self._key(name) and (name != head or config["tie_word_embeddings"])]
        self._embedding = stand_ins[0] if stand_ins else embedding
        differing = [name for name in (*copies, head) if self._holds(name) and not self._equal(name, self._embedding)]
        self.predicts_tokens = config["tie_word_embeddings"] or self._holds(head)
        self.optional = frozenset(differing + [name for name in architecture.optional if self._key(name)])

    @property
    def dtype(self) -> str:
        """The embedding's dtype, if it is not quantised. Call `verify` first."""
        return self._files[key].dtypes[key] if (key := self._key(self._embedding)) else "float32"

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of a tensor, or `()` if there is none."""
        return self._shape(key) if (key := self._key(name)) else ()

    def verify(self, weights: Iterable[Stored]) -> None:
        """Raises unless the checkpoint holds these weights and no others, but for the heads of other tasks."""
        copies = [copy for weight in weights for copy in weight.unstacked()]
        quantised = {name for copy in copies for part in copy.by_tensor() for name in self._examine(part)}
        expected = {name: shape for copy in copies for name, shape in copy.tensors.items() if name not in self._layouts}
        if missing := [name for name in expected if not self._source(name)]:
            raise ValueError(f"the checkpoint lacks {_some(missing)}")
        for name, shape in expected.items():
            if (found := self._shape(self._source(name))) != shape:
                raise ValueError(f"the tensor {name} has shape {found}, and config.json implies {shape}")

        for name, values in self._constants.items():
            if (key := self._key(name)) and not np.array_equal(self._files[key].mapped(key), values):
                raise ValueError(f"the tensor {name} does not have the values that config.json implies")

        names = (*expected, *quantised, *self._tied, *self._constants)
        known = set(map(self._key, names))
        extra = [key for key in self._files if key not in known and not self._architecture.ignores(key)]
        extra = [key for key in extra if not self._architecture.renamed(key).startswith(self._spare)]
        # Another task's head is a top-level module of its own. An extra tensor inside ours means a wrong config.
        own = {_module(name) for name in names} | {
            _module(name.removeprefix(self._architecture.prefix)) for name in names
        }
        if layers := [key for key in extra if _module(self._architecture.renamed(key)) in own]:
            raise ValueError(f"the checkpoint holds {_some(layers)}, for which config.json leaves no place")
        if extra:
            warn(f"loading the checkpoint without {_some(extra)}, which generation does not use")

    def by_format(self, weight: Stored) -> list[Stored]:
        """The weight, or a weight for each of its tensors if they are in different formats. Call `verify` first."""

        def is_uniform(weight: Stored) -> bool:
            return len(set(map(self._layouts.get, weight.tensors))) == 1

        parts = [weight] if is_uniform(weight) else weight.by_tensor()
        if mixed := [part.parts[0][0] for part in parts if not is_uniform(part)]:
            raise ValueError(f"the experts {mixed[0]} are in different formats, and those of a layer must be in one")
        return parts

    def is_quantized(self, weight: Stored) -> bool:
        return weight.parts[0][0].format(0) in self._layouts

    def blocks(self, weight: Stored, rows: range, columns: range | None = None) -> Iterator[tuple[int, Any]]:
        """Reads a slice of a weight, a few megabytes at a time, as `(first row, block)`. Quantised rows come whole."""
        step = max(1, _NUMBERS_PER_READ // (weight.columns or 1))
        across = slice(None) if columns is None else slice(columns.start, columns.stop)
        for run in weight.runs():
            key, stop = self._source(run.name), min(run.target + run.count, rows.stop)
            for start in range(max(run.target, rows.start), stop, step):
                part = slice(start - run.target + run.source, min(start + step, stop) - run.target + run.source)
                if self._reader is not None and run.name in self._layouts:
                    yield start, self._reader(self._module(weight, run.name), part)
                elif weight.transposed:
                    yield start, self._files[key].read(key, (across, part)).T
                else:
                    yield start, self._files[key].read(key, (part, across)[: len(weight.shape)])

    def _examine(self, weight: Stored) -> set[str]:
        """If the weight's one tensor is quantised: checks it, notes its layout, and returns the names that hold it."""
        if self._reader is None or weight.columns is None:
            return set()
        module = self._module(weight, name := weight.parts[0][0])
        if (first := self._reader(module, slice(0, 1))) is not None:
            self._layouts[name] = type(first), *(array.shape for array in jax.tree.leaves(first))
        return module.used

    def _module(self, weight: Stored, tensor: str) -> Module:
        def find(name: str) -> np.ndarray | None:
            return self._files[key].mapped(key) if (key := self._key(name)) else None

        return Module(tensor.removesuffix(".weight"), (weight.rows_of(tensor), weight.columns or 1), find)

    def _holds(self, name: str) -> bool:
        """Whether there is such a weight, as floats or as the tensors of a format."""
        start = name.removesuffix("weight")
        return bool(self._key(name) or (self._reader and any(key.startswith(start) for key in self._spellings)))

    def _key(self, name: str) -> str:
        """The checkpoint's spelling of a name, or an empty string."""
        return self._spellings.get(name) or self._spellings.get(name.removeprefix(self._architecture.prefix), "")

    def _source(self, name: str) -> str:
        return self._key(self._embedding if name == self._tied[0] else name)

    def _shape(self, key: str) -> tuple[int, ...]:
        return self._files[key].shapes[key]

    def _equal(self, one: str, other: str) -> bool:
        keys = self._key(one), self._key(other)
        if not all(keys) or (shape := self._shape(keys[0])) != self._shape(keys[1]) or len(shape) != 2:
            return False
        if self._reader is not None and len({self._files[key].dtypes[key] for key in keys}) > 1:
            return False
        step = max(1, _NUMBERS_PER_READ // max(1, shape[1]))
        parts = [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
        pairs = ([self._files[key].read(key, (part,)) for key in keys] for part in parts)
        return one == other or all(np.array_equal(a, b) for a, b in pairs)


def _is_transposed(name: str, shape: tuple[int, ...], config: Config) -> bool:
    """Whether stacked experts have their axes swapped. As in transformers, only the shape tells."""
    return len(shape) == 3 and shape[1 if name.endswith("down_proj") else 2] != config["hidden_size"]


def _module(name: str) -> str:
    return name.partition(".")[0]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"

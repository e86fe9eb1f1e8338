"""Matches the tensors of a checkpoint to the weights of a blueprint, and reads them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxgen._core.warn import warn
from jaxgen.models._architectures.architecture import Architecture, Config
from jaxgen.models._checkpoints.tensor_files import SafetensorsFile, StackedExperts, TorchFile, open_tensors
from jaxgen.models._formats.stored import Stored

_NUMBERS_PER_READ = 2**19


class Checkpoint:
    """Tensors under the names that the architecture gives them.

    Attributes:
        optional: The optional tensors that are present. A usually tied tensor counts only if it differs.
    """

    def __init__(self, files: dict[Path, list[str] | None], architecture: Architecture, config: Config) -> None:
        self._architecture = architecture
        self._files: dict[str, SafetensorsFile | TorchFile | StackedExperts] = {}
        for path, names in files.items():
            file = open_tensors(path)
            for name in file.shapes if names is None else names:
                if name not in file.shapes:
                    raise ValueError(f"the index places the tensor {name} in {path}, which does not hold it")
                owner, _, last = name.rpartition(".")
                if owner.endswith(".experts") and last in architecture.stacked_experts:
                    experts = StackedExperts(file, name, architecture.stacked_experts[last])
                    self._files |= dict.fromkeys(experts.shapes, experts)
                else:
                    self._files[name] = file
        self._spellings = {architecture.renamed(key): key for key in self._files}

        embedding, *copies, head = self._tied = architecture.tied(config)
        # Tied tensors are stored once, under any of their names.
        stand_ins = [name for name in self._tied if self._key(name) and (name != head or config["tie_word_embeddings"])]
        self._embedding = stand_ins[0] if stand_ins else embedding
        differing = [name for name in (*copies, head) if self._key(name) and not self._equal(name, self._embedding)]
        self.optional = frozenset(differing + [name for name in architecture.optional if self._key(name)])

    @property
    def dtype(self) -> str:
        """The embedding's dtype. Call `verify` first."""
        return self._files[key := self._key(self._embedding)].dtypes[key]

    def verify(self, weights: Iterable[Stored]) -> None:
        """Raises unless the checkpoint holds these weights and no others, but for the heads of other tasks."""
        expected = {name: shape for weight in weights for name, shape in weight.tensors.items()}
        if missing := [name for name in expected if not self._source(name)]:
            raise ValueError(f"the checkpoint lacks {_some(missing)}")
        for name, shape in expected.items():
            if (found := self._shape(self._source(name))) != shape:
                raise ValueError(f"the tensor {name} has shape {found}, and config.json implies {shape}")

        names = (*expected, *self._tied)
        known = set(map(self._key, names))
        extra = [key for key in self._files if key not in known and not self._architecture.ignores(key)]
        # Another task's head is a top-level module of its own. An extra tensor inside ours means a wrong config.
        own = {_module(name) for name in names} | {
            _module(name.removeprefix(self._architecture.prefix)) for name in names
        }
        if layers := [key for key in extra if _module(self._architecture.renamed(key)) in own]:
            raise ValueError(f"the checkpoint holds {_some(layers)}, for which config.json leaves no place")
        if extra:
            warn(f"loading the checkpoint without {_some(extra)}, which generation does not use")

    def blocks(self, weight: Stored, rows: range, columns: range | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Reads a slice of a weight, a few megabytes at a time, as `(first row, block)`."""
        step = max(1, _NUMBERS_PER_READ // (weight.columns or 1))
        across = slice(None) if columns is None else slice(columns.start, columns.stop)
        for run in weight.runs():
            key, stop = self._source(run.name), min(run.target + run.count, rows.stop)
            for start in range(max(run.target, rows.start), stop, step):
                part = slice(start - run.target + run.source, min(start + step, stop) - run.target + run.source)
                block = self._files[key].read(
                    key, (across, part) if weight.transposed else (part, across)[: len(weight.shape)]
                )
                yield start, block.T if weight.transposed else block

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
        step = max(1, _NUMBERS_PER_READ // max(1, shape[1]))
        parts = [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
        pairs = ([self._files[key].read(key, (part,)) for key in keys] for part in parts)
        return one == other or all(np.array_equal(a, b) for a, b in pairs)


def _module(name: str) -> str:
    return name.partition(".")[0]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"

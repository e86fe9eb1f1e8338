"""Where a weight is in a checkpoint.

An architecture builds its model with a `Stored` in place of each array. Mapping over that blueprint loads a checkpoint
or makes random weights, and walking it beside a loaded model saves one.
"""

import dataclasses
from collections.abc import Iterator
from typing import Self


@dataclasses.dataclass(frozen=True)
class Run:
    """`count` rows that start at `source` in a checkpoint's tensor, and at `target` in the weight."""

    name: str
    source: int
    target: int
    count: int


@dataclasses.dataclass(frozen=True)
class Stored:
    """A weight made of the rows of one or more tensors.

    Attributes:
        parts: Each part's tensor and number of rows. Parts with the same name follow each other in that tensor.
        columns: The size of the second axis, or `None` for a vector.
        groups: Each part is cut into this many pieces, and the pieces are interleaved. A fused projection can then be
            split across devices along its rows, with every device holding some of each part.
        transposed: Whether the checkpoint has the rows on its second axis.
        split: The axis that a mesh may split, and the number of pieces that must each stay on one device.
        is_projection: Whether activations are multiplied by it, which makes it worth quantising.
    """

    parts: tuple[tuple[str, int], ...]
    columns: int | None = None
    groups: int = 1
    transposed: bool = False
    split: tuple[int, int] | None = None
    is_projection: bool = False

    @classmethod
    def tensor(cls, name: str, rows: int, columns: int | None = None) -> Self:
        return cls(((name, rows),), columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape(sum(rows for _, rows in self.parts))

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape that each tensor must have in the checkpoint."""
        rows = {name: sum(count for other, count in self.parts if other == name) for name, _ in self.parts}
        return {name: self._shape(count)[:: -1 if self.transposed else 1] for name, count in rows.items()}

    def runs(self) -> Iterator[Run]:
        target = 0
        for group in range(self.groups):
            offsets = dict.fromkeys(self.tensors, 0)
            for name, rows in self.parts:
                count = rows // self.groups
                yield Run(name, offsets[name] + group * count, target, count)
                offsets[name] += rows
                target += count

    def _shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.columns is None else (rows, self.columns)

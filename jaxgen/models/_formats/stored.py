"""Where a weight is in a checkpoint.

An architecture builds its model with a `Stored` in place of each array. Mapping over that blueprint loads a checkpoint
or makes random weights, and walking it beside a loaded model saves one.
"""

import dataclasses
import itertools
import math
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
            sharded along its rows, with every device holding some of each part.
        transposed: Whether the checkpoint has the rows on its second axis.
        split: The axis that a mesh may shard, and how many indivisible pieces (such as heads) it has.
        is_projection: Whether activations are multiplied by it, which makes it worth quantising.
        kernel: For a convolution, the sizes of further axes in the checkpoint, which are part of `columns` here.
        copies: Stacks this many such weights on a new first axis. The `{}` in each name stands for the index.
        is_precise: Whether it stays float32 in a model of any dtype, since rounding it would do harm.
        is_scalar: Whether each part is a tensor with no axis.
    """

    parts: tuple[tuple[str, int], ...]
    columns: int | None = None
    groups: int = 1
    transposed: bool = False
    split: tuple[int, int] | None = None
    is_projection: bool = False
    kernel: tuple[int, ...] | None = None
    copies: int | None = None
    is_precise: bool = False
    is_scalar: bool = False

    @classmethod
    def tensor(cls, name: str, rows: int, columns: int | None = None, *, is_precise: bool = False) -> Self:
        return cls(((name, rows),), columns, is_precise=is_precise)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.copies, sum(rows for _, rows in self.parts), self.columns
        return tuple(size for size in sizes if size is not None)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape that each tensor must have in the checkpoint."""
        if self.copies is not None:
            return {name: shape for copy in self.unstacked() for name, shape in copy.tensors.items()}
        return {name: self._tensor_shape(self.rows_of(name)) for name, _ in self.parts}

    def rows_of(self, tensor: str) -> int:
        return sum(rows for name, rows in self.parts if name == tensor)

    def unstacked(self) -> list[Self]:
        """Each of the copies, or the weight itself if it is not stacked."""
        if self.copies is None:
            return [self]
        numbered = (tuple((name.format(index), rows) for name, rows in self.parts) for index in range(self.copies))
        return [dataclasses.replace(self, parts=parts, copies=None) for parts in numbered]

    def by_tensor(self) -> list[Self]:
        """A weight for each tensor's parts."""
        groups = itertools.groupby(self.parts, key=lambda part: part[0])
        return [dataclasses.replace(self, parts=tuple(parts)) for _, parts in groups]

    def runs(self) -> Iterator[Run]:
        target = 0
        for group in range(self.groups):
            offsets = {name: 0 for name, _ in self.parts}
            for name, rows in self.parts:
                count = rows // self.groups
                yield Run(name, offsets[name] + group * count, target, count)
                offsets[name] += rows
                target += count

    def _tensor_shape(self, rows: int) -> tuple[int, ...]:
        if self.columns is None:
            return () if self.is_scalar else (rows,)
        if self.kernel is not None:
            return rows, self.columns // math.prod(self.kernel), *self.kernel
        return (self.columns, rows) if self.transposed else (rows, self.columns)

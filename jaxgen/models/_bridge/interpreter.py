"""Runs a stage of one token's pass for many tokens.

Most operations are mapped over the tokens. Projections, experts and attention go to jaxgen's own kernels, which take
all the tokens at once. A stage with a recurrent state is scanned over them, and skips padding.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxgen._core.programs import Program
from jaxgen._core.pytree import where_rows
from jaxgen._core.types import Tree
from jaxgen.models._bridge.operations import OPERATIONS
from jaxgen.models._caches import FullCache, RecurrentCache, WindowCache
from jaxgen.models._formats.quantized import look_up, project
from jaxgen.models._layers.experts import by_expert

Memory: TypeAlias = tuple[RecurrentCache, tuple[Any, ...]]
"""A stage's recurrent states, and a cache for each time that it attends."""


@dataclasses.dataclass(frozen=True)
class Value:
    """An index into a stage's weights and buffers, then its inputs, its states, and each operation's result."""

    index: int


class Operation(NamedTuple):
    """A `graph.Node`, with a `Value` for each of its inputs."""

    name: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    result: Any


@dataclasses.dataclass(frozen=True, eq=False)
class TorchStage:
    """A stretch of operations that is compiled as one program."""

    operations: tuple[Operation, ...]
    results: tuple[Value, ...]
    states: tuple[tuple[jax.ShapeDtypeStruct, Value], ...]  # With the next value of each.
    attention: tuple[tuple[int, int, int | None], ...]  # Key-value heads, their size and the window.

    def empty_memory(self, batch: int, slots: int, dtype: str) -> Memory:
        def cache(heads: int, size: int, window: int | None) -> Any:
            empty: Any = FullCache.empty if window is None else functools.partial(WindowCache.empty, window=window)
            return empty(batch=batch, slots=slots, heads=heads, head_size=size, dtype=dtype)

        states = tuple(jnp.zeros((batch, 1, *state.shape), state.dtype) for state, _ in self.states)
        return RecurrentCache(states), tuple(cache(*each) for each in self.attention)


def bridged_stage(
    shared: Sequence[Array],
    inputs: Sequence[Tree],
    positions: Int[Array, "batch n new"],
    mask: Bool[Array, "batch n new"],
    memory: Memory,
    *,
    stage: TorchStage,
    dtype: str,
) -> tuple[Memory, list[Tree]]:
    """Inputs and results are `[batch, n, new, ...]`. Products are computed in `dtype`, or their weight's if wider."""

    def at_once(caches: tuple[Any, ...], inputs: Sequence[Tree], positions: Array, mask: Array) -> tuple[Any, Any]:
        rows = jax.tree.map(lambda x: x.reshape(mask.size, *x.shape[3:]), list(inputs))
        run = _Run(shared, rows, dtype, list(caches), positions, mask)
        results = run.results(stage, [*stage.results, *(new for _, new in stage.states)])
        return tuple(run.caches), jax.tree.map(lambda x: x.reshape(*mask.shape, *x.shape[1:]), results)

    def in_turn(memory: Memory, column: Tree) -> tuple[Memory, list[Tree]]:
        inputs, states, at, is_real = jax.tree.map(
            lambda x: x[:, :, None], (column[0], memory[0].state, column[1], column[2])
        )
        caches, results = at_once(memory[1], [*inputs, *states], at, is_real)
        results, count = jax.tree.map(lambda x: x[:, :, 0], results), len(stage.results)
        return (RecurrentCache(where_rows(column[2], tuple(results[count:]), memory[0].state)), caches), results[:count]

    if not stage.states:
        caches, results = at_once(memory[1], inputs, positions, mask)
        return (memory[0], caches), results
    columns = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), (inputs, positions, mask))
    memory, results = jax.lax.scan(in_turn, memory, columns)
    return memory, jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), results)


run_stage, run_stage_keeping_cache = Program(bridged_stage, donate=4), Program(bridged_stage)


def run_rows(stage: TorchStage, shared: Sequence[Array], rows: Sequence[Array], dtype: str) -> list[Array]:
    """Runs a stage that remembers nothing, on `[rows, ...]` inputs."""
    return _Run(shared, rows, dtype, [], None, None).results(stage, stage.results)


class _Run:
    """The values so far. Those that differ between tokens have the tokens on a first axis."""

    def __init__(
        self, shared: Sequence[Array], rows: Sequence[Tree], dtype: str, caches: list[Any], positions: Any, mask: Any
    ) -> None:
        self._values: list[Tree] = [*shared, *rows]
        self._per_token = [False] * len(shared) + [True] * len(rows)
        self._dtype, self._positions, self._mask = dtype, positions, mask
        self._waiting = iter(caches)
        self.caches: list[Any] = []

    def results(self, stage: TorchStage, wanted: Sequence[Value]) -> list[Tree]:
        own: dict[str, Callable[..., Array]]
        own = {"attend": self._attend, "embedding": self._embed, "project": self._project, "route": self._route}
        for operation in stage.operations:
            parts = operation.arguments, operation.keywords
            inputs = [leaf for leaf in jax.tree.leaves(parts) if isinstance(leaf, Value)]
            result = own[operation.name](*parts[0]) if operation.name in own else self._mapped(operation, inputs)
            per_token = any(self._per_token[each.index] for each in inputs)
            self._values.append(jax.tree.map(functools.partial(_as_recorded, per_token), result, operation.result))
            self._per_token.append(per_token)
        return [self._values[each.index] for each in wanted]

    def _widened(self, value: Value) -> Tree:
        x = self._values[value.index]
        is_narrow = not self._per_token[value.index] and getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)
        return x.astype(jnp.float32) if is_narrow else x

    def _weight(self, value: Value) -> Array:
        weight = self._values[value.index]
        return weight if weight.dtype == self._dtype else weight.astype(jnp.float32)

    def _mapped(self, operation: Operation, inputs: list[Value]) -> Tree:
        if operation.name == "reshape":  # `_as_recorded` does it, in a fraction of the time that `vmap` takes to trace.
            return self._widened(inputs[0])

        def for_one_token(*arrays: Tree) -> Tree:
            given = dict(zip(inputs, arrays, strict=True))
            arguments, keywords = jax.tree.map(lambda x: given.get(x, x), (operation.arguments, operation.keywords))
            return OPERATIONS[operation.name](*arguments, **dict(keywords))

        axes = tuple(0 if self._per_token[each.index] else None for each in inputs)
        return (jax.vmap(for_one_token, axes) if 0 in axes else for_one_token)(*map(self._widened, inputs))

    def _embed(self, table: Value, ids: Value) -> Array:
        if self._per_token[table.index]:
            raise NotImplementedError("it computes an embedding table for each token")
        return look_up(self._values[table.index], self._values[ids.index])

    def _project(self, x: Value, weight: Value, bias: Value | None, outputs_first: bool) -> Array:
        y = _product(outputs_first, self._weight(weight), self._values[x.index])
        if bias is None:
            return y
        added = self._widened(bias)
        return y + (added[:, None] if self._per_token[bias.index] and added.ndim == 2 else added)

    def _route(self, x: Value, stack: Value, choices: Value, outputs_first: bool) -> Array:
        chosen, weights = self._values[choices.index], self._weight(stack)
        experts = jax.tree_util.Partial(functools.partial(_square_product, outputs_first), weights)
        rows = _padded(self._values[x.index].reshape(chosen.size, -1), max(weights.shape[1:]))
        results = by_expert(experts, rows, chosen.reshape(-1, 1))
        return results[..., : weights.shape[1 if outputs_first else 2]].reshape(*chosen.shape, -1)

    def _attend(
        self, query: Value, key: Value, value: Value, sinks: Any, scale: float, window: Any = None, cap: Any = None
    ) -> Array:
        heads = [self._values[each.index] for each in (query, key, value)]
        # A cache has one size for keys and values. Zeros change no score, and are cut from the result.
        size, value_size = max(x.shape[-1] for x in heads), heads[2].shape[-1]
        mixed, cache = next(self._waiting).attend(
            *(_padded(x, size).reshape(*self._mask.shape, -1, size) for x in heads),
            self._positions,
            self._mask,
            scale=scale,
            soft_cap=cap,
            sinks=None if sinks is None else self._widened(sinks).reshape(-1),
        )
        self.caches.append(cache)
        return mixed[..., :value_size].reshape(self._mask.size, -1, value_size)


def _product(outputs_first: bool, weight: Array, x: Array) -> Array:
    if outputs_first:
        return project(x, weight)
    return jnp.matmul(x.astype(weight.dtype), weight, preferred_element_type=jnp.float32)


def _square_product(outputs_first: bool, weight: Array, x: Array) -> Array:
    """`by_expert` takes experts that keep the width, so inputs and outputs are padded to the larger one."""
    return _padded(_product(outputs_first, weight, x[:, : weight.shape[outputs_first]]), x.shape[-1])


def _padded(x: Array, width: int) -> Array:
    return x if x.shape[-1] == width else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def _as_recorded(per_token: bool, x: Array, recorded: jax.ShapeDtypeStruct) -> Array:
    x = jnp.asarray(x, recorded.dtype) if x.dtype != recorded.dtype or not isinstance(x, jax.Array) else x
    shape = (len(x), *recorded.shape) if per_token else recorded.shape
    return x if x.shape == shape else jax.lax.reshape(x, shape)

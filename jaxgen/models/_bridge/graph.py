"""Turns a recording into a graph with no PyTorch in it, in which products with weights have their own operations."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array

from jaxgen.models._bridge.operations import FILLS, KNOWN, RESHAPES
from jaxgen.models._bridge.recording import Recording

_ABOUT_STORAGE = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory", "sparse_grad")


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One value of a token's pass.

    Attributes:
        name: The operation, or the kind of input: `"weight"`, `"buffer"`, `"token"`, `"position"` or `"state"`.
        arguments: Nested tuples of nodes and plain values. A weight's or a buffer's is its name.
        result: A `jax.ShapeDtypeStruct`, or a tuple of them.
        keywords: Pairs of a name and an argument.
    """

    name: str
    arguments: tuple[Any, ...]
    result: Any
    keywords: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        self.inputs = [leaf for leaf in jax.tree.leaves((self.arguments, self.keywords)) if isinstance(leaf, Node)]
        # Other values are the same for all tokens.
        self.per_token: bool = self.name in ("token", "position", "state", "attend") or any(
            node.per_token for node in self.inputs
        )


@dataclasses.dataclass(frozen=True)
class Graph:
    """What the logits and the new states need of a recording. Each node comes after its inputs."""

    nodes: list[Node]
    token: Node
    position: Node
    states: dict[Node, Node]  # Each recurrent state, and its next value.
    logits: Node
    tensors: dict[Node, torch.Tensor]  # The values of the weights and the buffers.


def ancestors(nodes: Iterable[Node], through: Any = lambda node: True) -> set[Node]:
    """The nodes and all that they are computed from, as far as `through` holds."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and through(node):
            found.add(node)
            waiting += node.inputs
    return found


def as_array(tensor: torch.Tensor) -> Array:
    """A copy, so that PyTorch cannot change it."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # PyTorch does not know NumPy's type for it.
        return jax.device_put(tensor.view(torch.int16).numpy().view(jnp.bfloat16).copy())
    return jax.device_put(tensor.numpy().copy())


def graph_of(recording: Recording) -> Graph:
    held = [("weight", *pair) for pair in recording.weights.items()]
    held += [("buffer", *pair) for pair in recording.buffers.items()]
    kinds = iter([*held, ("token", None, None), ("position", None, None)])
    *recorded, output = recording.module.graph.nodes
    nodes: dict[Any, Node] = {}
    tensors = {}
    for each in recorded:
        result = _described(each.meta.get("val"))
        if each.op == "call_function":
            arguments, keywords = _translated((each.args, tuple(each.kwargs.items())), nodes)
            nodes[each] = _node(
                _name(each), arguments, result, tuple(x for x in keywords if x[0] not in _ABOUT_STORAGE)
            )
            continue
        if each.op == "get_attr":
            kind, label, tensor = "buffer", each.target, getattr(recording.module, each.target)
        else:
            kind, label, tensor = next(kinds, ("state", None, None))
        nodes[each] = Node(kind, (label,), result if tensor is None else _described(tensor))
        tensors[nodes[each]] = tensor

    logits, *new_states = (nodes[each] for each in output.args[0])
    token, position, *states = (node for node, tensor in tensors.items() if tensor is None)
    needed = ancestors([logits, *new_states])
    ordered = [node for node in dict.fromkeys(nodes.values()) if node in needed and node not in tensors]
    if any(node.name == "_local_scalar_dense" for node in ordered):
        raise NotImplementedError("its Python code reads a tensor's values")
    if missing := sorted({node.name for node in ordered} - KNOWN - {"project", "route"}):
        raise NotImplementedError(f"it uses {', '.join(f'aten.{name}' for name in missing)}, which the bridge lacks")
    used = {node: tensor for node, tensor in tensors.items() if node in needed and tensor is not None}
    return Graph(ordered, token, position, dict(zip(states, new_states, strict=True)), logits, used)


def _name(call: torch.fx.Node) -> str:
    name = call.target.__name__.partition(".")[0]
    # PyTorch's own `rms_norm` adds in place to a value that nothing else sees, after such changes have been removed.
    is_unseen = name == "add_" and len(call.args[0].users) == 1 and not getattr(call.args[0].target, "is_view", True)
    return "add" if is_unseen else name


def _described(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if not isinstance(value, torch.Tensor):
        return None
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)  # -1 depends on values.
    return _shaped(shape, str(value.dtype).removeprefix("torch."))


@functools.lru_cache(maxsize=1024)
def _shaped(shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
    narrowed = {"int64": "int32", "float64": "float32", "bfloat16": "float32", "float16": "float32"}
    return jax.ShapeDtypeStruct(shape, jnp.dtype({**narrowed, "complex128": "complex64"}.get(dtype, dtype)))


def _translated(argument: Any, nodes: dict[Any, Node]) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(_translated(item, nodes) for item in argument)
    if isinstance(argument, torch.dtype | torch.device | torch.layout | torch.memory_format):
        return None
    return nodes[argument] if isinstance(argument, torch.fx.Node) else argument


def _node(name: str, arguments: tuple[Any, ...], result: Any, keywords: tuple[Any, ...]) -> Node:
    """The node for an operation of ATen, which may be one that exists."""
    if name in FILLS:
        return Node("full", (result.shape, FILLS[name](*arguments)), result)
    if name in RESHAPES or name in ("copy", "expand") or (name in ("t", "transpose") and _is_vector(result)):
        x = arguments[name == "copy"]
        if math.prod(x.result.shape) != math.prod(result.shape):
            return Node("broadcast", (x, result.shape), result)
        if x.name == "reshape" and x.result.dtype == x.inputs[0].result.dtype:
            x = x.inputs[0]
        return x if x.result == result else Node("reshape", (x, result.shape), result)
    if name == "embedding":
        return Node(name, arguments[:2], result)
    if name in ("mm", "addmm") and not keywords and arguments[-2].per_token and not arguments[-1].per_token:
        *bias, x, matrix = arguments
        weight = matrix.inputs[0] if matrix.name == "t" else matrix
        return Node("project", (x, weight, bias[0] if bias else None, matrix.name == "t"), result)
    if name == "bmm":
        for (chosen, x), outputs_first in ((arguments, True), (arguments[::-1], False)):
            if _is_choice_of_experts(chosen) and x.result.shape[2 if outputs_first else 1] == 1:
                return Node("route", (x, *chosen.inputs, outputs_first), result)
    return Node(name, arguments, result, keywords)


def _is_vector(result: jax.ShapeDtypeStruct) -> bool:
    return sum(size != 1 for size in result.shape) <= 1


def _is_choice_of_experts(node: Node) -> bool:
    """Whether it is `stack[choices]`, with which transformers' `batched_mm` copies weights for each token."""
    if node.name != "index" or len(node.arguments[1]) != 1:
        return False
    stack, choices = node.inputs
    return stack.name == "weight" and choices.per_token and choices.result.ndim == 1

"""Cuts a graph into stages. Layers that are alike get the same ones, so JAX traces and compiles each only once."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from jaxgen.models._bridge.graph import Graph, Node, ancestors
from jaxgen.models._bridge.interpreter import Operation, TorchStage, Value

_FOR_MANY_TOKENS = ("attend", "project", "route")
"""The operations that are much faster for many tokens at once than for each in turn."""

_stage = functools.lru_cache(maxsize=256)(TorchStage)
"""One object for equal stages, which are then compared by identity."""


@dataclasses.dataclass(frozen=True)
class StageCall:
    """A stage, and where its values come from and go.

    Attributes:
        shared: The names of its weights and buffers.
        reads: The numbers of the values that it takes for each token. The token is 0, and its position 1.
        writes: Those of its results.
        frees: Those that no later stage reads.
    """

    stage: TorchStage
    shared: tuple[str, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    frees: tuple[int, ...] = ()


def split(graph: Graph) -> tuple[tuple[StageCall, ...], StageCall]:
    """The calls that make a token's hidden state, and the head: the last projection and all that follows it."""
    projections = [node for node in graph.nodes if node.name == "project"]
    if not projections or projections[-1] not in ancestors([graph.logits]):
        raise NotImplementedError("its logits are not a projection of a hidden state")
    last, source = projections[-1], projections[-1].inputs[0]
    after = ancestors([graph.logits], lambda node: node.per_token and node is not source)
    head = [node for node in graph.nodes if node in after]
    if head[0] is not last or len(after) != len(head):
        raise NotImplementedError("its logits depend on more than one hidden state")

    groups = _groups([node for node in graph.nodes if node.per_token and node not in after], graph.states)
    numbers, calls, wanted = {graph.token: 0, graph.position: 1}, [], {source}
    for group in reversed(groups):
        call = _call(graph, group, [node for node in group if node in wanted], numbers)
        read = {each for node in group for each in node.inputs}
        frees = tuple(sorted(numbers[node] for node in read - wanted if numbers.get(node) in call.reads))
        calls.append(dataclasses.replace(call, frees=frees))
        wanted |= read
    return tuple(reversed(calls)), _call(graph, head, [graph.logits], numbers)


def _groups(nodes: list[Node], states: dict[Node, Node]) -> list[list[Node]]:
    """A group ends with attention. The work on a recurrent state goes token by token, so it has a group of its own.

    That group reaches to the nearest projections, which keeps values as large as the state from being stored for each
    token.
    """
    in_turn = [False] * len(nodes)
    for state, new in states.items():
        touching = [at for at, node in enumerate(nodes) if node is new or state in node.inputs]
        if new not in nodes:
            raise NotImplementedError("one of its recurrent states does not follow the tokens")
        start, end = touching[0], touching[-1] + 1
        while start and nodes[start - 1].name not in _FOR_MANY_TOKENS:
            start -= 1
        while end < len(nodes) and nodes[end].name not in _FOR_MANY_TOKENS:
            end += 1
        in_turn[start:end] = [True] * (end - start)
    cuts = [
        at
        for at in range(1, len(nodes))
        if in_turn[at] != in_turn[at - 1] or (nodes[at - 1].name == "attend" and not in_turn[at])
    ]
    return [nodes[start:end] for start, end in itertools.pairwise([0, *cuts, len(nodes)])]


def call_for(graph: Graph, results: Sequence[Node]) -> StageCall:
    """A call that computes some values from the token and its position alone."""
    needed = ancestors(results)
    group = [node for node in graph.nodes if node in needed and node.per_token]
    return _call(graph, group, results, {graph.token: 0, graph.position: 1})


def _call(graph: Graph, group: list[Node], results: Sequence[Node], numbers: dict[Node, int]) -> StageCall:
    """Makes a stage of these nodes. It computes for itself any value that is the same for all tokens."""
    own = {*group, *ancestors((each for node in group for each in node.inputs), lambda node: not node.per_token)}
    nodes = [node for node in graph.nodes if node in own]
    outside = [each for each in dict.fromkeys(each for node in nodes for each in node.inputs) if each not in group]
    shared = [node for node in outside if node in graph.tensors]
    reads = [node for node in outside if node.per_token and node not in graph.states]
    states = [state for state, new in graph.states.items() if new in own]
    local = {node: Value(at) for at, node in enumerate([*shared, *reads, *states, *nodes])}

    def operation(node: Node) -> Operation:
        arguments, keywords = jax.tree.map(lambda x: local.get(x, x), (node.arguments, node.keywords))
        return Operation(node.name, arguments, keywords, node.result)

    def numbered(values: Sequence[Node]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(node, len(numbers)) for node in values)

    stage = _stage(
        tuple(map(operation, nodes)),
        tuple(local[node] for node in results),
        tuple((state.result, local[graph.states[state]]) for state in states),
        tuple(_memory(*node.arguments) for node in nodes if node.name == "attend"),
    )
    return StageCall(stage, tuple(node.arguments[0] for node in shared), numbered(reads), numbered(results))


def _memory(query: Node, key: Node, value: Node, sinks: Any, scale: float, window: Any = None, cap: Any = None) -> Any:
    return key.result.shape[0], max(key.result.shape[1], value.result.shape[1]), window

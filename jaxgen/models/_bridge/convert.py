"""Makes a bridged model from a PyTorch model, or from a checkpoint."""

import collections
import hashlib
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from jaxgen._core.arguments import token_ids
from jaxgen.models._bridge.check import check, ordinary_tokens
from jaxgen.models._bridge.graph import Graph, Node, ancestors, as_array, graph_of
from jaxgen.models._bridge.interpreter import run_rows
from jaxgen.models._bridge.model import BridgedModel, Definition
from jaxgen.models._bridge.recording import record
from jaxgen.models._bridge.stages import call_for, split

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_COMPUTED = re.compile(r"\.(inv_freq|masked_bias|causal_mask|position_ids|(attn|attention)\.bias)$")


def load(name: str | os.PathLike[str], dtype: str, **location: Any) -> BridgedModel:
    """`location` has the arguments of `load_model` that say where the files are."""
    given = {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in location.items() if x is not None}
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True, **given
        )
    except Exception as error:  # Each library under transformers has errors of its own for a damaged file.
        raise ValueError(f"transformers could not load {name} as a causal model: {_first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would go on with random weights.
        raise ValueError(f"the checkpoint {name} lacks the tensors {', '.join(missing[:5])}")
    if dropped := sorted(key for key in report["unexpected_keys"] if _belongs_to(model, key)):
        raise ValueError(
            f"the checkpoint {name} holds {', '.join(dropped[:3])}, for which its config leaves no place; "
            "if its weights are quantised, the bridge cannot read them"
        )
    return convert(model)


def _belongs_to(model: Any, key: str) -> bool:
    """Whether a tensor that was left over is inside the model's own modules, and is no buffer that it computes."""
    modules = {name for name, _ in model.named_modules()} | {name for name, _ in model.base_model.named_modules()}
    path = key.removeprefix(f"{model.base_model_prefix}.").split(".")
    return len(path) > 1 and path[0] in modules and not _COMPUTED.search(key)


def convert(model: Any) -> BridgedModel:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"from_transformers needs a transformers.PreTrainedModel, got {type(model).__name__}; "
            "for a PEFT model, pass its merge_and_unload()"
        )
    try:
        _require_plain_decoder(model)
        return _recorded(model)
    except Exception as error:  # The model's code is not ours, and may raise anything.
        raise ValueError(f"{type(model).__name__} cannot be bridged: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    line = next(iter(str(error).strip().splitlines()), "")
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        return "its Python code branches on a tensor's values"
    return line if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {line}"


def _require_plain_decoder(model: Any) -> None:
    if model.config.is_encoder_decoder or not model.can_generate():
        raise NotImplementedError("it is not a causal language model, as AutoModelForCausalLM makes them")
    if getattr(model, "is_quantized", False) or any(weight.dtype not in _DTYPES for weight in model.parameters()):
        raise NotImplementedError("its weights must be float32, bfloat16 or float16, and not quantised")
    if len(devices := {weight.device for weight in model.parameters()}) > 1 or devices.pop().type == "meta":
        raise NotImplementedError("its weights must be loaded, and on one device")


def _recorded(model: Any) -> BridgedModel:
    token = int(ordinary_tokens(model)[0])
    graph = graph_of(recording := record(model, token))
    body, head = split(graph)
    weights, buffers = (
        {node.arguments[0]: as_array(tensor) for node, tensor in graph.tensors.items() if node.name == kind}
        for kind in ("weight", "buffer")
    )
    sizes = collections.Counter[str]()
    for weight in weights.values():
        sizes[weight.dtype.name] += weight.size
    hidden = [node for node in graph.nodes if node.name == "project"][-1].inputs[0]
    config, settings = model.config.get_text_config(decoder=True), model.generation_config

    def special(name: str) -> Any:
        return getattr(config, name, None) if getattr(settings, name) is None else getattr(settings, name)

    trained = getattr(config, "max_position_embeddings", None)
    limit = min([*recording.limits, *_table_sizes(graph, {**weights, **buffers}, token)], default=None)
    eos, pad = special("eos_token_id"), special("pad_token_id")
    digest = hashlib.sha256(b"".join(buffer.tobytes() for buffer in buffers.values())).digest()
    bridged = BridgedModel(
        weights,
        Definition(body, head, hidden.result.shape, settings.to_json_string(), buffers, digest),
        dtype=sizes.most_common(1)[0][0],
        vocab_size=graph.logits.result.shape[-1],
        eos_token_id=token_ids("its eos_token_id", () if eos is None else eos),
        pad_token_id=None if pad is None or pad < 0 else pad,
        max_positions=limit,
        trained_positions=trained if limit is None else None,
    )
    check(bridged, model, [window for call in body for *_, window in call.stage.attention if window])
    return bridged


def _table_sizes(graph: Graph, shared: dict[str, jax.Array], token: int) -> list[int]:
    """How many positions fit in each table that the position indexes. JAX would clamp an index past its end."""
    counts = {graph.position}  # Integers that are computed from it, and not from a hidden state.
    lookups: list[tuple[int, Node]] = []
    for node in graph.nodes:
        found = [(size, index) for size, index in _lookups(node) if index in counts]
        lookups += found
        is_integer = getattr(node.result, "dtype", None) == jnp.int32
        if (
            is_integer
            and not found
            and counts.intersection(node.inputs)
            and graph.states.keys().isdisjoint(ancestors([node]))
        ):
            counts.add(node)
    if not lookups:
        return []
    call = call_for(graph, [index for _, index in lookups])
    inputs = [np.array([[token, token], [0, 1]], np.int32)[number] for number in call.reads]
    indices = jax.jit(run_rows, static_argnums=(0, 3))(call.stage, [shared[x] for x in call.shared], inputs, "float32")
    pairs = [
        (size, *np.asarray(each).reshape(2, -1).max(axis=1)) for (size, _), each in zip(lookups, indices, strict=True)
    ]
    return [int(size - first) for size, first, second in pairs if second > first]


def _lookups(node: Node) -> list[tuple[int, Node]]:
    """The indices with which a node reads a table, each after the size of its axis."""
    if node.name == "embedding":
        return [(node.inputs[0].result.shape[0], node.inputs[1])]
    if node.name in ("gather", "index_select"):
        return [(node.inputs[0].result.shape[node.arguments[1]], node.inputs[1])]
    if node.name == "index":
        return list(zip(node.inputs[0].result.shape, node.arguments[1], strict=False))
    return []

"""Records the ATen operations with which a model of transformers reads one token."""

import contextvars
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from jaxgen.models._bridge.interfaces import NAME, NOTES, Notes, TokenCache
from jaxgen.models._bridge.operations import KNOWN

_NARROW = (torch.bfloat16, torch.float16)


@dataclasses.dataclass(frozen=True)
class Recording:
    """A pure function `(*weights, *buffers, token, position, *states) -> (logits, *states)`, in float32.

    Attributes:
        limits: Lengths past which it would differ from the model.
    """

    module: torch.fx.GraphModule
    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    limits: list[int]


class InFloat32(TorchDispatchMode):
    """Widens half-precision tensors as each operation reads them, so that the model is never held in float32."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x.float() if x.dtype in _NARROW else x
            return torch.float32 if isinstance(x, torch.dtype) and x in _NARROW else x

        return operation(*tree_map(widened, args), **tree_map(widened, kwargs or {}))


def twin(model: Any, attention: str, experts: str) -> Any:
    """A copy in evaluation mode that shares the weights. Whatever running it changes, the caller's model stays."""
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}).eval()
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation, module.config._experts_implementation = attention, experts
    return model


def record(model: Any, token: int) -> Recording:
    """`token` is any ordinary one."""
    try:
        return contextvars.copy_context().run(_record, model, token, with_positions=False)
    except RuntimeError:
        # Most models count positions from the cache, each with its own offset. Some, like OPT, must be given them.
        return contextvars.copy_context().run(_record, model, token, with_positions=True)


@torch.no_grad()
def _record(model: Any, token: int, *, with_positions: bool) -> Recording:
    # The eager experts branch on which of them are chosen, which no record can hold.
    model = twin(model, NAME, "batched_mm")
    NOTES.set(notes := Notes(limits=_freeze_rotations(model)))
    cache, cache_name = TokenCache(model.config), _cache_argument(model)

    def arguments(token: Tensor, position: Tensor) -> dict[str, Any]:
        notes.masks.clear()
        given = {"input_ids": token.view(1, 1), "attention_mask": token.new_ones(1, 1), cache_name: cache}
        return {**given, "use_cache": True, **({"position_ids": position.view(1, 1)} if with_positions else {})}

    # A real pass makes the recurrent states, so the recorded one takes the path of a token that has a past.
    first = [torch.tensor(number, device=model.device) for number in (token, 0)]
    with InFloat32():
        model(**arguments(*first))
    notes.require_keys_read()
    # Bamba starts from position 0 in each call, unless it is told otherwise.
    with_positions |= not cache.gave_position and "position_ids" in inspect.signature(model.forward).parameters
    # Where only the cache has a window, transformers' own results depend on how the text is fed.
    notes.limits += cache.windows.difference(notes.windows)
    weights, buffers, places = dict(model.named_parameters()), dict(model.named_buffers()), cache.states()
    names = [*weights, *buffers]

    def step(*inputs: Tensor) -> list[Tensor]:
        token, position, *states = inputs[len(names) :]
        cache.move_to(position)
        for (held, key), state in zip(places, states, strict=True):
            held[key] = state
        tensors = dict(zip(names, inputs, strict=False))
        logits = torch.func.functional_call(model, tensors, (), arguments(token, position)).logits
        return [logits, *(held[key] for held, key in places)]

    examples = map(_stand_in, [*weights.values(), *buffers.values(), *first, *(held[key] for held, key in places)])
    trace = make_fx(torch.func.functionalize(step), _decompositions(), "fake", _allow_non_fake_inputs=True)
    return Recording(trace(*examples), weights, buffers, notes.limits)


def _stand_in(tensor: Tensor) -> Tensor:
    """A tensor of that shape, widened. Nothing is written to it, so it takes up no pages of a CPU's memory."""
    dtype = torch.float32 if tensor.dtype in _NARROW else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


def _cache_argument(model: Any) -> str:
    taken = inspect.signature(model.forward).parameters
    if not (names := [name for name in ("cache", "past_key_values", "cache_params") if name in taken]):
        raise NotImplementedError("it does not keep its past in a transformers.Cache")
    return names[0]


def _freeze_rotations(model: Any) -> list[int]:
    """Stops rotary embeddings from changing with the length of the text, and returns the lengths where they would."""
    limits = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        for layer, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            if kind == "longrope":
                rope = module.config.rope_parameters
                limits.append((rope if layer is None else rope[layer])["original_max_position_embeddings"])
            elif "dynamic" in str(kind):
                limits.append(module.original_max_seq_len)
            else:
                continue
            module.rope_type = "default" if layer is None else {**module.rope_type, layer: "default"}
    return limits


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own rules for writing other operations in terms of its core ones."""
    table = torch.export.default_decompositions().materialize()
    return {operation: rule for operation, rule in table.items() if operation.overloadpacket.__name__ not in KNOWN}

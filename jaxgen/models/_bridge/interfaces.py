"""What a model of transformers gets in place of its attention, its masks and its cache while one token is recorded.

The cache keeps no keys, and attention becomes one opaque operation on the token's own query, key and value. So the
record does not depend on the length of the text, and jaxgen's caches can hold the past.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

NAME = "jaxgen"
_FAR = 2**15
"""A mask that names no window is searched for one of up to twice this size."""

_attend = torch.library.custom_op(
    "jaxgen::attend",
    lambda query, key, value, *settings: value.new_zeros(len(query), value.shape[1]),
    mutates_args=(),
    schema="(Tensor query, Tensor key, Tensor value, Tensor? sinks, float scale, int? window, float? cap) -> Tensor",
)
_attend.register_fake(lambda query, key, value, *settings: value.new_empty(len(query), value.shape[1]))


@dataclasses.dataclass
class Notes:
    """What the model has asked for. The first pass has real tensors, so only it can see what a mask hides.

    Attributes:
        windows: That of each mask in turn, or `None`; or why attention cannot use the mask.
        limits: Lengths past which the record would be wrong.
        masks: Those that this pass has made, with which attention finds its window.
        unread: Whether keys have gone into the cache since attention was last called.
    """

    windows: list[int | str | None] = dataclasses.field(default_factory=list)
    limits: list[int] = dataclasses.field(default_factory=list)
    masks: list[Tensor] = dataclasses.field(default_factory=list)
    unread: bool = False

    def require_keys_read(self) -> None:
        if self.unread:
            raise NotImplementedError("it computes attention itself, and not through transformers' AttentionInterface")


NOTES: contextvars.ContextVar[Notes] = contextvars.ContextVar("notes")


class TokenCache(transformers.DynamicCache):
    """Holds recurrent states as usual, and no keys. It gives the token's position as the length of the past."""

    position: Tensor | int = 0
    gave_position = False

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.windows: set[int] = set()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        NOTES.get().require_keys_read()
        NOTES.get().unread = True
        if layer_idx < len(self.layers) and self.is_sliding[layer_idx]:
            self.windows.add(self.layers[layer_idx].sliding_window)
        return keys, values

    def update_compressed_states(self, *_: Any, **__: Any) -> Tensor:
        raise NotImplementedError("its attention is sparse or compressed")

    def get_seq_length(self, layer_idx: int = 0) -> Tensor | int:
        self.gave_position = True
        return self.position

    def get_query_offset(self, layer_idx: int = 0) -> Tensor | int:
        return self.position

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return (
            2 * _FAR + 3,
            0,
        )  # A mask that reads a value for each token, such as its image, then has all that it needs.

    def states(self) -> list[tuple[dict[int, Tensor], int]]:
        """Where each recurrent state is: a layer's dict, and the key."""
        held = [getattr(layer, kind, {}) for layer in self.layers for kind in ("conv_states", "recurrent_states")]
        return [(states, key) for states in held for key, state in states.items() if state is not None]

    def move_to(self, position: Tensor) -> None:
        self.position = position
        for layer in self.layers:
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear = position.clone()


def _mask(*, mask_function: Callable[..., Tensor], device: Any, local_size: int | None = None, **_: Any) -> Tensor:
    notes = NOTES.get()
    if len(notes.masks) == len(notes.windows):
        notes.windows.append(_window_of(mask_function, local_size, device))
    notes.masks.append(torch.zeros(1, 1, 1, 1, device=device))
    return notes.masks[-1]


def _window_of(sees: Callable[..., Tensor], size: int | None, device: Any) -> int | str | None:
    """Compares some rows of the mask with those of the patterns that jaxgen's caches have."""
    keys = torch.arange(2 * (size or _FAR) + 3, device=device)
    queries, zero = keys[[0, 1, len(keys) // 2, -3, -2], None], keys[0]
    seen, causal = sees(zero, zero, queries, keys).expand(len(queries), len(keys)), keys <= queries
    if seen.equal(causal):
        return None
    if seen.equal(causal & (keys > queries - (window := int(seen[-1].sum())))):
        return window
    if size and seen.equal(causal & (keys // size == queries // size)):
        NOTES.get().limits.append(size)  # Attention in chunks is plain within the first one.
        return None
    if (seen & ~causal).any():
        return "it is not causal: a token sees later ones (BERT and its kin need is_decoder=True)"
    return "its attention mask is neither causal nor a sliding window"


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    notes = NOTES.get()
    notes.unread = False
    if extra := [name for name, given in others.items() if isinstance(given, Tensor)]:
        raise NotImplementedError(f"its attention takes {', '.join(extra)}")
    if any(x.ndim != 4 or x.shape[0] != 1 or x.shape[2] != 1 for x in (query, key, value)):
        raise NotImplementedError("its attention reads more than one query, key and value for each token")
    windows = [window for mask, window in zip(notes.masks, notes.windows, strict=False) if mask is attention_mask]
    if attention_mask is not None and not windows:
        raise NotImplementedError("it makes or changes an attention mask itself")
    if isinstance(window := windows[0] if windows else None, str):
        raise NotImplementedError(window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    heads = (x.reshape(x.shape[1], -1) for x in (query, key, value))
    return _attend(*heads, s_aux, scale, window, softcap)[None, None], None


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)

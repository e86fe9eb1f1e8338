"""Whisper's rules for timestamps."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgen._core.arguments import check_in_vocabulary, whole_number
from jaxgen._core.pytree import static
from jaxgen.transforms._base import Logits, Setup, Transform


class _Timestamps(Transform):
    no_timestamps: int = static()
    end: int = static()
    latest_first: int | None = static()

    takes_padding = True

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        ids, zero = jnp.arange(logits.shape[-1]), self.no_timestamps + 1
        places, length = jnp.arange(context.tokens.shape[-1]), context.length[..., None]
        count = context.num_generated[..., None]
        is_stamp = (places >= length - count) & (places < length) & (context.tokens >= zero)
        last, before = ((is_stamp & (places == length - back)).any(axis=-1, keepdims=True) for back in (1, 2))
        has_closed = last & ~before & (count >= 2)
        latest = jnp.where(is_stamp, context.tokens, zero - 1).max(axis=-1, keepdims=True)

        banned = (ids == self.no_timestamps) | (last & ~has_closed & (ids >= zero)) | (has_closed & (ids < self.end))
        banned |= (ids >= zero) & (ids < latest + ~has_closed)
        banned |= (count == 0) & (ids < zero)
        if self.latest_first is not None:
            banned |= (count == 0) & (ids > zero + self.latest_first)
        logits = jnp.where(banned, -jnp.inf, logits)
        is_due = jax.nn.logsumexp(logits[..., zero:], axis=-1) > logits[..., :zero].max(axis=-1)
        return jnp.where(is_due[..., None] & (ids < zero), -jnp.inf, logits)

    def check(self, setup: Setup) -> None:
        check_in_vocabulary("the first timestamp", self.no_timestamps + 1, setup.vocab_size)


def whisper_timestamps(
    no_timestamps_token_id: int, eos_token_id: int, max_initial_timestamp_index: int | None = 50
) -> Transform:
    """Makes Whisper write each stretch of speech between two timestamps (Radford et al. 2022).

    The text begins with a timestamp, timestamps never go back, and one is written whenever all of them together are
    likelier than any other token. The arguments are fields of Whisper's generation config.

    Args:
        no_timestamps_token_id: It is banned. The ids after it are the timestamps, in steps of 0.02 seconds.
        eos_token_id: The ids before it are text.
        max_initial_timestamp_index: The most steps before the first speech.

    Example:
        ```python
        rules = tx.whisper_timestamps(50363, 50257)
        ```
    """
    first = max_initial_timestamp_index
    return _Timestamps(
        whole_number("no_timestamps_token_id", no_timestamps_token_id, 0),
        whole_number("eos_token_id", eos_token_id, 0),
        None if first is None else whole_number("max_initial_timestamp_index", first, 0),
    )

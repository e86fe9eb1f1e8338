"""Logits transforms: pure functions `(logits, context) -> logits` that compose with `chain`.

`logits` is `[..., vocab]`, and a banned token is `-inf`. A numeric setting is a scalar or `[batch]`, one value per
prompt; a new value does not recompile.
"""

from jaxgen.transforms._after import after
from jaxgen.transforms._bans import allow_tokens, bad_words, sequence_bias, suppress_at_start, suppress_tokens
from jaxgen.transforms._base import Setup, Transform, chain
from jaxgen.transforms._context import Context
from jaxgen.transforms._hygiene import remove_invalid, renormalize
from jaxgen.transforms._length import exponential_length_decay, force_first, force_last, min_length, min_new_tokens
from jaxgen.transforms._penalties import (
    frequency_penalty,
    no_repeat_ngram,
    presence_penalty,
    repetition_penalty,
    source_no_repeat_ngram,
    source_repetition_penalty,
)
from jaxgen.transforms._repeats import dry
from jaxgen.transforms._thought import thinking_budget
from jaxgen.transforms._timestamps import whisper_timestamps
from jaxgen.transforms._truncation import (
    epsilon,
    eta,
    min_p,
    p_less,
    temperature,
    top_h,
    top_k,
    top_n_sigma,
    top_p,
    typical,
    xtc,
)

__all__ = [
    "Context",
    "Setup",
    "Transform",
    "after",
    "allow_tokens",
    "bad_words",
    "chain",
    "dry",
    "epsilon",
    "eta",
    "exponential_length_decay",
    "force_first",
    "force_last",
    "frequency_penalty",
    "min_length",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram",
    "p_less",
    "presence_penalty",
    "remove_invalid",
    "renormalize",
    "repetition_penalty",
    "sequence_bias",
    "source_no_repeat_ngram",
    "source_repetition_penalty",
    "suppress_at_start",
    "suppress_tokens",
    "temperature",
    "thinking_budget",
    "top_h",
    "top_k",
    "top_n_sigma",
    "top_p",
    "typical",
    "whisper_timestamps",
    "xtc",
]

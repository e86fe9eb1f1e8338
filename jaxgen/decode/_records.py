"""The optional per-position outputs: the likeliest tokens, and whole distributions."""

from typing import Self

from jaxtyping import Array, Float

from jaxgen._arguments import whole_number
from jaxgen._logits import largest, log_normalizer
from jaxgen._pytree import PyTree, static


class Recording(PyTree):
    """Which of them the caller asked for."""

    top_logprobs: int = static()
    return_logits: str | None = static()

    @classmethod
    def of(cls, top_logprobs: object, return_logits: object, vocab_size: int) -> Self:
        k = 0 if top_logprobs is None else whole_number("top_logprobs", top_logprobs, 0)
        if k > vocab_size:
            raise ValueError(f"top_logprobs must be at most the vocabulary's size, {vocab_size}; got {k}")
        if return_logits not in (None, "raw", "processed"):
            raise ValueError(f"return_logits must be 'raw', 'processed' or None, got {return_logits!r}")
        return cls(k, return_logits)

    def entries(self, raw: Float[Array, "*rows vocab"], processed: Float[Array, "*rows vocab"]) -> dict[str, Array]:
        """The outputs for some positions, under the names of the result's fields."""
        entries = {}
        if self.top_logprobs:
            top, entries["top_tokens"] = largest(raw, self.top_logprobs)
            entries["top_logprobs"] = top - log_normalizer(raw)
        if self.return_logits:
            entries["logits"] = raw if self.return_logits == "raw" else processed
        return entries

    def bytes_per_position(self, vocab_size: int) -> int:
        return 8 * self.top_logprobs + 4 * vocab_size * bool(self.return_logits)

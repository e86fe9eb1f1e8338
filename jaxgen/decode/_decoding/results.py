"""What generating and stepping return."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import numpy_for
from jaxgen._core.pytree import PyTree
from jaxgen.decode._request.outputs import KeyCounts
from jaxgen.decode._request.prefix import Prefix


class Generation(PyTree):
    """N results for each prompt. Beam results are sorted best first. Past a result's end, float fields are 0.

    Attributes:
        tokens: The new tokens, the end token included; then `pad_token_id`.
        lengths: How many of them are real.
        mask: Which of them are real.
        logprobs: The model's own log-probability of each token, before any transform.
        token_scores: After transforms. Greedy and sampling: the log-probability under the distribution that chose
            the token. Beam search: what was added to the beam's total.
        scores: The sum of `token_scores`; for beams, divided by `lengths ** length_penalty`.
        total_logprob: The sum of `logprobs`.
        perplexity: `exp(-total_logprob / lengths)`; 1 for an empty result.
        finish_reason: A `FinishReason`.
        top_tokens: With `top_logprobs=k`, the model's k likeliest tokens at each position.
        top_logprobs: Their log-probabilities, before any transform.
        logits: With `return_logits`, the distribution at each position along the result's own path.
        hidden: With `return_hidden`, the float32 states from which each token was predicted, along that path.
        prefix: With `return_prefix`, a row for each result: row `b * N + n` is prompt b followed by its result n.
        attention: With `return_attention`, the weights from which each token was predicted, along that path. Key j is
            the row's j-th real token: those of its prefix and its prompt, and then the result's own.
        cross_attention: For an encoder-decoder, the same for its attention to the source.
    """

    tokens: Int[Array, "batch n steps"]
    lengths: Int[Array, "batch n"]
    mask: Bool[Array, "batch n steps"]
    logprobs: Float[Array, "batch n steps"]
    token_scores: Float[Array, "batch n steps"]
    scores: Float[Array, "batch n"]
    total_logprob: Float[Array, "batch n"]
    perplexity: Float[Array, "batch n"]
    finish_reason: Int[Array, "batch n"]
    top_tokens: Int[Array, "batch n steps k"] | None = None
    top_logprobs: Float[Array, "batch n steps k"] | None = None
    logits: Float[Array, "batch n steps vocab"] | None = None
    prefix: Prefix | None = None
    hidden: Float[Array, "batch n steps layers width"] | None = None
    attention: Float[Array, "batch n steps blocks heads keys"] | None = None
    cross_attention: Float[Array, "batch n steps blocks cross_heads source"] | None = None

    def tolist(self) -> list[list[list[int]]]:
        """The real tokens, as `[batch][n][length]` lists."""

        def real(tokens: Any, length: Any) -> Any:
            return tokens[:length] if isinstance(length, int) else list(map(real, tokens, length))

        return real(np.asarray(self.tokens).tolist(), np.asarray(self.lengths).tolist())


class StepInfo(PyTree):
    """What one call of `step` added. The fields are those of `Step`."""

    tokens: Int[Array, "batch n"]
    logprobs: Float[Array, "batch n"]
    token_scores: Float[Array, "batch n"]
    totals: Float[Array, "batch n"]
    mask: Bool[Array, "batch n"]
    finished: Bool[Array, "batch n"]
    parents: Int[Array, "batch n"]
    top_tokens: Int[Array, "batch n k"] | None = None
    top_logprobs: Float[Array, "batch n k"] | None = None
    hidden: Float[Array, "batch n layers width"] | None = None
    attention: Float[Array, "batch n blocks heads keys"] | None = None
    cross_attention: Float[Array, "batch n blocks cross_heads source"] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One token position of a stream, as NumPy arrays. Under beam search N is the beam width, and these are live beams.

    Attributes:
        index: 0, 1, 2, ...
        tokens: The token at this position; `pad_token_id` where `mask` is false.
        logprobs: The model's own log-probability of it.
        token_scores: Its score after transforms.
        totals: The running sum of `token_scores`, with no length penalty.
        mask: Whether this token is real.
        finished: Whether the hypothesis has now ended. Under beam search: the prompt is done, or the lane is empty.
        parents: Which hypothesis of the last step each one extends.
        sequences: Each hypothesis so far.
        committed: For each prompt, the tokens that all its results will start with. It only grows.
        committed_logprobs: The model's own log-probabilities of those.
        top_tokens: With `top_logprobs=k`, the model's k likeliest tokens at this position.
        top_logprobs: Their log-probabilities, before any transform.
        hidden: With `return_hidden`, the states from which this token was predicted.
        attention: With `return_attention`, the weights from which it was predicted.
        cross_attention: For an encoder-decoder, those of its attention to the source.
    """

    index: int
    tokens: Int[np.ndarray, "batch n"]
    logprobs: Float[np.ndarray, "batch n"]
    token_scores: Float[np.ndarray, "batch n"]
    totals: Float[np.ndarray, "batch n"]
    mask: Bool[np.ndarray, "batch n"]
    finished: Bool[np.ndarray, "batch n"]
    parents: Int[np.ndarray, "batch n"]
    sequences: Int[np.ndarray, "batch n steps"]
    committed: list[np.ndarray]
    committed_logprobs: list[np.ndarray]
    top_tokens: Int[np.ndarray, "batch n k"] | None = dataclasses.field(default=None, init=False)
    top_logprobs: Float[np.ndarray, "batch n k"] | None = dataclasses.field(default=None, init=False)
    hidden: Float[np.ndarray, "batch n layers width"] | None = dataclasses.field(default=None, init=False)
    attention: Float[np.ndarray, "batch n blocks heads keys"] | None = dataclasses.field(default=None, init=False)
    cross_attention: Float[np.ndarray, "batch n blocks cross_heads source"] | None = dataclasses.field(
        default=None, init=False
    )

    @classmethod
    def _of(cls, **fields: Any) -> "Step":
        """The optional fields are attributes of a step only if they were asked for."""
        step = cls(**{field.name: fields.pop(field.name) for field in dataclasses.fields(cls) if field.init})
        vars(step).update(fields)
        return step


Result = TypeVar("Result", bound=Any)


def perplexity(total_logprob: Array, count: Array) -> Array:
    return jnp.exp(-total_logprob / jnp.maximum(count, 1))


def with_key_counts(result: Result, counts: KeyCounts) -> Result:
    """Cuts off the keys that attention weights were padded with."""
    return result.replace(**{name: getattr(result, name)[..., :count] for name, count in counts}) if counts else result


def resized(result: Result, batch: int, steps: int, pad_token_id: Any = 0) -> Result:
    """Cuts off the rows of padding, and gives the per-token fields `steps` positions."""
    axis: int = result.total_logprob.ndim

    def fitted(name: str, field: Any) -> Any:
        if len(field) == batch and (field.ndim <= axis or field.shape[axis] == steps):
            return field
        # On the device, each length would compile a small program.
        on_host = not isinstance(field, jax.core.Tracer) and field.nbytes <= 2**26
        array = np.asarray(field) if on_host else field
        array = array[(slice(batch), *(slice(None),) * (axis - 1), slice(steps))[: field.ndim]]
        if field.ndim > axis and (missing := steps - array.shape[axis]):
            widths = [(0, missing * (at == axis)) for at in range(array.ndim)]
            array = numpy_for(array).pad(array, widths, constant_values=pad_token_id if name == "tokens" else 0)
        if not on_host or isinstance(field, np.ndarray):
            return array
        if not field.is_fully_addressable:
            return jax.make_array_from_callback(array.shape, field.sharding, array.__getitem__)
        return jax.device_put(array, field.sharding if field.committed else None)

    return result.replace(**{name: fitted(name, field) for name, field in vars(result).items() if field is not None})

"""What scoring returns."""

from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import PyTree


class Scores(PyTree):
    """The scores of given sequences. Per-token fields are shaped like the targets, and are 0 where `mask` is false.

    Attributes:
        logprobs: The model's own log-probability of each token.
        token_scores: Its log-probability after `transform`, renormalised.
        mask: Which tokens were scored.
        total_logprob: The sum of `logprobs`.
        perplexity: `exp(-total_logprob / tokens scored)`; 1 where none was.
        is_greedy: Whether every scored token is the model's likeliest.
        top_tokens: With `top_logprobs=k`, the model's k likeliest tokens at each position.
        top_logprobs: Their log-probabilities, before any transform.
        logits: With `return_logits`, the distribution at each position.
        entropy: With `entropy=True`, that of the distribution that `token_scores` is under, in nats.
        reference_logprobs: With a `reference`, its own log-probability of each token.
        kl: With a `reference`, `sum(p * log(p / q))` over the vocabulary, for the model's own distribution p and the
            reference's q. No transform changes it.
        hidden: With `return_hidden`, the float32 states from which each token is predicted.
        attention: With `return_attention`, the weights from which it is predicted. Key j is the row's j-th real token.
        cross_attention: For an encoder-decoder, the same for its attention to the source.
        ranks: With `top_logprobs`, each token's place among the model's likeliest, from 1.
    """

    logprobs: Float[Array, "*rows steps"]
    token_scores: Float[Array, "*rows steps"]
    mask: Bool[Array, "*rows steps"]
    total_logprob: Float[Array, "*rows"]
    perplexity: Float[Array, "*rows"]
    is_greedy: Bool[Array, "*rows"]
    top_tokens: Int[Array, "*rows steps k"] | None = None
    top_logprobs: Float[Array, "*rows steps k"] | None = None
    logits: Float[Array, "*rows steps vocab"] | None = None
    entropy: Float[Array, "*rows steps"] | None = None
    reference_logprobs: Float[Array, "*rows steps"] | None = None
    kl: Float[Array, "*rows steps"] | None = None
    hidden: Float[Array, "*rows steps layers width"] | None = None
    attention: Float[Array, "*rows steps blocks heads keys"] | None = None
    cross_attention: Float[Array, "*rows steps blocks cross_heads source"] | None = None
    ranks: Int[Array, "*rows steps"] | None = None

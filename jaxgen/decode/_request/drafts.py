"""Cheap guesses at the next tokens, for speculative decoding."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen._core.arguments import at_least_one, whole_number
from jaxgen._core.pytree import PyTree, converted, static
from jaxgen._protocols.model import Model
from jaxgen.decode._request.inputs import checked_model
from jaxgen.transforms._context import Context


class Draft(PyTree):
    """Base class of the guessers for speculative decoding. A subclass is a frozen dataclass and a pytree.

    It defines `guess`, and `num_tokens` as a class attribute or a static field. A wrong guess costs only time.

    Example:
        ```python
        class Repeat(decode.Draft):
            num_tokens = 2

            def guess(self, context):
                return context.last_token[..., None].repeat(self.num_tokens, axis=-1)
        ```
    """

    def guess(self, context: Context) -> Int[Array, "batch n num_tokens"]:
        """The tokens that may follow each hypothesis, or -1 where there is no guess. It must treat all rows alike.

        If no running hypothesis has a guess, the step is an ordinary one.
        """
        raise NotImplementedError(f"{type(self).__name__} must define guess(self, context)")

    def check(self, model: Model) -> None:
        """Runs on the host before anything compiles, and raises if the draft cannot serve this model."""

    @property
    def draft_model(self) -> Model | None:
        """A smaller model on which the same search is run to make the guesses, in place of calling `guess`."""
        return None


def guess_count(draft: Draft | None) -> int:
    """How many tokens a step guesses."""
    if draft is None:
        return 0
    return whole_number(f"{type(draft).__name__}.num_tokens", getattr(draft, "num_tokens", None), 1)


class PromptLookup(Draft):
    """Guesses that the text goes on as it did the last time it ended this way (Saxena 2023).

    It searches the prompt, the output so far and an encoder-decoder's source. Where it finds nothing, the step is an
    ordinary one.

    Attributes:
        num_tokens: How many tokens to guess at a time.
        max_ngram_size: The longest ending to look for. The longest that is found wins, and it must have two tokens
            unless this is 1.

    Example:
        ```python
        out = decode.generate(model, [[16, 17, 18, 16, 17]], max_new_tokens=8, draft=decode.PromptLookup())
        ```
    """

    num_tokens: int = static(default=7, convert=at_least_one)
    max_ngram_size: int = static(default=3, convert=at_least_one)

    def guess(self, context: Context) -> Int[Array, "batch n num_tokens"]:
        text, end = jnp.where(context.mask, context.tokens, -1), context.length[..., None]
        if context.source is not None and context.source_mask is not None:
            source = jnp.where(context.source_mask, context.source, -1)[:, None].repeat(text.shape[1], axis=1)
            text, end = jnp.concatenate([source, text], axis=-1), end + source.shape[-1]

        # For each place, how many of the tokens before it are the last ones of the text.
        places = jnp.arange(text.shape[-1])
        agreeing, matched = (text >= 0) & (places < end), jnp.zeros_like(text)
        for back in range(1, self.max_ngram_size + 1):
            wanted = jnp.take_along_axis(text, end - back, axis=-1, mode="clip")
            agreeing &= (places >= back) & (jnp.roll(text, back, axis=-1) == wanted)
            matched += agreeing
        start = jnp.argmax(matched * len(places) + places, axis=-1, keepdims=True)
        # A match near the end is a loop, which is guessed to go round again.
        ahead = start + jnp.arange(self.num_tokens) % jnp.maximum(end - start, 1)
        guesses = jnp.maximum(jnp.take_along_axis(text, ahead, axis=-1, mode="clip"), 0)
        return jnp.where(matched.max(axis=-1, keepdims=True) >= min(2, self.max_ngram_size), guesses, -1)


class DraftModel(Draft):
    """Guesses by running the same search, with its transforms and keys, on a smaller model (Leviathan et al. 2023).

    Attributes:
        model: A model with the same tokenizer and the same vocabulary size.
        num_tokens: How many tokens to guess at a time.

    Example:
        ```python
        small = jaxgen.load_model("distilbert/distilgpt2", quantize="int8")
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, draft=decode.DraftModel(small))
        ```
    """

    model: Model = converted(lambda name, model: checked_model(model))
    num_tokens: int = static(default=4, convert=at_least_one)

    def check(self, model: Model) -> None:
        if self.model.vocab_size != model.vocab_size:
            sizes = f"{self.model.vocab_size} tokens against {model.vocab_size}"
            raise ValueError(f"the draft model must have the model's vocabulary, and has {sizes}")
        if self.model.is_encoder_decoder != model.is_encoder_decoder:
            raise ValueError("the draft model and the model must both be decoders, or both encoder-decoders")

    @property
    def draft_model(self) -> Model:
        return self.model

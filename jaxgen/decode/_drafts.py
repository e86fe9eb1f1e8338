"""Cheap guesses at the next tokens, for speculative decoding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen._arguments import at_least_one
from jaxgen._cache import Cache
from jaxgen._model import Model
from jaxgen._pytree import converted, static
from jaxgen.decode._inputs import checked_model
from jaxgen.decode._layers import Layers
from jaxgen.decode._plan import Draft, Plan
from jaxgen.decode._prediction import predict
from jaxgen.decode._records import Recording
from jaxgen.decode._search import Search, choose, token_after
from jaxgen.transforms._context import Context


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


class _DraftState(Cache):
    cache: Cache
    fed: Int[Array, " batch"]  # How many steps' inputs the cache holds.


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

    def _start(self, batch: int, read: Callable[[Model], Cache]) -> _DraftState:
        return _DraftState(read(self.model), jax.device_put(np.zeros(batch, np.int32)))

    def _propose(self, model: Model, plan: Plan, search: Search, state: _DraftState) -> tuple[Array, None, _DraftState]:
        plan = plan.replace(recording=Recording(0, None), layers=Layers())

        def wanted(trial: Search) -> Bool[Array, " batch"]:
            return trial.active & (trial.steps < search.steps + self.num_tokens)

        def guess(loop: tuple[Search, _DraftState]) -> Any:
            # After a round in which every guess held, the cache is one token behind: that turn only catches up.
            trial, state = loop
            mask = wanted(trial)[:, None] & trial.live.running
            tokens, position = token_after(trial, state.fed)
            seen, cache = predict(self.model, plan.layers, tokens[..., None], position, mask[..., None], state.cache)
            after = choose(plan, trial, seen.at(0), wanted(trial) & (state.fed == trial.steps))
            return after, _DraftState(cache, state.fed + wanted(trial))

        fed = jnp.minimum(state.fed, search.steps)
        state = _DraftState(state.cache.rewind(jnp.maximum(search.prompts.lengths - 1 + fed, 0)), fed)
        trial, state = jax.lax.while_loop(
            lambda loop: wanted(loop[0]).any(), guess, (search.replace(records={}), state)
        )
        ahead = search.steps[:, None, None] + jnp.arange(self.num_tokens)
        return jnp.take_along_axis(trial.live.tokens, ahead, axis=-1, mode="clip"), None, state

"""Stopping rules: the protocol of one with state, how a run applies them, and `low_confidence`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import whole_number
from jaxgen._core.logits import largest, log_normalizer
from jaxgen._core.pytree import PyTree, static
from jaxgen._core.types import Tree
from jaxgen.transforms._base import Padded, Setup, initial_state, takes_padding, traceable
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import PerPrompt, Setting


class StoppingRule(Padded):
    """Base class of a `stop_when` or a `prune_when` that has state. One without state can be a plain function.

    It is a frozen dataclass and a pytree, and has `init`, `update`, `check` and `takes_padding` as a transform does.
    For each new token `update` comes first, so `__call__` finds the state that includes that token.

    Example:
        ```python
        class Surprised(decode.StoppingRule):
            most: float

            def init(self, context):
                return jnp.zeros(context.length.shape)

            def update(self, tokens, token_scores, context):
                return context.state - token_scores

            def __call__(self, context):
                return context.state > self.most


        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, prune_when=Surprised(5.0))
        ```
    """

    def __call__(self, context: Context) -> Bool[Array, "batch n"]:
        """Says which hypotheses end with their newest token."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, context)")

    def init(self, context: Context) -> Tree:
        """Returns the state before the first new token: a pytree of arrays shaped `[batch, n, ...]`."""
        return None

    def update(self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context) -> Tree:
        """Returns the state once `tokens` are chosen. `context` ends with them, and holds the state before them."""
        return context.state

    def check(self, setup: Setup) -> None:
        """Runs on the host before anything compiles, and raises if the rule cannot serve this run."""


class Stopping(PyTree):
    """A run's rules, by the name of the argument that brought each."""

    rules: dict[str, Any]

    @classmethod
    def of(cls, **given: object) -> "Stopping":
        for name, rule in given.items():
            if hasattr(rule, "update") and jax.tree_util.all_leaves([rule]):
                raise TypeError(f"{name} has state, so it must be a pytree: subclass decode.StoppingRule")
        return cls({name: traceable(name, rule) for name, rule in given.items() if rule is not None})

    @property
    def takes_padding(self) -> bool:
        return all(map(takes_padding, self.rules.values()))

    def check(self, setup: Setup) -> None:
        for rule in self._with_state.values():
            getattr(rule, "check", lambda setup: None)(setup)

    def init(self, context: Context) -> dict[str, Tree]:
        return {name: initial_state(rule, context) for name, rule in self._with_state.items()}

    def update(self, states: dict[str, Tree], tokens: Array, token_scores: Array, context: Context) -> dict[str, Tree]:
        rules = self._with_state.items()
        return {name: rule.update(tokens, token_scores, context.replace(state=states[name])) for name, rule in rules}

    def verdict(self, name: str, states: dict[str, Tree], context: Context) -> Array | bool:
        if name not in self.rules:
            return False
        verdict = jnp.asarray(self.rules[name](context.replace(state=states.get(name))))
        if verdict.dtype != bool or verdict.shape != context.length.shape:
            raise ValueError(
                f"{name} must return booleans shaped like context.length, {context.length.shape}; "
                f"got {verdict.dtype} of shape {verdict.shape}"
            )
        return verdict

    @property
    def _with_state(self) -> dict[str, Any]:
        return {name: rule for name, rule in self.rules.items() if hasattr(rule, "init") and hasattr(rule, "update")}


def low_confidence(threshold: PerPrompt, window: int, k: int = 20) -> StoppingRule:
    """True once the mean confidence of the last `window` new tokens is under `threshold` (DeepConf; Fu et al. 2025).

    A token's confidence is minus the mean of the model's `k` highest log-probabilities at its position, so it is high
    where the model is sure. The rule is false until there are `window` new tokens.

    Example:
        ```python
        unsure = decode.low_confidence(5.0, window=4)
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, prune_when=unsure)
        print(out.finish_reason == decode.FinishReason.PRUNED)
        ```
    """
    sizes = whole_number("window", window, 1), whole_number("k", k, 1)
    return _LowConfidence(Setting.real("low_confidence's threshold", threshold), *sizes)


class _LowConfidence(StoppingRule):
    threshold: Setting
    window: int = static()
    k: int = static()

    takes_padding = True

    def init(self, context: Context) -> Float[Array, "batch n window"]:
        return jnp.zeros((*context.length.shape, self.window), jnp.float32)

    def update(self, tokens: Array, token_scores: Array, context: Context) -> Float[Array, "batch n window"]:
        assert context.logits is not None
        top, _ = largest(context.logits, min(self.k, context.logits.shape[-1]))
        confidence = log_normalizer(context.logits) - top.mean(axis=-1, keepdims=True)
        return jnp.concatenate([context.state[..., 1:], confidence], axis=-1)

    def __call__(self, context: Context) -> Bool[Array, "batch n"]:
        is_low = context.state.mean(axis=-1) < self.threshold.against(context.length)
        return is_low & (context.num_generated >= self.window)

    def check(self, setup: Setup) -> None:
        self.threshold.check(setup.batch_size)

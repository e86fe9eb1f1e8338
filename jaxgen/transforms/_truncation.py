"""Temperature, and the rules that cut the tail of the distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgen._core.arguments import is_traced, whole_number
from jaxgen._core.buckets import power_of_two
from jaxgen._core.logits import largest, log_normalizer, log_softmax
from jaxgen._core.pytree import expand_to, static
from jaxgen.transforms._base import Logits, Transform
from jaxgen.transforms._builtin import Builtin
from jaxgen.transforms._settings import PerPrompt, Setting
from jaxgen.transforms._thresholds import SHORTLIST, cut_below, floor_by_count, floor_by_mass

_TOP_H_CANDIDATES = 100  # As in transformers.
_XTC_STREAM = 7
_LARGEST_DIRECT_K = 1024  # Past this, selecting the top k costs more than bisecting for the k-th.


def temperature(temperature: PerPrompt) -> Transform:
    """Divides the logits by `temperature` (Ackley et al. 1985). At 0, only the likeliest token is left."""
    return Temperature(Setting.real("temperature", temperature, 0))


class Temperature(Builtin):
    temperature: Setting

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        divisor = self.temperature.against(logits)
        frozen = divisor == 0
        best = jax.lax.cond(
            frozen.any(),
            lambda: jnp.argmax(logits, axis=-1, keepdims=True).astype(jnp.int32),
            lambda: jnp.zeros((*logits.shape[:-1], 1), jnp.int32),
        )
        if (sampled := getattr(context, "sampled", None)) is not None:
            best = sampled[..., None]
        banned = jnp.isneginf(logits) | (frozen & (jnp.arange(logits.shape[-1]) != best))
        # Infinities stay out of the division, whose derivative they would make NaN.
        return jnp.where(banned, -jnp.inf, jnp.where(banned, 0, logits) / jnp.where(frozen, 1, divisor))


def top_k(top_k: PerPrompt, min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the `top_k` likeliest tokens, and any that tie with the last (Fan et al. 2018). 0 keeps all."""
    k, keep = Setting.count("top_k", top_k), _keep(min_tokens_to_keep)
    bound = None if is_traced(k) else power_of_two(int(np.max(k.value, initial=keep)), SHORTLIST)
    return TopK(k, keep, bound if bound and bound <= _LARGEST_DIRECT_K else None)


class TopK(Builtin):
    k: Setting
    keep: int = static()
    bound: int | None = static()

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        k = self.k.against(logits)
        count = jnp.broadcast_to(jnp.clip(k, self.keep, logits.shape[-1]), (*logits.shape[:-1], 1))
        if self.bound is None:
            floor = floor_by_count(logits, count)
        else:
            floor = jnp.take_along_axis(largest(logits, min(self.bound, logits.shape[-1]))[0], count - 1, axis=-1)
        return _with_sampled(jnp.where((k > 0) & (logits < floor), -jnp.inf, logits), logits, context)


class Truncation(Builtin):
    """A rule with one setting that never bans the `keep` likeliest tokens."""

    setting: Setting
    keep: int = static()

    def floor(self, logits: Logits, setting: Array) -> Float[Array, "*rows 1"]:
        raise NotImplementedError

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        floor = self.floor(_float32(logits), self.setting.against(logits))
        return _with_sampled(cut_below(logits, floor, self.keep), logits, context)


def top_p(top_p: PerPrompt, min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the fewest likeliest tokens whose probabilities sum to `top_p` or more (Holtzman et al. 2020).

    Tokens that tie with the last one kept all stay, where transformers splits them. 1 keeps all.
    """
    return TopP(Setting.real("top_p", top_p, 0, 1), _keep(min_tokens_to_keep))


class TopP(Truncation):
    def floor(self, logits: Logits, setting: Array) -> Float[Array, "*rows 1"]:
        floor = floor_by_mass(logits, jnp.exp(log_softmax(logits)), jnp.where(setting < 1, setting, 0))
        return jnp.where(setting < 1, floor, -jnp.inf)


def min_p(min_p: PerPrompt, min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the tokens with `p >= min_p * max(p)` (Nguyen et al. 2024). 0 keeps all."""
    return MinP(Setting.real("min_p", min_p, 0, 1), _keep(min_tokens_to_keep))


class MinP(Truncation):
    def floor(self, logits: Logits, setting: Array) -> Float[Array, "*rows 1"]:
        return logits.max(axis=-1, keepdims=True) + jnp.log(setting)


def epsilon(epsilon: PerPrompt, min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the tokens with `p >= epsilon` (Hewitt et al. 2022). 0 keeps all."""
    return Epsilon(Setting.real("epsilon", epsilon, 0, 1), _keep(min_tokens_to_keep))


class Epsilon(Truncation):
    def floor(self, logits: Logits, setting: Array) -> Float[Array, "*rows 1"]:
        return log_normalizer(logits) + jnp.log(setting)


def eta(epsilon: PerPrompt, min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the tokens with `p >= min(epsilon, sqrt(epsilon) * exp(-H))`, for entropy H (Hewitt et al. 2022)."""
    return Eta(Setting.real("eta's epsilon", epsilon, 0, 1), _keep(min_tokens_to_keep))


class Eta(Truncation):
    def floor(self, logits: Logits, setting: Array) -> Float[Array, "*rows 1"]:
        entropy = _entropy_terms(log_softmax(logits)).sum(axis=-1, keepdims=True)
        return log_normalizer(logits) + jnp.minimum(jnp.log(setting), jnp.log(setting) / 2 - entropy)


def top_h(top_h: PerPrompt, min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the likeliest tokens while their sum of `-p log p` is at most `top_h * H` (Baghaei Potraghloo et al. 2025).

    As in transformers, p and the entropy H are those of the 100 likeliest tokens, renormalised.
    """
    return TopH(Setting.real("top_h", top_h, 0, 1, above=True), _keep(min_tokens_to_keep))


class TopH(Truncation):
    def floor(self, logits: Logits, setting: Array) -> Float[Array, "*rows 1"]:
        top, _ = largest(logits, min(_TOP_H_CANDIDATES, logits.shape[-1]))
        entropy = jnp.cumsum(_entropy_terms(log_softmax(top)), axis=-1)
        return jnp.where(entropy <= setting * entropy[..., -1:], top, jnp.inf).min(axis=-1, keepdims=True)


def top_n_sigma(n: PerPrompt, min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the tokens with `logit >= max - n * sigma` (Tang et al. 2024), whatever the temperature.

    `sigma` is the standard deviation of the logits that are finite.
    """
    return TopNSigma(Setting.real("top_n_sigma", n, 0), _keep(min_tokens_to_keep))


class TopNSigma(Truncation):
    def floor(self, logits: Logits, setting: Array) -> Float[Array, "*rows 1"]:
        top, is_finite = logits.max(axis=-1, keepdims=True), jnp.isfinite(logits)
        count = jnp.maximum(is_finite.sum(axis=-1, keepdims=True), 1)
        mean = jnp.where(is_finite, logits, 0).sum(axis=-1, keepdims=True) / count
        variance = jnp.where(is_finite, jnp.square(logits - mean), 0).sum(axis=-1, keepdims=True) / count
        return top - setting * jnp.sqrt(variance)


def p_less(min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the tokens with `p >= sum(p ** 2)`, the chance that two draws agree (Tan et al. 2025)."""
    return PLess(_keep(min_tokens_to_keep))


class PLess(Builtin):
    keep: int = static()

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        floor = log_normalizer(2 * _float32(logits)) - log_normalizer(_float32(logits))
        return _with_sampled(cut_below(logits, floor, self.keep), logits, context)


def xtc(probability: PerPrompt, threshold: PerPrompt) -> Transform:
    """With `probability`, bans all but the least likely of the tokens with `p >= threshold` (Weidmann 2024).

    This is "Exclude top choices". Tokens that tie with that least likely one stay. It draws from `Context.key`, so the
    run needs a key.
    """
    return Xtc(Setting.real("xtc's probability", probability, 0, 1), Setting.real("xtc's threshold", threshold, 0, 1))


class Xtc(Builtin):
    probability: Setting
    threshold: Setting

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        is_top = (jnp.exp(log_softmax(_float32(logits))) >= self.threshold.against(logits)) & (logits > -jnp.inf)
        least = jnp.where(is_top, logits, jnp.inf).min(axis=-1, keepdims=True)
        applies = self._draws(logits, context) < self.probability.against(logits)
        return _with_sampled(jnp.where(applies & (logits > least), -jnp.inf, logits), logits, context)

    def _draws(self, logits: Logits, context: Any) -> Array | float:
        if (keys := getattr(context, "key", None)) is not None:
            # The other transforms of a chain get the same keys.
            draws = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, _XTC_STREAM)))(keys.ravel())
            return expand_to(draws.reshape(keys.shape), logits.ndim)
        if is_traced(self.probability) or not np.isin(self.probability.value, (0, 1)).all():
            raise ValueError("xtc draws random numbers: pass key=jax.random.key(seed) to the run, or to its context")
        return 0.5


def typical(mass: PerPrompt = 0.9, min_tokens_to_keep: int = 1) -> Transform:
    """Keeps the tokens with the least `|-log p - H|`, for entropy H, until they hold `mass` (Meister et al. 2023).

    `min_tokens_to_keep` counts the most typical tokens, not the likeliest. 1 keeps all.
    """
    return Typical(Setting.real("typical's mass", mass, 0, 1, above=True), _keep(min_tokens_to_keep))


class Typical(Builtin):
    mass: Setting
    keep: int = static()

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        mass, logprobs = self.mass.against(logits), log_softmax(_float32(logits))
        typicality = -jnp.abs(logprobs + _entropy_terms(logprobs).sum(axis=-1, keepdims=True))
        kept = cut_below(typicality, floor_by_mass(typicality, jnp.exp(logprobs), mass), self.keep)
        return _with_sampled(jnp.where((mass < 1) & jnp.isneginf(kept), -jnp.inf, logits), logits, context)


def _with_sampled(cut: Logits, logits: Logits, context: Any) -> Logits:
    """Puts back a token that is known to have been drawn: rounding may have moved the cut past it."""
    if (sampled := getattr(context, "sampled", None)) is None:
        return cut
    return jnp.where(jnp.arange(logits.shape[-1]) == sampled[..., None], logits, cut)


def _entropy_terms(logprobs: Logits) -> Logits:
    return -jnp.exp(logprobs) * jnp.where(jnp.isneginf(logprobs), 0.0, logprobs)


def _float32(logits: Logits) -> Logits:
    return jnp.asarray(logits, jnp.float32)


def _keep(min_tokens_to_keep: int) -> int:
    return whole_number("min_tokens_to_keep", min_tokens_to_keep, 1)

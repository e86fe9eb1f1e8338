"""Rotary position embedding (Su et al. 2021), and the ways of stretching it to longer contexts."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.platforms import by_platform

_Rope: TypeAlias = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotates dimension i of a head with dimension i + `len(frequencies)`. Any that are left over stay as they are.

    Attributes:
        frequencies: The angle per position of each pair.
        scale: Multiplies the dimensions that are rotated.
        reach: The context length that the frequencies were scaled for, or 0 if the RoPE type gives none.
        axes: For coordinates on several axes, the axis that turns each pair.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    reach: int = 0
    axes: tuple[int, ...] = ()

    depends_on_length: ClassVar[bool] = False

    def __call__(
        self,
        x: Float[Array, "*rows heads size"],
        positions: Int[Array, "*rows"],
        lengths: Int[Array, "*#rows"] | int = 0,
    ) -> Float[Array, "*rows heads size"]:
        """In a prefill, `lengths` is the whole prompt's length. LongRoPE and dynamic scaling depend on it."""
        angles = positions[..., None, None] * self._frequencies(jnp.maximum(lengths, positions + 1)[..., None, None])
        return self._turned(x, angles)

    def by_coordinates(
        self, x: Float[Array, "*rows heads size"], coordinates: Int[Array, "*rows axes"]
    ) -> Float[Array, "*rows heads size"]:
        """Coordinates with one axis are the same on all."""
        own = coordinates if coordinates.shape[-1] == 1 else coordinates[..., np.array(self.axes)]
        return self._turned(x, own[..., None, :] * jnp.asarray(self.frequencies, jnp.float32))

    def _turned(self, x: Array, angles: Array) -> Array:
        cos, sin = _stored(jnp.cos(angles) * self.scale), _stored(jnp.sin(angles) * self.scale)
        low, high, rest = jnp.split(x, [len(self.frequencies), 2 * len(self.frequencies)], axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)

    def _frequencies(self, lengths: Array) -> Array:
        return jnp.asarray(self.frequencies, jnp.float32)


def _stored(x: Array) -> Array:
    """Divides by 1, which makes XLA's CPU compiler store x. It would compute a sine again for each head and page."""
    return by_platform(x, cpu=lambda x: x / (1 + jnp.isnan(x)), default=lambda x: x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRotary(Rotary):
    """LongRoPE (Ding et al. 2024): other frequencies for a text of more than `limit` tokens."""

    limit: int
    long_frequencies: tuple[float, ...]

    depends_on_length = True

    def _frequencies(self, lengths: Array) -> Array:
        return jnp.where(
            lengths > self.limit, jnp.asarray(self.long_frequencies, jnp.float32), super()._frequencies(lengths)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicRotary(Rotary):
    """Dynamic NTK scaling: past `limit` tokens the lowest frequency falls as the text grows; the highest stays."""

    limit: int
    factor: float

    depends_on_length = True

    def _frequencies(self, lengths: Array) -> Array:
        stretch = 1 + self.factor * jnp.maximum(lengths - self.limit, 0) / self.limit
        return super()._frequencies(lengths) / stretch ** np.linspace(0, 1, len(self.frequencies), dtype=np.float32)


def rotary_of(config: _Rope, head_size: int, *, partial: bool = False) -> Rotary:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

    Args:
        config: A model's config, with its defaults filled in.
        head_size: The width of a head.
        partial: Whether the architecture can turn only a part of each head.
    """
    own = config["rope_scaling"] or config["rope_parameters"]
    if any(isinstance(value, dict) for value in own.values()):
        raise ValueError(f"rope_parameters for each layer type are not supported in a {config['model_type']} model")
    original = "original_max_position_embeddings"
    rope = {original: config["max_position_embeddings"]}
    for layer in (_part(config, "rope_theta", "partial_rotary_factor"), own, _part(config, original)):
        rope |= {name: _checked(name, value) for name, value in layer.items() if value is not None}
    rope["max_position_embeddings"] = config["max_position_embeddings"]

    kind = str(rope.get("rope_type", rope.get("type", "default")))
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
    size = int(head_size * share)
    if (share != 1 and not partial) or not 0 < size <= head_size:
        raise ValueError(f"partial_rotary_factor={share} is not supported in this {config['model_type']} model")
    if kind not in _TYPES:
        raise ValueError(f"the RoPE type {kind!r} is not supported; these are: {', '.join(_TYPES)}")
    if size % 2 and (size == head_size or kind != "default"):
        raise ValueError(f"RoPE turns pairs of dimensions, and head_dim and partial_rotary_factor leave it {size}")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return _TYPES[kind](1 / np.float32(rope["rope_theta"]) ** exponents, rope)


def rotary_of_kind(config: _Rope, head_size: int, kind: str, older: Mapping[str, tuple[float, _Rope]]) -> Rotary:
    """For a config with one RoPE for each kind of layer. `older` has each kind's base and scaling from other fields."""
    if config["rope_parameters"].keys() - older.keys():
        raise ValueError(f"rope_parameters in config.json must have one entry for each of {', '.join(older)}")
    theta, scaling = older[kind]
    rope = {"rope_theta": theta, **(config["rope_parameters"].get(kind) or {}), **scaling}
    return rotary_of({**config, "rope_scaling": rope}, head_size)


def on_three_axes(rotary: Rotary, config: _Rope, sections: list[int]) -> Rotary:
    """Qwen's M-RoPE: pairs turn by time, height and width in turn, as far as `mrope_section` allows."""
    sections = (config["rope_scaling"] or config["rope_parameters"]).get("mrope_section", sections)
    if not (isinstance(sections, list) and len(sections) == 3 and all(isinstance(size, int) for size in sections)):
        raise ValueError(f"mrope_section in config.json must be three whole numbers, got {sections!r}")
    axes = (pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(len(rotary.frequencies)))
    return dataclasses.replace(independent_of_length(rotary), axes=tuple(axes))


def axial_frequencies(config: _Rope, head_size: int, theta: float) -> tuple[float, ...]:
    """For an image encoder, in which half of each head turns by a patch's row and half by its column."""
    rope = config["rope_parameters"]
    if (kind := rope.get("rope_type", "axial")) not in ("axial", "default") or head_size % 4:
        raise ValueError(f"vision_config needs axial RoPE and heads that 4 divides, got {kind!r} and {head_size}")
    theta = _checked("rope_theta", rope.get("rope_theta", config.get("rope_theta") or theta))  # type: ignore[assignment]
    return _fixed(1 / np.float32(theta) ** (np.arange(0, head_size // 2, 2, dtype=np.float32) / (head_size // 2)))


def independent_of_length(rotary: Rotary) -> Rotary:
    """For a layer whose cache does not keep the text's length."""
    if rotary.depends_on_length:
        raise ValueError("dynamic and longrope, in rope_parameters or rope_scaling, are not supported in this model")
    return rotary


def _part(config: _Rope, *names: str) -> _Rope:
    return {name: config.get(name) for name in names}


def _checked(name: str, value: object) -> object:
    numbers = value if isinstance(value, list) and name in ("short_factor", "long_factor") else [value]
    is_positive = name.endswith(("factor", "theta", "embeddings"))
    if (is_positive or name.startswith(("beta_", "mscale"))) and not all(
        isinstance(x, int | float) and math.isfinite(x) and (x > 0 or not is_positive) for x in numbers
    ):
        raise ValueError(f"{name} in config.json must be a number above 0, got {value!r}")
    return value


def _fixed(frequencies: np.ndarray) -> tuple[float, ...]:
    return tuple(frequencies.tolist())


def _blended(frequencies: np.ndarray, kept: np.ndarray, factor: float) -> tuple[float, ...]:
    """Keeps a frequency where `kept` >= 1, divides it by `factor` where `kept` <= 0, and interpolates between."""
    kept = np.clip(kept, 0, 1)
    return _fixed(frequencies * (kept + (1 - kept) / factor))


def _llama3(frequencies: np.ndarray, rope: _Rope) -> Rotary:
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return Rotary(_blended(frequencies, (turns - low) / (high - low), rope["factor"]))


def _yarn(frequencies: np.ndarray, rope: _Rope) -> Rotary:
    """YaRN (Peng et al. 2023)."""
    original, pairs = rope["original_max_position_embeddings"], len(frequencies)
    factor = rope.get("factor", rope["max_position_embeddings"] / original)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * math.tau), rope["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast, slow = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - fast) / (slow - fast or 0.001)
    weights = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
    scale = gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1)
    return Rotary(_blended(frequencies, kept, factor), rope.get("attention_factor", scale), int(original * factor))


def _longrope(frequencies: np.ndarray, rope: _Rope) -> Rotary:
    def divided(name: str) -> tuple[float, ...]:
        if np.shape(rope[name]) != frequencies.shape:
            raise ValueError(f"{name} in config.json must be a list of {len(frequencies)} numbers, got {rope[name]}")
        return _fixed(frequencies / np.float32(rope[name]))

    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor", rope["max_position_embeddings"] / original)
    scale = rope.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
    return LongRotary(divided("short_factor"), scale, limit=int(original), long_frequencies=divided("long_factor"))


def _dynamic(frequencies: np.ndarray, rope: _Rope) -> Rotary:
    limit, factor = rope["max_position_embeddings"], rope["factor"]
    return DynamicRotary(_fixed(frequencies), reach=int(limit * factor), limit=limit, factor=factor)


def _proportional(frequencies: np.ndarray, rope: _Rope) -> Rotary:
    """Only the fastest pairs turn, at the frequencies that they have in a whole head."""
    turning = np.arange(len(frequencies)) < int(rope.get("partial_rotary_factor", 1) * len(frequencies))
    return Rotary(_fixed(frequencies * turning / rope.get("factor", 1)))


_TYPES: dict[str, Callable[[np.ndarray, _Rope], Rotary]] = {
    "default": lambda frequencies, rope: Rotary(_fixed(frequencies)),
    "dynamic": _dynamic,
    "linear": lambda frequencies, rope: Rotary(_fixed(frequencies / rope["factor"])),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}

"""What the loader needs to know about an architecture."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jaxgen.models._layers import Embedding
from jaxgen.models._transformer import Transformer

Config: TypeAlias = Mapping[str, Any]

HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One family of checkpoints.

    Attributes:
        build: Makes the blueprint from the config and the optional tensors that the checkpoint has.
        sizes: The fields that a config must have, all whole numbers.
        defaults: What transformers assumes for the fields that a config may leave out. A value must have its
            default's type, and `None` stands for a whole number.
        prefix: What the checkpoint of a bare model leaves off its names.
        tied: The embedding's name, then the names that are usually copies of it. A copy that differs is optional.
        optional: Other tensors that a checkpoint may lack.
        ignored: A regular expression for the ends of the names of buffers that are not weights.
    """

    build: Callable[[Config, frozenset[str]], Transformer]
    sizes: tuple[str, ...]
    defaults: Config
    prefix: str
    tied: Callable[[Config], tuple[str, ...]]
    optional: tuple[str, ...] = ()
    ignored: str | None = None


def head_size(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"config.json has {heads} attention heads, which do not divide the width, {width}")
    return width // heads


def output_head(config: Config, optional: frozenset[str], vocab: int, width: int) -> Embedding | None:
    """The output projection, unless the embedding serves as it."""
    return Embedding("lm_head", vocab, width) if HEAD in optional or not config["tie_word_embeddings"] else None

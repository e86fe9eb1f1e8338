"""What the loader needs to know about an architecture."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jaxgen.models._layers import Embedding
from jaxgen.models._transformer import Transformer

Config: TypeAlias = Mapping[str, Any]

HEAD = "lm_head.weight"
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One family of checkpoints.

    Attributes:
        build: Makes the blueprint from the config and the optional tensors that the checkpoint has.
        sizes: The fields that a config must have, all whole numbers.
        defaults: What transformers assumes for the fields that a config may leave out. A value must have its
            default's type, and `None` stands for a whole number.
        prefix: What the checkpoint of a bare model leaves off its names.
        tied: The embedding's name, then the names that are usually copies of it, the head last. One that differs is
            optional.
        optional: Other tensors that a checkpoint may lack.
        ignored: A regular expression for the ends of the names of buffers that are not weights.
        renames: Regular expressions for other spellings of the start of a name, each with ours.
        aliases: Other names of config fields, each with ours. As in transformers, the alias wins.
        refused: Switches that would make it a model that we do not have.
    """

    build: Callable[[Config, frozenset[str]], Transformer]
    sizes: tuple[str, ...]
    defaults: Config
    prefix: str
    tied: Callable[[Config], tuple[str, ...]]
    optional: tuple[str, ...] = ()
    ignored: str | None = None
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    refused: tuple[str, ...] = ()

    def renamed(self, key: str) -> str:
        """Our name for a checkpoint's tensor."""
        for pattern, ours in self.renames.items():
            key = re.sub(f"^{pattern}", ours, key)
        return key


def head_size(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"config.json has {heads} attention heads, which do not divide the width, {width}")
    return width // heads


def output_head(
    config: Config, optional: frozenset[str], vocab: int, width: int, name: str = "lm_head"
) -> Embedding | None:
    """The output projection, unless the embedding serves as it."""
    is_own = f"{name}.weight" in optional or not config["tie_word_embeddings"]
    return Embedding(name, vocab, width) if is_own else None


def layer_types(config: Config, usual: Callable[[int], str], allowed: tuple[str, ...] = (FULL, SLIDING)) -> list[str]:
    """Each layer's kind of attention: what the config lists, or else what `usual` gives for the layer's index."""
    layers = config["num_hidden_layers"]
    kinds = config["layer_types"] or [usual(index) for index in range(layers)]
    if len(kinds) != layers or any(kind not in allowed for kind in kinds):
        raise ValueError(f"layer_types must be {' or '.join(allowed)} for {layers} layers, got {kinds}")
    return kinds

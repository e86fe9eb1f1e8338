"""What the loader needs to know about an architecture."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from jaxgen.models._layers.basic import Embedding
from jaxgen.models._layers.transformer import TEXT_PREFIX, Transformer
from jaxgen.models._layers.vision.encoder import ImageEncoder

Config: TypeAlias = Mapping[str, Any]

HEAD = "lm_head.weight"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

# Where Gemma 3 and Mistral 3 keep their text model, and what else they hold.
LLAVA_RENAMES = {r"(model\.)?language_model\.lm_head": "lm_head", r"(model\.)?language_model\.(model\.)?": "model."}
LLAVA_IGNORED = r"(vision_tower|multi_modal_projector)\..*"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One family of checkpoints.

    Attributes:
        build: Makes the blueprint (the model with a `Stored` in place of each weight) from the config and the optional
            tensors that the checkpoint has.
        sizes: The fields that a config must have, all whole numbers.
        defaults: What transformers assumes for the fields that a config may leave out. A value must have its
            default's type, and `None` stands for a whole number.
        prefix: The start of the tensor names that a checkpoint of the base model, with no head, leaves out.
        tied: The embedding's name, then the tensors that are usually tied to it, the head last. One whose values
            differ from the embedding's is loaded as an optional tensor.
        optional: Other tensors that a checkpoint may lack.
        ignored: A regular expression for the ends of the names that are not loaded, such as buffers, in our spelling.
        needed: A regular expression for whole names to which `ignored` does not apply.
        spare: The starts of the names that a checkpoint of this config may hold, and that are not loaded either.
        renames: Maps a regular expression for another spelling of a name's start to our spelling.
        stacked_experts: Maps the name of a tensor that holds all of a layer's experts, as transformers 5 can save them,
            to the modules of one expert whose rows it holds, in order. A name with a dot is a module's tensor other
            than its weight.
        saves_stacked: Whether transformers reads this family's experts only from such tensors.
        transposes_experts: Whether such a tensor may have its last two axes swapped.
        constants: Tensors whose values follow from the config. They are checked on loading, and written on saving.
        aliases: Maps another name of a config field to ours. As in transformers, the alias wins.
        refused: Config fields that are not supported, and must be off.
        varies_by_layer: Whether `build` reads `per_layer_config`, which is otherwise refused.
        token_head: The name that transformers gives a token classification head.
        opens_multimodal: Whether transformers' text-only class also opens the family's multimodal checkpoints.
    """

    build: Callable[[Config, frozenset[str]], Transformer]
    sizes: tuple[str, ...]
    defaults: Config
    prefix: str
    tied: Callable[[Config], tuple[str, ...]]
    optional: tuple[str, ...] = ()
    ignored: str | None = None
    needed: str | None = None
    spare: Callable[[Config], Iterable[str]] = lambda config: ()
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    stacked_experts: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    saves_stacked: bool = False
    transposes_experts: bool = False
    constants: Callable[[Config], Mapping[str, np.ndarray]] = lambda config: {}
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    refused: tuple[str, ...] = ()
    varies_by_layer: bool = False
    token_head: str = "score"
    opens_multimodal: bool = False

    def descendant(
        self, build: Callable[[Config, frozenset[str]], Transformer], defaults: Config, **changes: Any
    ) -> Self:
        """An architecture with these defaults added, and any other attributes replaced."""
        return dataclasses.replace(self, build=build, defaults={**self.defaults, **defaults}, **changes)

    def renamed(self, key: str) -> str:
        """Our name for a checkpoint's tensor."""
        for pattern, ours in self.renames.items():
            key = re.sub(f"^{pattern}", ours, key)
        return key

    def stacked_tensors(self, name: str) -> list[str]:
        """For a tensor of stacked experts: those of one expert that it holds, with `{}` for its number. Else none."""
        owner, _, last = name.rpartition(".")
        held = self.stacked_experts.get(last, ()) if owner.endswith(".experts") else ()
        return [f"{owner}.{{}}.{each}{'' if '.' in each else '.weight'}" for each in held]

    def ignores(self, key: str) -> bool:
        """Whether a checkpoint's tensor is one that is never loaded."""
        name = self.renamed(key)
        is_needed = self.needed and re.fullmatch(self.needed, name)
        return bool(self.ignored and re.search(f"(?:{self.ignored})$", name) and not is_needed)


@dataclasses.dataclass(frozen=True)
class Vision:
    """A family's image encoder.

    Attributes:
        build: Makes its blueprint from its config, the text model's config, and the text model, which it may adapt.
        defaults: As for `Architecture`, for `vision_config`.
        outer: The same for fields of the whole config, which are added to the encoder's.
        tensors: A regular expression for the starts of its tensors' names, in our spelling.
        aliases: As for `Architecture`.
        renames: As for `Architecture`.
        unused: A regular expression for those of its tensors that are never loaded.
        when_saved: Changes a whole config so that it describes only what has been loaded.
    """

    build: Callable[[Config, Config, Transformer], ImageEncoder]
    defaults: Config
    outer: Config
    tensors: str
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unused: str = "(?!)"
    when_saved: Callable[[Config], Config] = lambda config: config


@dataclasses.dataclass(frozen=True)
class Multimodal:
    """A family of checkpoints that hold a text model, and more.

    Attributes:
        text_config: From the whole config to the text model's.
        vision: Its image encoder, if that can be loaded.
        text_prefix: Where transformers' class has the text model.
        changes: To the attributes of the text model's architecture, for reading and writing such a checkpoint.
    """

    text_config: Callable[[Config], Config]
    vision: Vision | None = None
    text_prefix: str = TEXT_PREFIX
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def around(self, text: Architecture, *, with_vision: bool) -> Architecture:
        """The text model's architecture, as it reads this family's checkpoints."""
        text = dataclasses.replace(text, **self.changes)
        if (vision := self.vision) is None:
            return text
        encoder = rf"(model\.)?({vision.tensors})\..*"
        ignored = f"{text.ignored or '(?!)'}|^{encoder}"
        # With the encoder loaded, a tensor of its own that is left over shows that the config is wrong.
        needed = f"(?!{vision.unused}){encoder}" if with_vision else None
        return dataclasses.replace(text, ignored=ignored, needed=needed, renames={**text.renames, **vision.renames})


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


def layer_type(
    config: Config, index: int, usual: str, allowed: tuple[str, ...] = (FULL, SLIDING), field: str = "layer_types"
) -> str:
    """A layer's kind: what the config lists, or else the usual one."""
    if not (kinds := config[field]):
        return usual
    if len(kinds) != (layers := config["num_hidden_layers"]) or kinds[index] not in allowed:
        raise ValueError(f"{field} must be {' or '.join(allowed)} for {layers} layers, got {kinds}")
    return kinds[index]


def text_config(config: Config, model_type: str, *, tied: bool) -> Config:
    """The config of the text model in a multimodal checkpoint. `tied` is the default of its `tie_word_embeddings`."""
    if not isinstance(inner := config.get("text_config"), dict):
        raise ValueError(f"config.json lacks text_config, which a {config['model_type']} model needs")
    shared = "_token_id", "dtype", "quantization_config", "transformers_weights"
    outer = {name: value for name, value in config.items() if name.endswith(shared) and value is not None}
    is_tied = config.get("tie_word_embeddings", tied) or inner.get("tie_word_embeddings", False)
    return {**inner, **outer, "model_type": model_type, "tie_word_embeddings": is_tied}

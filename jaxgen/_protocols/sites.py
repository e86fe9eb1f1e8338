"""The names of sites, and the check that a model has those that a call asks for."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxgen._core.arguments import whole_number
from jaxgen._protocols.model import Model
from jaxgen._protocols.visit import SiteShapes

ENCODER = "encoder."
"""What the name of an encoder's site starts with."""


class Site(NamedTuple):
    """A site in some blocks of one stack.

    Attributes:
        name: As its blocks know it.
        in_encoder: Whether they are the encoder's.
        blocks: How many that stack has.
        layers: Those that were asked for, counted from 0.
        shapes: The shape of one token's value in each of them.
    """

    name: str
    in_encoder: bool
    blocks: int
    layers: tuple[int, ...]
    shapes: tuple[tuple[int | None, ...], ...]

    @property
    def is_pattern(self) -> bool:
        return self.name.endswith("pattern")

    def stacked_shape(self, need: str) -> tuple[int | None, ...]:
        """The shape of one token's values in all the layers."""
        if len(set(self.shapes)) > 1:
            shapes = dict(zip(self.layers, self.shapes, strict=True))
            raise ValueError(f"{need} needs one shape at {self.name!r}, and the blocks have {shapes}; list some layers")
        return len(self.layers), *self.shapes[0]


def decoder_sites(model: Model) -> Sequence[SiteShapes]:
    """The sites that a model declares, or else those that its `call_layers` gives it."""
    if model.site_shapes is not None:
        return model.site_shapes
    widths = model.hidden_state_widths or ()
    return [{"input": (width,), "block": (width,)} for width in widths[:-1]]


def checked_site(model: Model, need: str, site: object, layers: object = None) -> Site:
    """`need` is what asks for it. `layers` are indices of blocks, by default all."""
    if not isinstance(site, str):
        raise TypeError(f"{need} takes the name of a site, such as 'heads'; got {site!r}")
    stacks = {"": decoder_sites(model), ENCODER: model.encoder_site_shapes or ()}
    if not (names := sorted({start + name for start, blocks in stacks.items() for own in blocks for name in own})):
        raise TypeError(
            f"{need} needs the model's layers, and {type(model).__name__} offers none: it defines neither call_sites "
            "and site_shapes, nor call_layers and hidden_state_widths"
        )
    if site not in names:
        raise ValueError(f"{need} asks for the site {site!r}; this model's are {', '.join(names)}")
    name, blocks = site.removeprefix(ENCODER), stacks[ENCODER * site.startswith(ENCODER)]
    asked = _checked_layers(need, site, layers, len(blocks))
    if lacking := [layer for layer in asked if name not in blocks[layer]]:
        having = [layer for layer, own in enumerate(blocks) if name in own]
        raise ValueError(
            f"{need} asks for {site!r}, and block {lacking[0]} has no such site, only {', '.join(blocks[lacking[0]])}; "
            f"list layers among {having}"
        )
    return Site(name, name != site, len(blocks), asked, tuple(tuple(blocks[layer][name]) for layer in asked))


def _checked_layers(need: str, site: str, layers: object, count: int) -> tuple[int, ...]:
    if layers is None:
        return tuple(range(count))
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"{need} takes a list of layers, got {layers!r}")
    if not (numbers := [whole_number(f"each layer for {need}", layer, -(2**31)) for layer in layers]):
        raise ValueError(f"{need} needs at least one layer")
    if missing := [layer for layer in numbers if not -count <= layer < count]:
        raise ValueError(f"{need} asks for {site!r} in block {missing[0]}; the blocks are 0 to {count - 1}")
    return tuple(layer % count for layer in numbers)


def check_prompt_count(model: Model, prompts: int | None) -> None:
    """`prompts` is `None` where they are regrouped."""
    if (count := model.prompt_count) is None or count == prompts:
        return
    holds = f"the model holds values for each of {count} prompts, as from intervene(rows=)"
    if prompts is None:
        raise ValueError(
            f"{holds}, and an engine, generate_many and a Pipeline regroup their prompts: give it one row, or call "
            "decode.generate"
        )
    raise ValueError(f"{holds}, and this call has {prompts}: give it one row, or one for each")

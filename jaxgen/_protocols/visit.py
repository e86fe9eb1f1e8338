"""How named values inside a block are read and replaced."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
from jaxtyping import Array

from jaxgen._core.arguments import is_traced
from jaxgen._core.pytree import PyTree, static

Edit: TypeAlias = Callable[[Array, Any], Array]
"""From a value and its block's index to what replaces it. Those that jaxgen makes are pytrees."""

SiteShapes: TypeAlias = Mapping[str, tuple[int | None, ...]]
"""The sites of one block, each with the shape of its value for one token."""


class _Replacement(PyTree):
    site: str = static()
    edit: Edit


class AttentionRule(PyTree):
    """The functions that `with_attention` or `with_eviction` was given."""

    mask: Callable[..., Array] | None = None
    score: Callable[..., Array] | None = None
    importance: Callable[..., Array] | None = None


class Visit(PyTree):
    """What a call wants of one block's sites. jaxgen makes one for each block, and hands them to `Model.call_sites`.

    The block passes each value that it offers through `visit(site, value)`, and goes on with the result. At a site
    that nobody has asked for, that does nothing.

    Attributes:
        found: The values that have been read, by site. A visit is a pytree, so it can be an argument of `jax.jit` or
            `jax.checkpoint`. That function then gets a copy: return the copy's `found`, and update this one with it.
        attention_rules: What the caches' `attend` must change, for `with_attention` and `with_eviction`.

    Example:
        ```python
        def feed_forward(x, up, down, visit):
            return visit("feed_forward", visit("neurons", jax.nn.relu(x @ up)) @ down)
        ```
    """

    found: dict[str, Array]
    _layer: Any = 0
    _replacements: tuple[_Replacement, ...] = ()
    _reads: tuple[tuple[str, int], ...] = static(default=())  # Each site, and its number of keys if it is a pattern.
    attention_rules: tuple[AttentionRule, ...] = ()

    def __call__(self, site: str, value: Array) -> Array:
        """Offers a `[batch, n, new, ...]` value, and returns what is to take its place."""
        value = self._replaced(site, value)
        if site in dict(self._reads):
            self.found[site] = value
        return value

    def keys_wanted(self, site: str) -> int:
        """How many keys are wanted of an attention pattern, from position 0 on. If 0, it need not be computed."""
        return dict(self._reads).get(site, 0)

    def _replaced(self, site: str, value: Array) -> Array:
        for replacement in self._replacements:
            value = replacement.edit(value, self._layer) if replacement.site == site else value
        return value

    def _replacing_first(self, site: str, edit: Edit) -> Self:
        """With one more replacement, before the others. What it reads still goes into this visit's `found`."""
        return self.replace(_replacements=(_Replacement(site, edit), *self._replacements))


NO_VISIT = Visit({})


def visits_for(blocks: int, reads: Mapping[str, Collection[int]], keys: Mapping[str, int] | None = None) -> list[Visit]:
    """Visits that read each site in the listed blocks. `keys` has the number of keys for each pattern among them."""
    return [
        Visit({}, layer, (), tuple((site, (keys or {}).get(site, 0)) for site in sorted(reads) if layer in reads[site]))
        for layer in range(blocks)
    ]


def replacing(visits: Sequence[Visit], site: str, edit: Edit, layers: Collection[int]) -> list[Visit]:
    """The visits, with `edit` applied at a site of some blocks before anything else is."""
    return [visit._replacing_first(site, edit) if at in layers else visit for at, visit in enumerate(visits)]


def without_sites(visit: Visit, *sites: str) -> Visit | None:
    """A new visit for all that is wanted at the other sites, or `None` if nothing is."""
    replacements = tuple(each for each in visit._replacements if each.site not in sites)
    reads = tuple(read for read in visit._reads if read[0] not in sites)
    is_wanted = replacements or reads or visit.attention_rules
    return visit.replace(found={}, _replacements=replacements, _reads=reads) if is_wanted else None


def found_at(visits: Sequence[Visit], site: str, layer: int) -> Array:
    if site not in visits[layer].found:
        raise ValueError(f"the model's block {layer} did not pass the site {site!r} to its visit")
    return visits[layer].found[site]


def visit_block_output(visits: Sequence[Visit], x: Array, layer: Any) -> Array:
    """The `edit` that makes `call_layers` serve visits. A model that scans its blocks has a traced index."""
    if not is_traced(layer):
        return visits[layer]("block", x)
    return jax.lax.switch(layer, [lambda x, visit=visit: visit._replaced("block", x) for visit in visits], x)

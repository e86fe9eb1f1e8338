"""The base of models that change another by adding to the visits of its blocks."""

from collections.abc import Sequence

from jaxtyping import Array

from jaxgen._core.programs import is_transformed
from jaxgen._core.types import OwnCache, Tree
from jaxgen._protocols.cache import Cache
from jaxgen._protocols.images import Fed
from jaxgen._protocols.sites import decoder_sites
from jaxgen._protocols.visit import Visit, visits_for
from jaxgen._protocols.wrapper import ModelWrapper


class Visiting(ModelWrapper):
    """A subclass defines `added_to`."""

    hidden_state_widths = property(lambda self: self.model.hidden_state_widths)
    site_shapes = property(lambda self: self.model.site_shapes)
    encoder_site_shapes = property(lambda self: self.model.encoder_site_shapes)
    image_token_id = property(lambda self: self.model.image_token_id)
    resizable_cache = property(lambda self: self.model.resizable_cache)

    def added_to(self, visits: Sequence[Visit], positions: Array) -> Sequence[Visit]:
        """The visits of the decoder's blocks, with this model's change."""
        raise NotImplementedError

    def embeddings_for(self, tokens: Array) -> Array:
        return self.model.embeddings_for(tokens)

    def __call__(self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache) -> tuple[Array, Cache]:
        return self.call_sites(tokens, positions, mask, cache, visits_for(len(decoder_sites(self)), {}))

    def call_compiled(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, *, hidden: bool
    ) -> tuple[Tree, Cache]:
        return self.call_sites_compiled(tokens, positions, mask, cache, visits_for(len(decoder_sites(self)), {}))

    def call_sites(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, visits: Sequence[Visit]
    ) -> tuple[Tree, Cache]:
        return self.model.call_sites(tokens, positions, mask, cache, self.added_to(visits, positions))

    def call_sites_compiled(
        self, tokens: Fed, positions: Array, mask: Array, cache: OwnCache, visits: Sequence[Visit]
    ) -> tuple[Tree, Cache]:
        if is_transformed():  # A function may close over what is differentiated, whose gradient needs the old cache.
            return self.call_sites(tokens, positions, mask, cache, visits)
        return self.model.call_sites_compiled(tokens, positions, mask, cache, self.added_to(visits, positions))

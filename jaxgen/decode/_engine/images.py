"""Images in the engine: how pages tell them apart, and their vectors while they are prefilled."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgen._protocols.images import ImageVectors
from jaxgen._protocols.model import Model
from jaxgen.decode._prefilling.images import encoded
from jaxgen.decode._request.images import Images

_PLACES = 2**32
"""In a sequence's tokens, the vector at `place` of an image is `-2 - digest * _PLACES - place`. So the prefix cache
needs to know nothing of images, and two of them under the same ids share no page.
"""


def by_digest(images: Images | None) -> dict[int, Mapping[str, Any]]:
    if images is None or images.digests is None:
        return {}
    return {int.from_bytes(digest.tobytes()): x for digest, x in zip(images.digests, images.distinct, strict=True)}


def with_image_keys(ids: list[int], start: int, images: Images | None, token: int | None) -> list[int]:
    """The ids, with a number of its own for each image token from `start` on."""
    if images is None or images.counts is None:
        return ids
    digests, counts = list(by_digest(images)), images.counts
    keys = (-2 - digests[at] * _PLACES - place for at in images.order for place in range(counts[at]))
    return ids[:start] + [next(keys) if each == token else each for each in ids[start:]]


def without_image_keys(tokens: list[int], token: int | None) -> list[int]:
    return tokens if token is None else [token if each < -1 else each for each in tokens]


class EncodedImages:
    """An image is encoded when a pass first needs it, so one whose pages are found is not encoded at all."""

    def __init__(self) -> None:
        self._known: dict[int, ImageVectors] = {}

    def keep_only(self, digests: Iterable[int]) -> None:
        self._known = {digest: self._known[digest] for digest in self._known.keys() & digests}

    def ahead(self, model: Model, images: Mapping[int, Any], token: int) -> int:
        """How many later tokens must be fed together with this one."""
        if token >= -1:
            return 0
        digest, place = divmod(-2 - token, _PLACES)
        ahead = self._vectors(model, images, digest).ahead
        return 0 if ahead is None else int(ahead[place])

    def among(self, model: Model, images: Mapping[int, Any], tokens: list[int], width: int) -> ImageVectors | None:
        """The vectors for these tokens, padded to `width`; `None` if all are text."""
        places = {at: divmod(-2 - token, _PLACES) for at, token in enumerate(tokens) if token < -1}
        if not places:
            return None
        used = {digest: self._vectors(model, images, digest) for digest, _ in places.values()}

        def gathered(*fields: np.ndarray) -> np.ndarray:
            of_image = dict(zip(used, fields, strict=True))
            result = np.zeros((width, *fields[0].shape[1:]), fields[0].dtype)
            for at, (digest, place) in places.items():
                result[at] = of_image[digest][place]
            return result

        return jax.tree.map(gathered, *used.values())

    def _vectors(self, model: Model, images: Mapping[int, Any], digest: int) -> ImageVectors:
        if digest not in self._known:
            padded = encoded(model, images[digest])
            self._known[digest] = jax.tree.map(lambda field: field[padded.mask], padded)
        return self._known[digest]

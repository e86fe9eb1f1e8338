"""A call's `images=`, checked against its tokens on the host."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxgen._core.arguments import is_traced
from jaxgen._core.pytree import PyTree, static
from jaxgen._core.types import Tensor
from jaxgen._protocols.model import Model
from jaxgen.decode._request.tokens import Tokens


class Images(PyTree):
    """The images of a batch. Their vectors take the places of its image tokens in turn, row after row.

    Attributes:
        distinct: What `Model.encode_images` is called with. Where the pixels are known, each is one image.
        order: For each image of the batch, its index in `distinct`.
        counts: The tokens of each distinct image, if the pixels are known.
        digests: The bytes of a hash of each, likewise.
    """

    distinct: Sequence[Mapping[str, Any]]
    order: tuple[int, ...] = static()
    counts: tuple[int, ...] | None = static(default=None)
    digests: Tensor | None = None

    @classmethod
    def parse(cls, model: Model, images: object, prompt: Tokens) -> Self | None:
        """`None` if there is no image. With `images={}`, image tokens are fed as any others."""
        token = model.image_token_id
        if isinstance(images, cls):
            return images
        if images is None:
            if token is not None and not is_traced(prompt) and (prompt.mask & (prompt.ids == token)).any():
                raise ValueError(f"input_ids holds the image token {token}: pass the processor's arrays as images=")
            return None
        given = [arrays for arrays in map(_arrays, images if isinstance(images, Sequence) else [images]) if arrays]
        if not given:
            return None
        if token is None:
            raise ValueError("this model takes no images: load it with vision=True, or give it an image_token_id")
        if is_traced(given):
            return cls(given, tuple(range(len(given))))
        parts = [part for arrays in given for part in model.split_images(arrays)]
        _check_tokens(prompt, token, [count for _, count in parts])
        hashes = [_digest(image) for image, _ in parts]
        distinct = dict(zip(hashes, parts, strict=True))
        order = tuple(map(list(distinct).index, hashes))
        digests = np.frombuffer(b"".join(distinct), np.uint8).reshape(-1, 32)
        arrays, counts = [image for image, _ in distinct.values()], tuple(count for _, count in distinct.values())
        return cls(arrays, order, counts, digests) if parts else None


def _arrays(images: object) -> dict[str, Any]:
    if not isinstance(images, Mapping):
        kind = type(images).__name__
        raise TypeError(f"images must be the dict that the model's processor returns, or a list of those; got {kind}")
    if own := images.keys() & {"input_ids", "attention_mask"}:
        raise ValueError(f"images has {own.pop()}, which is an argument of its own")

    def array(value: Any) -> Any:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() else value).numpy()
        # A copy, since an engine reads it later, when the caller may have changed it.
        return value if is_traced(value) else np.array(value)

    # The tokens' types say only where the image tokens are.
    return {name: array(x) for name, x in images.items() if x is not None and not name.endswith("token_type_ids")}


def _digest(image: Mapping[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(image.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.digest()


def _check_tokens(prompt: Tokens, token: int, counts: list[int]) -> None:
    if is_traced(prompt):
        return
    is_image = prompt.mask & (prompt.ids == token)
    if is_image.sum() != sum(counts):
        raise ValueError(
            f"input_ids holds {is_image.sum()} image tokens (id {token}), and the images have {sum(counts)}: "
            "take both from one call of the processor, and do not truncate the text"
        )
    if not np.isin(is_image.sum(axis=1).cumsum(), np.cumsum([0, *counts])).all():
        raise ValueError("an image's tokens begin in one row of input_ids and end in the next")
    is_last = prompt.mask & (prompt.mask[:, ::-1].cumsum(axis=1)[:, ::-1] == 1)
    if (ends := (is_image & is_last).any(axis=1)).any():
        raise ValueError(f"row {ends.argmax()} of input_ids ends with an image token, and must end with text")

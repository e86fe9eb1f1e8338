"""The images in a chat: how they are read, and what the model's processor makes of them."""

import base64
import contextlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from jaxgen.text._tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 2**25
"""In all the `data:` URLs of a chat. A small file can hold a huge image, and such URLs come from clients."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class Prepared(NamedTuple):
    """What a processor makes of one image: the text that takes the place of its mark, and its arrays."""

    text: str
    arrays: dict[str, Any]


class Picture:
    """An image that has been read. It never changes, so the turns of an episode prepare it only once."""

    def __init__(self, image: "Image") -> None:
        self.image = image
        self._prepared: tuple[Any, Prepared] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def prepared(self, tokenizer: Tokenizer, mark: str) -> Prepared:
        if self._prepared is None or self._prepared[0] is not tokenizer.processor:
            options = {"add_special_tokens": False, "return_tensors": "np"}
            arrays = dict(tokenizer.processor(text=[mark], images=[[self.image]], **options))
            text = tokenizer.decode(arrays.pop("input_ids")[0].tolist())
            arrays.pop("attention_mask", None)
            self._prepared = tokenizer.processor, Prepared(text, arrays)
        return self._prepared[1]


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def image_parts(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    contents = (message.get("content") for message in messages)
    return [part for content in contents if isinstance(content, list | tuple) for part in content if is_image(part)]


def with_images(messages: Sequence[Mapping[str, Any]], images: Sequence[object]) -> list[Mapping[str, Any]]:
    """The messages, with these in place of their images."""
    each = iter(images)

    def replaced(message: Mapping[str, Any]) -> Mapping[str, Any]:
        parts = [{"type": "image", "image": next(each)} if is_image(part) else part for part in message["content"]]
        return {**message, "content": parts}

    return [replaced(message) if image_parts([message]) else message for message in messages]


def with_pictures(messages: Sequence[Mapping[str, Any]], tokenizer: Tokenizer) -> list[Mapping[str, Any]]:
    """The messages with each image read. The sizes of all are checked before any is decoded."""
    if not (sources := list(map(_source, image_parts(messages)))):
        return list(messages)
    if tokenizer.processor is None:
        raise ValueError("it has an image, and the model was loaded without vision=True (--vision)")
    from PIL import ImageOps

    with _reading(), contextlib.ExitStack() as files:
        opened = [_opened(source, files) for source in sources]
        sent = [image for image, source in zip(opened, sources, strict=True) if _is_data(source)]
        if (pixels := sum(image.width * image.height for image in sent)) > MOST_PIXELS:
            raise ValueError(f"its images have {pixels:,} pixels, and the limit is {MOST_PIXELS:,}")
        # As transformers reads an image: upright, and without its alpha channel or its palette.
        read = [x if isinstance(x, Picture) else Picture(ImageOps.exif_transpose(x).convert("RGB")) for x in opened]
    return with_images(messages, read)


def _source(part: Mapping[str, Any]) -> Any:
    if part["type"] == "image":
        if (source := next((part[key] for key in ("image", "path", "url") if key in part), None)) is None:
            raise ValueError('an image of a message must be {"type": "image", "image": ...}')
        return source
    url = part["image_url"].get("url") if isinstance(part.get("image_url"), Mapping) else part.get("image_url")
    if not _is_data(url):
        raise ValueError(f"an image_url must be a data: URL, since jaxgen fetches nothing; got {url!r:.60}")
    return url


def _is_data(source: object) -> bool:
    return isinstance(source, str) and source.startswith("data:")


def _opened(source: Any, files: contextlib.ExitStack) -> Any:
    """An image of which only the header has been read, or a `Picture`."""
    from PIL import Image

    if isinstance(source, Picture | Image.Image):
        return source
    if _is_data(source):
        header, _, data = source.partition(",")
        if not header.endswith(";base64"):
            raise ValueError("the data: URL of an image must be in base64")
        return Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS)
    if isinstance(source, str | os.PathLike):
        if str(source).startswith(("http://", "https://")):
            raise ValueError(f"jaxgen fetches nothing: download the image {source!r:.100}, and pass its path")
        return files.enter_context(Image.open(os.path.expanduser(source)))
    array = np.asarray(source)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(
            "an image must be a PIL image, a path, or a uint8 array of [height, width] or [height, width, 3 or 4]; "
            f"got {array.dtype} of shape {array.shape}"
        )
    return Image.fromarray(array)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except Image.UnidentifiedImageError:
        raise ValueError(f"an image is in no known format; a data: URL may hold {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:  # Pillow raises the second for broken files.
        raise ValueError(f"an image cannot be read: {error}") from error

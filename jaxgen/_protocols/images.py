"""How a model gets images: as vectors among its tokens."""

from typing import Any, TypeAlias

from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.pytree import PyTree


class ImageVectors(PyTree):
    """What takes the place of image tokens. `Model.encode_images` returns it, with one axis of tokens.

    Attributes:
        vectors: They replace the tokens' embeddings.
        mask: Which of them are real; by default all. In a `Mixed`, it marks the image tokens.
        deeper: Vectors to add to the outputs of the first blocks, in turn.
        offsets: For positions on several axes: how far a token is from its image's start on each.
        advance: With `offsets`: how far the start of what follows moves on with this token. For text that is 1.
        ahead: How many later tokens it sees. A prefill never parts a token from those.
    """

    vectors: Float[Array, "*tokens width"]
    mask: Bool[Array, "*tokens"] | None = None
    deeper: Float[Array, "*tokens blocks width"] | None = None
    offsets: Int[Array, "*tokens axes"] | None = None
    advance: Int[Array, "*tokens"] | None = None
    ahead: Int[Array, "*tokens"] | None = None


class Mixed(PyTree):
    """What a model gets in place of `tokens` when some of them are an image's.

    Attributes:
        ids: The tokens, with the model's `image_token_id` for those.
        images: With the same leading axes. Where its `mask` is false, its other fields mean nothing.
    """

    ids: Int[Array, "batch n new"]
    images: ImageVectors


Fed: TypeAlias = Any
"""What a model is fed: ids, the vectors of `embeddings_for`, or a `Mixed`. A subclass names the kinds that it takes."""

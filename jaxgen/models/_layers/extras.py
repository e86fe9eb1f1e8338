"""What a block gets from its stack, beside the residual stream."""

from typing import TypeAlias

from jaxtyping import Array, Float, Int

from jaxgen._core.pytree import PyTree
from jaxgen.models._kernels.segments import Sight

NewKeys: TypeAlias = tuple[Float[Array, "batch n new kv_heads size"], Float[Array, "batch n new kv_heads size"]]
"""The keys and values of the new tokens, before the rotation."""


class Extras(PyTree):
    """Each field is `None` in a model, a block or a pass that has no use for it.

    Attributes:
        bias: Added to the attention scores, as `FullCache.attend` takes it.
        coordinates: What queries and keys are rotated by, in place of their positions. One axis stands for all.
        sight: Which keys each query sees.
        keys: Those of the earlier block whose cache this one uses.
        embedding: The block's own vector for each token.
        tokens: The ids, for a block that looks them up itself.
    """

    bias: Float[Array, "offsets heads"] | None = None
    coordinates: Int[Array, "batch n new axes"] | None = None
    sight: Sight | None = None
    keys: NewKeys | None = None
    embedding: Float[Array, "batch n new size"] | None = None
    tokens: Int[Array, "batch n new"] | None = None

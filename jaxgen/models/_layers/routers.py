"""The layers that choose each token's experts. `quantize` leaves them alone, since a small error changes a choice."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Embedding, Norm, parameter

Routes: TypeAlias = tuple[Float[Array, "rows chosen"], Int[Array, "rows chosen"]]
"""The weights of each row's experts, and their numbers."""


class Router(nnx.Module):
    """Chooses the likeliest experts under a softmax, and weighs them by their probabilities.

    Args:
        table: A vector for each expert.
        chosen: The number of experts per token.
        normalize: Whether the chosen experts' weights are scaled to add up to 1.
        bias: Added to the logits.
    """

    def __init__(self, table: Embedding, chosen: int, *, normalize: bool, bias: Stored | None = None) -> None:
        self.table, self.chosen, self.normalize, self.bias = table, chosen, normalize, parameter(bias)
        self.count = table.weight.get_value().shape[0]
        if chosen > self.count:
            raise ValueError(f"num_experts_per_tok in config.json is {chosen}, and there are {self.count} experts")

    def __call__(self, rows: Float[Array, "rows width"]) -> Routes:
        logits = self.table.attend(rows) + (0 if self.bias is None else self.bias.get_value())
        weights, choices = jax.lax.top_k(jax.nn.softmax(logits), self.chosen)
        return weights / weights.sum(axis=-1, keepdims=True) if self.normalize else weights, choices


class GroupedRouter(Router):
    """Weighs experts by a sigmoid, and chooses them from the best few groups (DeepSeek-AI 2024).

    Args:
        table: As in `Router`.
        chosen: As in `Router`.
        normalize: As in `Router`.
        bias: Added to the sigmoids for the choice alone, to balance the experts' load.
        groups: The number of groups. A group is as good as its two best experts together.
        chosen_groups: How many of them a token may use.
        scale: Multiplies the weights.
    """

    def __init__(
        self,
        table: Embedding,
        chosen: int,
        *,
        normalize: bool,
        bias: Stored,
        groups: int,
        chosen_groups: int,
        scale: float,
    ) -> None:
        super().__init__(table, chosen, normalize=normalize, bias=bias)
        self.groups, self.chosen_groups, self.scale = groups, chosen_groups, scale
        size, rest = divmod(self.count, groups)
        if rest or size < 2 or chosen_groups > groups or chosen > chosen_groups * size:
            raise ValueError(
                f"n_group={groups} and topk_group={chosen_groups} in config.json do not fit a choice of "
                f"num_experts_per_tok={chosen} among {self.count} experts"
            )

    def __call__(self, rows: Float[Array, "rows width"]) -> Routes:
        scores = jax.nn.sigmoid(self.table.attend(rows))
        merits = scores + self.bias.get_value()
        if self.chosen_groups < self.groups:
            grouped = merits.reshape(len(rows), self.groups, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=-1), self.chosen_groups)
            is_open = (best[..., None] == jnp.arange(self.groups)).any(axis=1)
            merits = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(merits.shape)
        _, choices = jax.lax.top_k(merits, self.chosen)
        weights = jnp.take_along_axis(scores, choices, axis=-1)
        if self.normalize:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
        return weights * self.scale, choices


class ScaledRouter(Router):
    """A `Router` with a norm of its own, whose weight is `input_scale`, and a scale for each expert's weight."""

    def __init__(self, table: Embedding, chosen: int, norm: Norm, input_scale: Stored, expert_scale: Stored) -> None:
        super().__init__(table, chosen, normalize=True)
        self.norm, self.input_scale, self.expert_scale = norm, parameter(input_scale), parameter(expert_scale)

    def __call__(self, rows: Float[Array, "rows width"]) -> Routes:
        weights, choices = super().__call__(self.norm(rows) * self.input_scale.get_value() * rows.shape[-1] ** -0.5)
        return weights * jnp.take(self.expert_scale.get_value(), choices), choices

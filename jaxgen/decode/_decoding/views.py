"""What a caller is shown of a run: one position, or the ranked results."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxgen._core.mesh import replicated
from jaxgen._core.programs import Program
from jaxgen._core.pytree import first, where_rows
from jaxgen._core.types import Tensor
from jaxgen.decode._decoding.results import Generation, StepInfo
from jaxgen.decode._decoding.search import Search, rank
from jaxgen.decode._decoding.step import Progress
from jaxgen.decode._request.plan import Plan
from jaxgen.strategies._hypotheses import RUNNING, FinishReason


def shown_search(plan: Plan, progress: Progress) -> Search:
    """The search as far as it has been handed out."""
    if plan.draft is None:
        return progress.search
    live, count = progress.search.live, progress.shown[:, None]
    kept = first(count, live.tokens.shape[-1])
    cut = {name: jnp.where(kept, getattr(live, name), 0) for name in ("tokens", "logprobs", "token_scores")}
    earlier = live.replace(
        **cut, lengths=count, totals=cut["token_scores"].sum(axis=-1), finish_reason=jnp.int32(RUNNING)
    )
    failed = (live.finish_reason == FinishReason.ERROR) & progress.search.prompts.valid[:, None]
    return progress.search.replace(live=where_rows(live.lengths + failed > count, earlier, live))


@Program
def finish(plan: Plan, progress: Progress) -> Generation:
    """Ranks what has been handed out. What is still running ends with `LENGTH`."""
    return jax.lax.stop_gradient(replicated(rank(plan, shown_search(plan, progress))))


def info_at(plan: Plan, search: Search, index: Int[Array, " batch"]) -> StepInfo:
    """What the live hypotheses hold at one position."""
    live, index = search.live, index[:, None]
    mask = live.lengths > index

    def entry(values: Array, otherwise: Tensor | float) -> Array:
        return jnp.where(mask, jnp.take_along_axis(values, index[..., None], axis=-1, mode="clip")[..., 0], otherwise)

    parents = entry(live._path, jnp.arange(mask.shape[1], dtype=jnp.int32))
    seen = {
        name: record[jnp.arange(len(mask))[:, None], parents, index]
        for name, record in search.records.items()
        if name != "logits"
    }
    return StepInfo(
        tokens=entry(live.tokens, plan.pad_token_id),
        logprobs=entry(live.logprobs, 0.0),
        token_scores=entry(live.token_scores, 0.0),
        totals=live.totals,
        mask=mask,
        finished=~live.running,
        parents=parents,
        **where_rows(mask, seen, jax.tree.map(jnp.zeros_like, seen)),
    )

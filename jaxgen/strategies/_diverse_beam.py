"""Diverse beam search."""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxgen._core.arguments import at_least_one
from jaxgen._core.pytree import converted, static
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._beam_rules import (
    BeamRules,
    check_fields,
    continuations,
    finishing,
    first_marked,
    shortlist,
    whole_prompts,
)
from jaxgen.strategies._frontier import Frontier
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses, newest
from jaxgen.strategies._pool import Pool
from jaxgen.transforms._base import Setup
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import PerPrompt, Setting, real

_Pools = tuple[Pool, ...]


class DiverseBeam(Strategy):
    """Beam search in groups that avoid each other's tokens (Vijayakumar et al. 2016, with Hamming diversity).

    At each step the groups choose in turn. A candidate's merit is its total less `diversity_penalty` for each live beam
    of an earlier group that has just taken the same token. As in the paper, the penalty steers that one choice and is
    not part of any total. Results are ranked across groups, and are distinct: a group passes over a finished sequence
    that an earlier group holds, and takes its next candidate.

    Attributes:
        num_beams: The number of live beams in all groups together.
        num_beam_groups: The number of groups. It must divide `num_beams`.
        diversity_penalty: One number, or one per prompt.
        num_return_sequences: As for `Beam`.
        length_penalty: As for `Beam`.
        early_stopping: As for `Beam`, applied to each group.

    Example:
        ```python
        groups = decode.DiverseBeam(4, num_beam_groups=2, diversity_penalty=1.0, num_return_sequences=4)
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, strategy=groups)
        ```
    """

    num_beams: int = static(convert=at_least_one)
    num_beam_groups: int = static(convert=at_least_one)
    diversity_penalty: PerPrompt = converted(real(0))
    num_return_sequences: int = static(default=1, convert=at_least_one)
    length_penalty: PerPrompt = converted(real(), default=1.0)
    early_stopping: bool | Literal["never"] = static(default=False)

    sums_logits: ClassVar[bool] = True
    takes_padding = True

    def __post_init__(self) -> None:
        check_fields(self.num_beams, self.num_return_sequences, self.early_stopping)
        if self.num_beams % self.num_beam_groups:
            raise ValueError(f"num_beam_groups ({self.num_beam_groups}) must divide num_beams ({self.num_beams})")

    @property
    def width(self) -> int:
        return self.num_beams

    @property
    def _rules(self) -> BeamRules:
        return BeamRules(Setting(self.length_penalty, "length_penalty"), self.early_stopping)

    @property
    def _groups(self) -> list[slice]:
        size = self.num_beams // self.num_beam_groups
        return [slice(start, start + size) for start in range(0, self.num_beams, size)]

    def check(self, setup: Setup) -> None:
        super().check(setup)
        self._rules.length_penalty.check(setup.batch_size)
        Setting(self.diversity_penalty, "diversity_penalty").check(setup.batch_size)

    def init(self, live: Hypotheses, context: Context) -> tuple[_Pools, Hypotheses]:
        pools = tuple(Pool.empty(_part(live, group)) for group in self._groups)
        return pools, live.keep(jnp.arange(self.num_beams)[None] % self._groups[0].stop == 0)

    def step(self, state: _Pools, frontier: Frontier) -> tuple[_Pools, Hypotheses]:
        totals = frontier.live.totals[..., None] + frontier.logits
        penalty = Setting(self.diversity_penalty, "diversity_penalty").against(totals)
        taken = jnp.zeros_like(totals[:, 0])
        pools: list[Pool] = []
        beams: list[Hypotheses] = []
        for group, pool in zip(self._groups, state, strict=True):
            merit = totals[:, group] - penalty * taken[:, None]
            candidates = continuations(frontier, *shortlist(frontier, merit, spare=group.start), group.start)
            if pools:
                candidates = first_marked(candidates, _unseen(candidates, pools), candidates.lengths.shape[1])
            pool = self._rules.admit(pool, candidates, finishing(candidates, group.stop - group.start))
            live = self._rules.survivors(frontier, candidates, pool)
            tokens = newest(live.tokens, live.lengths)
            taken = taken.at[jnp.arange(len(taken))[:, None], tokens].add(jnp.where(live.lengths > 0, 1.0, 0.0))
            pools.append(pool)
            beams.append(live)
        live = Hypotheses.join(*beams)
        last = pools[-1].add_dead_end(frontier.live.keep(_no_results(pools)), live)
        return (*pools[:-1], last), live

    def stop(
        self, state: _Pools, live: Hypotheses, mask: Bool[Array, "batch n"], reason: FinishReason
    ) -> tuple[_Pools, Hypotheses]:
        mask = whole_prompts(live, mask)
        live = live.end(mask, reason)
        pools: list[Pool] = []
        for group, pool in zip(self._groups, state, strict=True):
            beams = _part(live, group)
            pools.append(self._rules.admit(pool, beams, mask[:, group] & _unseen(beams, pools)))
        return tuple(pools), live

    def results(self, state: _Pools, live: Hypotheses) -> tuple[Hypotheses, Array]:
        merged: Pool = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), *state)
        return merged.best(self.num_return_sequences)


def _part(hypotheses: Hypotheses, group: slice) -> Hypotheses:
    return jax.tree.map(lambda leaf: leaf[:, group], hypotheses)


def _no_results(pools: list[Pool]) -> Bool[Array, " batch"]:
    return jnp.stack([jnp.isneginf(pool.ranks[:, 0]) for pool in pools]).all(axis=0)


def _unseen(candidates: Hypotheses, pools: list[Pool]) -> Bool[Array, "batch k"]:
    """Which candidates are in none of the pools."""
    unseen = jnp.ones_like(candidates.running)
    for pool in pools:
        same = (candidates.tokens[:, :, None] == pool.hypotheses.tokens[:, None]).all(axis=-1)
        same &= candidates.lengths[:, :, None] == pool.hypotheses.lengths[:, None]
        unseen &= ~(same & (pool.ranks[:, None] > -jnp.inf)).any(axis=-1)
    return unseen

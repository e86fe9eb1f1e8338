"""Beam search, and beam sampling."""

from typing import ClassVar, Literal

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgen._core.arguments import at_least_one
from jaxgen._core.pytree import PyTree, converted, static, take_hypotheses
from jaxgen._core.types import Tree
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._beam_rules import (
    BeamRules,
    check_fields,
    continuations,
    finishing,
    gumbel_noise,
    shortlist,
    whole_prompts,
)
from jaxgen.strategies._frontier import Frontier, usable
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses
from jaxgen.strategies._pool import Pool
from jaxgen.transforms._base import Setup, Transform, TransformLike, apply, as_transform, initial_state
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import PerPrompt, Setting, real


def _optional_transform(name: str, value: "TransformLike | None") -> Transform | None:
    return None if value is None else as_transform(name, value)


class _State(PyTree):
    pool: Pool
    on_totals: Tree


class Beam(Strategy):
    """Keeps the `num_beams` best sequences at each step, and gives the same results as transformers' beam search.

    The run's `transform` sees each beam's log-probabilities, and what it returns is added to the beam's total.

    Attributes:
        num_beams: The number of live beams.
        num_return_sequences: How many results to return, best first.
        length_penalty: A result's score is its total over `new tokens ** length_penalty`. A number, or one per prompt.
        early_stopping: When a prompt with `num_beams` results is done. `True`: at once. `False`: when no live beam,
            if it ended now, would beat the worst. `"never"`: when none could at any length.
        do_sample: Draws the candidates without replacement, in proportion to `exp(total)`, instead of taking the best.
        on_totals: A transform of the `[batch, num_beams, vocab]` totals. It steers which candidates are picked, and
            leaves their totals alone.

    Example:
        ```python
        best_two = decode.Beam(4, num_return_sequences=2)
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, strategy=best_two)
        print(out.tolist(), out.scores)
        ```
    """

    num_beams: int = static(convert=at_least_one)
    num_return_sequences: int = static(default=1, convert=at_least_one)
    length_penalty: PerPrompt = converted(real(), default=1.0)
    early_stopping: bool | Literal["never"] = static(default=False)
    do_sample: bool = static(default=False)
    on_totals: Transform | None = converted(_optional_transform, default=None)

    sums_logits: ClassVar[bool] = True
    takes_padding = property(lambda self: self.on_totals is None or self.on_totals.takes_padding)

    def __post_init__(self) -> None:
        check_fields(self.num_beams, self.num_return_sequences, self.early_stopping)
        if not isinstance(self.do_sample, bool):
            raise TypeError(f"do_sample must be True or False, got {self.do_sample!r}")

    @property
    def width(self) -> int:
        return self.num_beams

    @property
    def _rules(self) -> BeamRules:
        return BeamRules(Setting(self.length_penalty, "length_penalty"), self.early_stopping)

    @property
    def samples(self) -> bool:
        return self.do_sample

    def check(self, setup: Setup) -> None:
        super().check(setup)
        self._rules.length_penalty.check(setup.batch_size)
        if self.on_totals is not None:
            self.on_totals.check(setup)

    def init(self, live: Hypotheses, context: Context) -> tuple[_State, Hypotheses]:
        steering = None if self.on_totals is None else initial_state(self.on_totals, context)
        return _State(Pool.empty(live), steering), live.keep(jnp.arange(self.num_beams)[None] == 0)

    def step(self, state: _State, frontier: Frontier) -> tuple[_State, Hypotheses]:
        merit = frontier.live.totals[..., None] + frontier.logits
        if self.on_totals is not None:
            steered = apply(self.on_totals, merit, frontier.context.replace(state=state.on_totals))
            merit = usable(jnp.where(jnp.isneginf(merit), merit, steered), frontier.live.running)
        candidates = continuations(frontier, *(_drawn if self.do_sample else shortlist)(frontier, merit))
        pool = self._rules.admit(state.pool, candidates, finishing(candidates, self.num_beams))
        live = self._rules.survivors(frontier, candidates, pool)
        steering = None if self.on_totals is None else frontier.next_state(self.on_totals, state.on_totals, live)
        return _State(pool.add_dead_end(frontier.live, live), steering), live

    def stop(
        self, state: _State, live: Hypotheses, mask: Bool[Array, "batch n"], reason: FinishReason
    ) -> tuple[_State, Hypotheses]:
        mask = whole_prompts(live, mask)
        live = live.end(mask, reason)
        return state.replace(pool=self._rules.admit(state.pool, live, mask)), live

    def results(self, state: _State, live: Hypotheses) -> tuple[Hypotheses, Array]:
        return state.pool.best(self.num_return_sequences)


def _drawn(frontier: Frontier, merit: Float[Array, "batch width vocab"]) -> tuple[Array, Array]:
    """A shortlist drawn without replacement, by the Gumbel top-k trick, and then put in order of merit."""
    _, indices = shortlist(frontier, merit + gumbel_noise(frontier))
    merits = take_hypotheses(merit.reshape(len(merit), -1), indices)
    return take_hypotheses((merits, indices), jnp.argsort(-merits, axis=1, stable=True))

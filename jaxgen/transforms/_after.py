"""Transforms that begin or end at a tag in the new tokens: `after`, and the budget of a thought."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import check_in_vocabulary, is_traced, token_ids
from jaxgen._core.pytree import where_rows
from jaxgen._core.types import Tensor, Tree
from jaxgen.transforms._base import Logits, Setup, Transform, TransformLike, apply, as_transform, takes_padding
from jaxgen.transforms._builtin import is_among, token_back
from jaxgen.transforms._context import UNLIMITED, Context
from jaxgen.transforms._length import force
from jaxgen.transforms._settings import PerPrompt, Setting

_NOT_YET = -1


def after(ids: int | Iterable[int], transform: TransformLike) -> Transform:
    """Applies `transform` to a hypothesis from the point where its new tokens first end with `ids`.

    To `transform` the text begins there: its state is made then, and all that came before counts as prompt. Nothing
    makes a hypothesis write `ids`; `thinking_budget` does.

    Example:
        ```python
        year = tx.after(tokenizer.encode(" in"), constraints.regex(tokenizer, " [12][0-9]{3}"))
        out = decode.generate(model, [[464, 1175, 4444]], max_new_tokens=8, transform=year)
        ```
    """
    return After(_tag("after's ids", ids, least=1), as_transform("transform", transform))


class _Since(NamedTuple):
    start: Int[Array, "batch n"]  # How many new tokens there were when the rule began.
    rule: Tree


class After(Transform):
    ids: Int[Tensor, " tag"]
    rule: Transform

    takes_padding = property(lambda self: takes_padding(self.rule))

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        start, state = _state_of("after", context)
        return _where(start != _NOT_YET, apply(self.rule, logits, _from(start, context, state)), logits)

    def init(self, context: Context) -> _Since:
        return _Since(jnp.full_like(context.length, _NOT_YET), self.rule.init(context))

    def update(self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context) -> _Since:
        start, state = context.state
        has_begun = start != _NOT_YET
        start = jnp.where(~has_begun & _ends_with(self.ids, context, 0), context.num_generated, start)
        return _Since(start, _advanced(self.rule, has_begun, tokens, token_scores, _from(start, context, state)))

    def check(self, setup: Setup) -> None:
        check_in_vocabulary("after's ids", self.ids, setup.vocab_size)
        _check_later(self.rule, setup, len(self.ids), "the ids that it comes after")


def thinking_budget(
    tokens: PerPrompt | None,
    closing: int | Iterable[int],
    *,
    opening: int | Iterable[int] = (),
    answer: "TransformLike | None" = None,
    gap: int | Iterable[int] = (),
) -> Transform:
    """Forces a thought's closing tag after so many tokens of thought, and applies `answer` to what follows it.

    If `answer` is a constraint, the thought is closed early enough for a match to fit the budget of the run, and no
    end token is allowed inside the thought.

    Args:
        tokens: The most new tokens between the tags. `None` for no limit.
        closing: The ids that close a thought.
        opening: The ids with which the model may open one. Without them, the prompt has opened it. With an `answer`,
            a thought can only be opened at once; a hypothesis that opens none is under `answer` from its first token.
            Any start of these ids is allowed too, so for more than one, `answer` must judge the whole text so far.
        answer: A transform, applied as by `after`.
        gap: Ids to force between the closing tag and the answer, such as a blank line.

    Example:
        ```python
        verdict = constraints.choice(tokenizer, [" yes", " no"])
        rules = tx.thinking_budget(4, tokenizer.encode(" Answer:"), answer=verdict)
        out = decode.generate(model, [[3792, 262, 6766, 4171, 30]], max_new_tokens=8, transform=rules)
        ```
    """
    return Thought(
        Setting.count("thinking_budget", UNLIMITED if tokens is None else tokens),
        _tag("opening", opening),
        _tag("closing", closing, least=1),
        _tag("gap", gap),
        None if answer is None else as_transform("answer", answer),
    )


class _Progress(NamedTuple):
    """`opened` and `closed` are how many new tokens there were at the end of each tag."""

    opened: Int[Array, "batch n"]
    closed: Int[Array, "batch n"]
    answer: Tree


class Thought(Transform):
    budget: Setting
    opening: Int[Tensor, " opening"]
    closing: Int[Tensor, " closing"]
    gap: Int[Tensor, " gap"]
    answer: Transform | None

    takes_padding = property(lambda self: takes_padding(self.answer))

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        opened, closed, state = _state_of("thinking_budget", context)
        count, vocabulary = context.num_generated, jnp.arange(logits.shape[-1])
        needs = jnp.asarray(0 if self.answer is None else self.answer.fewest_tokens)
        # How many more tokens of thought the budget of the run has room for.
        room = jnp.where(needs > 0, context.remaining - len(self.closing) - len(self.gap) - needs, UNLIMITED)
        thinks = (opened != _NOT_YET) & (closed == _NOT_YET)
        is_in_gap = (closed != _NOT_YET) & (count < closed + len(self.gap))

        result = jnp.where((needs > 0) & is_among(context.eos_token_ids, len(vocabulary)), -jnp.inf, logits)
        if self.answer is not None:
            answered = apply(self.answer, logits, _from(self._answer_start(closed), context, state))
            result = _where(thinks, result, self._with_opening(answered, logits, context, room))

        is_due = thinks & ((count - opened >= self.budget.against(count)) | (room <= 0))
        written = _begun(self.closing, context, opened)
        place = jnp.where(is_in_gap, len(self.closing) + count - closed, written)
        forced = jnp.take(jnp.concatenate([self.closing, self.gap]), place, mode="clip")
        return force(result, vocabulary == forced[..., None], is_due | is_in_gap)

    def init(self, context: Context) -> _Progress:
        opened = jnp.full_like(context.length, _NOT_YET if len(self.opening) else 0)
        state = None if self.answer is None else self.answer.init(context)
        return _Progress(opened, jnp.full_like(opened, _NOT_YET), state)

    def update(
        self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context
    ) -> _Progress:
        (opened, closed, state), count = context.state, context.num_generated
        was_answering = (opened == _NOT_YET) | ((closed != _NOT_YET) & (count > closed + len(self.gap)))
        closes = (opened != _NOT_YET) & (closed == _NOT_YET) & _ends_with(self.closing, context, opened)
        opens = (opened == _NOT_YET) & _ends_with(self.opening, context, 0)
        closed = jnp.where(closes, count, closed)
        if self.answer is not None:
            opens &= count == len(self.opening)
            inner = _from(self._answer_start(closed), context, state)
            state = _advanced(self.answer, was_answering, tokens, token_scores, inner)
        return _Progress(jnp.where(opens, count, opened), closed, state)

    def check(self, setup: Setup) -> None:
        self.budget.check(setup.batch_size)
        for name in ("opening", "closing", "gap"):
            check_in_vocabulary(f"thinking_budget's {name}", getattr(self, name), setup.vocab_size)
        if not is_traced(self.closing) and np.isin(self.closing, setup.eos_token_ids).any():
            raise ValueError("thinking_budget's closing holds an end id, so no answer could follow the thought")
        if self.answer is not None:
            tags = 0 if len(self.opening) else len(self.closing) + len(self.gap)
            _check_later(self.answer, setup, tags, "closing the thought")

    def _answer_start(self, closed: Array) -> Array:
        return jnp.where(closed == _NOT_YET, 0, closed + len(self.gap))

    def _with_opening(self, answered: Logits, logits: Logits, context: Context, room: Array) -> Logits:
        """While the new tokens are a start of the opening tag, allows its next one if a thought would fit."""
        if not (size := len(self.opening)):
            return answered
        count = context.num_generated
        is_start = (count < size) & (_begun(self.opening, context, 0) == count)
        is_next = jnp.arange(logits.shape[-1]) == jnp.take(self.opening, count, mode="clip")[..., None]
        without_room = _where(count == size - 1, -jnp.inf, answered)
        return jnp.where(is_next & is_start[..., None], _where(room >= size - count, logits, without_room), answered)


def _tag(name: str, ids: int | Iterable[int], least: int = 0) -> np.ndarray:
    if len(tag := token_ids(name, ids)) < least:
        raise ValueError(f"{name} must hold at least one token id")
    return np.array(tag, np.int32)


def _state_of(name: str, context: Context | None) -> Any:
    if context is None or context.state is None:
        raise ValueError(
            f"{name} has state: pass it as the transform of a run or in a chain, not from inside a function"
        )
    return context.state


def _where(rows: Bool[Array, "batch n"], chosen: Any, other: Any) -> Array:
    return jnp.where(rows[..., None], chosen, other)


def _ends_with(ids: Tensor, context: Context, start: Array | int) -> Bool[Array, "batch n"]:
    """Whether the new tokens from `start` on end with the ids."""
    newest = token_back(context, np.arange(len(ids), 0, -1))
    return (context.num_generated - start >= len(ids)) & (newest == ids).all(axis=-1)


def _begun(ids: Tensor, context: Context, start: Array | int) -> Int[Array, "batch n"]:
    """How many of the ids, short of all, the new tokens from `start` on end with."""
    longest = jnp.zeros_like(context.length)
    for size in range(1, len(ids)):
        longest = jnp.where(_ends_with(ids[:size], context, start), size, longest)
    return longest


def _from(start: Array, context: Context, state: Tree) -> Context:
    """The context of a rule that began after `start` new tokens, or that has not begun."""
    count = jnp.where(start == _NOT_YET, 0, jnp.maximum(context.num_generated - start, 0))
    return context.replace(num_generated=count, state=state)


def _advanced(rule: Transform, has_begun: Array, tokens: Array, token_scores: Array, context: Context) -> Tree:
    """A rule's next state. Until it has begun, that is its first one for the text so far."""
    fresh = rule.init(context.replace(num_generated=jnp.zeros_like(context.num_generated), state=None))
    return where_rows(has_begun, rule.update(tokens, token_scores, context), fresh)


def _check_later(rule: Transform, setup: Setup, tokens: int, reason: str) -> None:
    """Lets a rule object to a run in which it begins so many tokens late."""
    rule.check(setup)
    if tokens and setup.budgets is not None:
        try:
            rule.check(dataclasses.replace(setup, budgets=setup.budgets - tokens))
        except ValueError as error:
            raise ValueError(f"{error}, and {tokens} more for {reason}") from None

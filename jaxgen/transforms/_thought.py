"""The budget of a thought, and the rule for the answer after it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgen._core.arguments import check_in_vocabulary, is_traced
from jaxgen._core.pytree import static
from jaxgen._core.types import Tensor, Tree
from jaxgen.transforms._after import NOT_YET, advanced, begun, check_later, ends_with, since, state_of, tag, where
from jaxgen.transforms._base import Logits, Setup, Transform, TransformLike, apply, as_transform, takes_padding
from jaxgen.transforms._builtin import is_among
from jaxgen.transforms._context import UNLIMITED, Context
from jaxgen.transforms._length import force
from jaxgen.transforms._settings import PerPrompt, Setting

_MOST_MISSING = 3  # A character has up to four bytes.


def thinking_budget(
    tokens: PerPrompt | None,
    closing: int | Iterable[int],
    *,
    opening: int | Iterable[int] = (),
    answer: "TransformLike | None" = None,
    gap: int | Iterable[int] = (),
    is_open: bool = False,
    blanks: Iterable[int] | None = None,
    missing_bytes: Int[Tensor, " vocab"] | None = None,
) -> Transform:
    """Forces a thought's closing tag after so many tokens of thought, and applies `answer` to what follows it.

    If `answer` is a constraint, the thought is closed early enough for a match to fit the budget of the run, and no
    end token is allowed inside the thought.

    Args:
        tokens: The most new tokens between the tags, in all thoughts together. `None` for no limit.
        closing: The ids that close a thought.
        opening: The ids with which the model may open one. Without them, the prompt has opened it. With an `answer`,
            a thought can only be opened at once; a hypothesis that opens none is under `answer` from its first token.
            Any start of these ids is allowed too, so for more than one, `answer` must judge the whole text so far.
        answer: A transform, applied as by `after`.
        gap: Ids to force between the closing tag and the answer, such as a blank line.
        is_open: Whether the prompt has opened a thought, though `opening` is given.
        blanks: If given, only these ids may come before an opening tag, from the start or from the last thought's end.
            After any other, the tag is part of the answer.
        missing_bytes: For each id, how many bytes its last character lacks; for one that only goes on with a character,
            minus its length. A thought may then pass its budget by three tokens, to finish a character.

    Example:
        ```python
        verdict = constraints.choice(tokenizer, [" yes", " no"])
        rules = tx.thinking_budget(4, tokenizer.encode(" Answer:"), answer=verdict)
        out = decode.generate(model, [[3792, 262, 6766, 4171, 30]], max_new_tokens=8, transform=rules)
        ```
    """
    return Thought(
        Setting.count("thinking_budget", UNLIMITED if tokens is None else tokens),
        opening := tag("opening", opening),
        tag("closing", closing, least=1),
        tag("gap", gap),
        None if answer is None else as_transform("answer", answer),
        None if blanks is None else tag("blanks", blanks),
        missing_bytes,
        is_open or not len(opening),
    )


class _Progress(NamedTuple):
    """Places count new tokens.

    Attributes:
        opened: The end of the last opening tag.
        closed: The end of the closing tag after that.
        spent: The tokens of earlier thoughts.
        text_start: Outside a thought, the place of the first token that is no blank.
        missing: The bytes that the last character lacks.
    """

    opened: Int[Array, "batch n"]
    closed: Int[Array, "batch n"]
    spent: Int[Array, "batch n"]
    text_start: Int[Array, "batch n"]
    missing: Int[Array, "batch n"]
    answer: Tree

    @property
    def thinks(self) -> Bool[Array, "batch n"]:
        return (self.opened != NOT_YET) & (self.closed == NOT_YET)


class Thought(Transform):
    budget: Setting
    opening: Int[Tensor, " opening"]
    closing: Int[Tensor, " closing"]
    gap: Int[Tensor, " gap"]
    answer: Transform | None
    blanks: Int[Tensor, " blanks"] | None
    missing_bytes: Int[Tensor, " vocab"] | None
    is_open: bool = static()

    takes_padding = property(lambda self: takes_padding(self.answer))
    cuts_short = property(lambda self: self.answer is not None)

    @property
    def fewest_tokens(self) -> Any:
        needs = self._answer_needs
        return jnp.where(needs > 0, needs + self._tokens_before_answer, 0)

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        progress = state_of("thinking_budget", context)
        count, vocabulary, needs = context.num_generated, jnp.arange(logits.shape[-1]), self._answer_needs
        # How many more tokens of thought the budget of the run has room for.
        room = jnp.where(needs > 0, context.remaining - len(self.closing) - len(self.gap) - needs, UNLIMITED)
        left = self.budget.against(count) - progress.spent - (count - progress.opened)
        is_due = (left <= jnp.where(progress.missing > 0, -_MOST_MISSING, 0)) | (room <= 0)
        written = begun(self.closing, context, progress.opened)

        is_banned = (needs > 0) & is_among(context.eos_token_ids, len(vocabulary))
        if self.missing_bytes is not None:  # No character may be begun that the run has no room to finish.
            is_banned |= self._missing_after(progress.missing[..., None], vocabulary) >= jnp.maximum(room, 1)[..., None]
        thought = jnp.where(is_banned, -jnp.inf, logits)
        answered = logits
        if self.answer is not None:
            answered = apply(self.answer, logits, since(self._answer_start(progress.closed), context, progress.answer))
            answered = self._with_opening(answered, logits, context, room)

        is_in_gap = (progress.closed != NOT_YET) & (count < progress.closed + len(self.gap))
        place = jnp.where(is_in_gap, len(self.closing) + count - progress.closed, written)
        forced = jnp.take(jnp.concatenate([self.closing, self.gap]), place, mode="clip")
        result = where(progress.thinks, thought, answered)
        return force(result, vocabulary == forced[..., None], (progress.thinks & is_due) | is_in_gap)

    def init(self, context: Context) -> _Progress:
        zero, not_yet = jnp.zeros_like(context.length), jnp.full_like(context.length, NOT_YET)
        state = None if self.answer is None else self.answer.init(context)
        return _Progress(zero if self.is_open else not_yet, not_yet, zero, not_yet, zero, state)

    def update(
        self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context
    ) -> _Progress:
        (opened, closed, spent, text_start, missing, state), count = context.state, context.num_generated
        thinks = context.state.thinks
        was_answering = (opened == NOT_YET) | ((closed != NOT_YET) & (count > closed + len(self.gap)))
        closes = thinks & ends_with(self.closing, context, opened)
        opens = ~thinks & ends_with(self.opening, context, jnp.maximum(closed, 0)) & (len(self.opening) > 0)
        if self.blanks is not None:
            is_text = (tokens[..., None] != self.blanks).all(axis=-1)
            text_start = jnp.where(thinks, NOT_YET, jnp.where(is_text & (text_start == NOT_YET), count - 1, text_start))
            opens &= text_start >= count - len(self.opening)
        if self.missing_bytes is not None:
            missing = self._missing_after(missing, tokens)
        spent += jnp.where(closes, count - len(self.closing) - opened, 0)
        closed = jnp.where(closes, count, closed)
        if self.answer is not None:
            opens &= (opened == NOT_YET) & (count == len(self.opening))
            inner = since(self._answer_start(closed), context, state)
            state = advanced(self.answer, was_answering, tokens, token_scores, inner)
        opened, closed = jnp.where(opens, count, opened), jnp.where(opens, NOT_YET, closed)
        return _Progress(opened, closed, spent, text_start, missing, state)

    def check(self, setup: Setup) -> None:
        self.budget.check(setup.batch_size)
        for name in ("opening", "closing", "gap"):
            check_in_vocabulary(f"thinking_budget's {name}", getattr(self, name), setup.vocab_size)
        if not is_traced(self.closing) and np.isin(self.closing, setup.eos_token_ids).any():
            raise ValueError("thinking_budget's closing holds an end id, so no answer could follow the thought")
        if self.answer is not None:
            check_later(self.answer, setup, self._tokens_before_answer, "closing the thought")

    @property
    def _answer_needs(self) -> Array:
        return jnp.asarray(0 if self.answer is None else self.answer.fewest_tokens)

    @property
    def _tokens_before_answer(self) -> int:
        return (len(self.closing) + len(self.gap)) * self.is_open

    def _missing_after(self, missing: Array, tokens: Array) -> Array:
        change = jnp.take(jnp.asarray(self.missing_bytes), tokens, mode="fill", fill_value=0).astype(jnp.int32)
        return jnp.where(change < 0, jnp.maximum(missing + change, 0), change)

    def _answer_start(self, closed: Array) -> Array:
        return jnp.where(closed == NOT_YET, 0, closed + len(self.gap))

    def _with_opening(self, answered: Logits, logits: Logits, context: Context, room: Array) -> Logits:
        """While the new tokens are a start of the opening tag, allows its next one if a thought would fit."""
        size = len(self.opening)
        if self.is_open:
            return answered
        count = context.num_generated
        is_start = (count < size) & (begun(self.opening, context, 0) == count)
        is_next = jnp.arange(logits.shape[-1]) == jnp.take(self.opening, count, mode="clip")[..., None]
        without_room = where(count == size - 1, -jnp.inf, answered)
        return jnp.where(is_next & is_start[..., None], where(room >= size - count, logits, without_room), answered)

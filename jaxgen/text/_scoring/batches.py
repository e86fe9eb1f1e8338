"""Scores many continuations in batches of few shapes. `Pipeline.score` and the harness both go through it."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxgen import decode
from jaxgen._core.buckets import power_of_two
from jaxgen._protocols.model import Model
from jaxgen._protocols.sites import check_prompt_count
from jaxgen.decode._engine.pool import KeptPool
from jaxgen.text._prompts.chats import Chat
from jaxgen.text._running import kept_prefix
from jaxgen.text._shared_starts import can_share, common_start, shared_starts

CALL_OVERHEAD = 64
"""A call that scores a few short rows takes about as long as prefilling so many more tokens."""

TOKENS_PER_BATCH = 8192
_SHORT = 16  # Targets up to this long run together, whatever their lengths.


class Pair(NamedTuple):
    """Tokens to score, after a decoder's prompt or for an encoder-decoder's source."""

    context: list[int]
    targets: list[int]
    chat: Chat | None = None  # The prompt, if it has images.


class PairScores(NamedTuple):
    """The fields of `decode.Scores`, for one pair."""

    logprobs: list[float]
    is_greedy: bool
    top_tokens: list[list[int]] | None
    top_logprobs: list[list[float]] | None
    ranks: list[int] | None


@dataclasses.dataclass(frozen=True)
class _Row:
    """A context, and the targets that share one pass over it, each with its index among the pairs."""

    context: list[int]
    targets: dict[int, list[int]]
    chat: Chat | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return power_of_two(max(map(len, self.targets.values())), _SHORT), power_of_two(len(self.targets))


def score_pairs(
    model: Model, pairs: Sequence[Pair], batch_size: int, kept: KeptPool | None = None, **arguments: Any
) -> Iterator[tuple[int, PairScores]]:
    """Yields each pair's index with its scores. `arguments` go to `decode.score`.

    A start that contexts share is prefilled once, and so is a context that several targets follow. A session's pool
    keeps the start that all of them share.
    """
    rows, longest = _rows(pairs, batch_size), max((len(pair.targets) for pair in pairs), default=0)
    for row in rows:
        if row.chat is not None:  # Its ids do not say which images it has, so it shares no start.
            scores = decode.score(
                model, [row.context], [[*row.targets.values()]], images=row.chat.images(), **arguments
            )
            yield from _by_pair([row], jax.device_get(scores))
    rows = [row for row in rows if row.chat is None]
    for prefix, start, indices in after_shared_starts(model, [row.context for row in rows], longest, kept):
        rests = [_Row(rows[index].context[start:], rows[index].targets) for index in indices]
        for batch in _batches(rests, batch_size):
            width = max(len(row.targets) for row in batch)
            targets = [[*row.targets.values(), *[[]] * (width - len(row.targets))] for row in batch]
            scores = decode.score(model, [row.context for row in batch], targets, prefix=prefix, **arguments)
            yield from _by_pair(batch, jax.device_get(scores))


def after_shared_starts(
    model: Model, contexts: Sequence[list[int]], more: int = 0, kept: KeptPool | None = None
) -> Iterator[tuple[decode.Prefix | None, int, list[int]]]:
    """Prefills each start that contexts share. Yields its prefix, its length, and the indices of those contexts.

    `more` is the most tokens that will follow a context.
    """
    check_prompt_count(model, None)
    if not can_share(model, max(map(len, contexts), default=0) + more):
        yield None, 0, list(range(len(contexts)))
        return
    common = 0 if kept is None else common_start(contexts)
    by_start = collections.defaultdict(list)
    for index, lengths in enumerate(shared_starts(contexts, CALL_OVERHEAD)):
        ends = sorted({common, *(length for length in lengths if length > common)} - {0})
        by_start[tuple(tuple(contexts[index][:end]) for end in ends)].append(index)
    # In this order, only the starts of the latest context need to be held.
    held: dict[tuple[int, ...], decode.Prefix | None] = {(): None}
    for starts in sorted(by_start):
        held = {start: held[start] for start in ((), *starts) if start in held}
        for before, start in itertools.pairwise(((), *starts)):
            if start in held:
                continue
            if kept is not None and len(start) == common:
                held[start] = kept_prefix(model, list(start), kept)
            else:
                held[start] = decode.prefill(model, [list(start[len(before) :])], prefix=held[before])
        longest = starts[-1] if starts else ()
        yield held[longest], len(longest), by_start[starts]


def _rows(pairs: Sequence[Pair], most: int) -> list[_Row]:
    by_context = collections.defaultdict(list)
    for index, pair in enumerate(pairs):
        by_context[tuple(pair.context), pair.chat and pair.chat.pictures].append(index)
    return [
        _Row(
            list(context),
            {index: pairs[index].targets for index in indices[start : start + most]},
            pairs[indices[0]].chat,
        )
        for (context, _), indices in by_context.items()
        for start in range(0, len(indices), most)
    ]


def _batches(rows: Sequence[_Row], batch_size: int) -> Iterator[list[_Row]]:
    """Rows of one shape; fewer at a time where they are long."""
    # The longest go first, so that a batch that is too large for the memory fails early.
    order = sorted(rows, key=lambda row: (row.shape, len(row.context)), reverse=True)
    for (length, width), group in itertools.groupby(order, lambda row: row.shape):
        for first in group:
            size = min(batch_size // width, TOKENS_PER_BATCH // (power_of_two(len(first.context)) + width * length))
            yield [first, *itertools.islice(group, max(size - 1, 0))]  # noqa: B031


def _by_pair(batch: Sequence[_Row], scores: decode.Scores) -> Iterator[tuple[int, PairScores]]:
    for b, row in enumerate(batch):
        for n, (index, tokens) in enumerate(row.targets.items()):
            at = b, n, slice(len(tokens))
            fields = scores.top_tokens, scores.top_logprobs, scores.ranks
            top = (None if field is None else field[at].tolist() for field in fields)
            yield index, PairScores(scores.logprobs[at].tolist(), bool(scores.is_greedy[b, n]), *top)

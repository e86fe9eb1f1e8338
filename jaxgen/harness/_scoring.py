"""Scores many pairs of a context and a continuation, in batches of few different shapes."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jaxgen import decode
from jaxgen._buckets import bucket, power_of_two

Pair = tuple[list[int], list[int]]


class _Row(NamedTuple):
    """A context, and the continuations that share one pass over it, each with its place among the pairs."""

    context: tuple[int, ...]
    continuations: list[list[int]]
    places: list[int]


def score_pairs(
    model: decode.Model, pairs: Sequence[Pair], batch_size: int
) -> Iterator[tuple[int, tuple[float, bool]]]:
    """Yields each pair's place, with the continuation's log-probability and whether greedy search would choose it."""

    def shape(row: _Row) -> tuple[int, int]:
        return bucket(max(map(len, row.continuations))), min(power_of_two(len(row.places)), batch_size)

    # The longest go first, so that a batch that is too large for the memory fails early.
    rows = sorted(_rows(pairs, batch_size), key=lambda row: (shape(row), len(row.context)), reverse=True)
    for (_, width), group in itertools.groupby(rows, shape):
        alike = list(group)
        size = min(batch_size // width, len(alike))
        for start in range(0, len(alike), size):
            batch = alike[start : start + size]
            filled = batch + batch[-1:] * (size - len(batch))
            targets = [row.continuations + [[]] * (width - len(row.places)) for row in filled]
            scores = jax.device_get(decode.score(model, [row.context for row in filled], targets))
            for row, totals, are_greedy in zip(batch, scores.total_logprob, scores.is_greedy, strict=False):
                yield from zip(row.places, zip(totals.tolist(), are_greedy.tolist(), strict=True), strict=False)


def _rows(pairs: Sequence[Pair], most: int) -> Iterator[_Row]:
    by_context = collections.defaultdict(list)
    for place, (context, _) in enumerate(pairs):
        by_context[tuple(context)].append(place)
    for shared, places in by_context.items():
        for start in range(0, len(places), most):
            some = places[start : start + most]
            yield _Row(shared, [pairs[place][1] for place in some], some)

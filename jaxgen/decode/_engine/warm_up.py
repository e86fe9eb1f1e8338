"""Compiles every program that a kind of request can need, by running each once with nothing in it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxgen.decode._engine.batch import Batch
from jaxgen.decode._engine.footprint import row_count
from jaxgen.decode._engine.group import Group, Sizes, sizes_for
from jaxgen.decode._engine.job import Job, StateSize
from jaxgen.decode._engine.pool import Pool, StateSnapshot, copy_count
from jaxgen.decode._engine.prefill import Prefiller
from jaxgen.decode._engine.variants import Variants
from jaxgen.decode._engine.weights import Weights
from jaxgen.decode._request.shapes import ROOMY

_LONGEST = 2**17
"""The longest prompt to compile for, unless the model or the cache says otherwise."""

_EVERY_CHUNK = 673
"""A draft model prefills a prompt of this length with a chunk of each size."""


def warm_up(weights: Weights, pool: Pool, variants: Variants, batch_size: int, make_job: Callable[[int], Job]) -> None:
    job, model, footprint = make_job(1), weights.model, pool.footprint
    variants.expect(job.variant)
    most_rows = batch_size * len(job.sequences)
    counts = sorted({row_count(rows) for rows in range(1, most_rows + 1)})
    likely = 2 * most_rows * -(-(ROOMY + job.budget) // pool.pages.page_size)
    pages = footprint.usual_pool if footprint.is_bounded else min(footprint.usual_pool, likely)
    pool.pages.grow_to(max(pages, footprint.first_pool))
    pool.prepare(weights)
    for count in {copy_count(copies) for copies in range(1, most_rows + 1)}:
        pool.copy(weights, [[(0, pool.pages.size)] * count] * weights.shards)

    longest = min(footprint.cache_tokens, model.max_positions or max(model.trained_positions or 0, _LONGEST))
    if not footprint.is_bounded:  # A longer prompt would make the pool grow, which compiles anyway.
        longest = min(longest, pool.pages.size * pool.pages.page_size, 8 * ROOMY)
    lengths = [min(2**power, longest) for power in range(longest.bit_length() + 1)]
    prompts = lengths if not model.is_encoder_decoder else [job.length]
    sources = lengths if job.source_length else [0]

    compiles_at_once, weights.compiles_at_once = weights.compiles_at_once, True
    try:
        slots = lengths if not model.is_encoder_decoder else [n for n in lengths if n < 2 * (job.length + job.budget)]
        sizes = {footprint.rounded(*pair) for pair in itertools.product(slots, sources)}
        batches = {batch.size: batch for batch in _passes(weights, pool, variants, job, sorted(sizes), counts)}
    finally:
        weights.compiles_at_once = compiles_at_once

    budgets = [min(2**power, job.budget) for power in range(job.budget.bit_length() + 1)]
    for sizes_of_search in sorted({sizes_for(job, *each) for each in itertools.product(prompts, sources, budgets)}):
        if job.rules.draft_model is not None and not model.is_encoder_decoder:
            job = make_job(max(min(sizes_of_search.prompt * 5 // 8 + 1, _EVERY_CHUNK, longest - job.budget), 1))
        for count in {row_count(jobs * len(job.sequences)) // len(job.sequences) for jobs in range(1, batch_size + 1)}:
            _choices(weights, job, sizes_of_search, count, batches)


def _passes(
    weights: Weights, pool: Pool, variants: Variants, job: Job, sizes: list[StateSize], counts: list[int]
) -> Iterator[Batch]:
    """Prefills and decodes with each size of state and each number of rows. It yields the batches as it goes."""
    prefiller, one, smaller = Prefiller(weights, pool, variants), job.sequences[0], list[StateSnapshot]()
    for job.state_size in sizes:
        state, one.state = pool.footprint.state(job.state_size, job.request.inputs.features), None
        prefiller.warm_up(job, smaller)
        smaller.append(one.state)
        for count in counts:
            if count > 1 and count * state.row_bytes * weights.shards > pool.footprint.room:
                break
            batch, model = (
                Batch(job, state, weights),
                variants.model_for(weights, [job.variant] * count * weights.shards),
            )
            batch.warm_up(weights, model, pool, prefiller.state_of(job, one), count, count < counts[-1], one.is_beam)
            yield batch


def _choices(weights: Weights, job: Job, sizes: Sizes, count: int, batches: dict[int, Batch]) -> None:
    """The programs of a group of so many slots, for each batch that it may be part of."""
    group, jobs = Group(job, weights), [dataclasses.replace(job, budget=min(job.budget, sizes.new)) for _ in range(2)]
    group.add(jobs[:count], sizes, room_for=count)
    while True:
        for numbers_differ in (False, True):
            group.stack_numbers(numbers_differ)
            if job.rules.guesses:
                group.guess(jobs[:1])
            for batch in batches.values():
                for seen in batch.examples:
                    batch.seen = seen
                    jax.tree.map(np.asarray, group.choose([], batch))
            group.stop(jobs[0], [0])
        group.result(jobs[0])
        if group.sizes.new >= job.budget:
            return
        group.resize(group.size, group.sizes._replace(new=4 * group.sizes.new), jobs[0])

"""The scheduler and its pages, with no model. A slot of the pool holds the weights and the tokens that made it."""

import collections
import dataclasses
import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.requests import assert_no_page_is_lost

from jaxgen.decode._engine.batch import tiles_of
from jaxgen.decode._engine.pages import PageAllocator
from jaxgen.decode._engine.scheduler import Scheduler, Sequence

SIZE = 4


@dataclasses.dataclass(eq=False)
class Request:
    sequences: list
    shard: int = 0


def request(prompt, budget=1, samples=1):
    return Request([Sequence(list(prompt), len(prompt), len(prompt) - 1 + budget, lane) for lane in range(samples)])


class Simulation:
    """Drives a scheduler as the runner does, and checks what each pass would read."""

    def __init__(self, pages, batch_size=4, shards=1):
        self.scheduler, self.pages = Scheduler(batch_size), PageAllocator(SIZE, shards, [pages // 2, pages])
        self.pool, self.writes, self.started = collections.defaultdict(dict), 0, {}

    def step(self):
        self.started |= dict.fromkeys(self.scheduler.admit(self.pages, lambda job, shard: True))
        while any([self.prefill(job, one) for job in self.scheduler.running for one in job.sequences]):  # noqa: C419
            pass
        while job := next((j for j in self.scheduler.running if not self.scheduler.reserve(self.pages, j, 1)), None):
            newest = next(other for other in reversed(self.scheduler.running) if other.shard == job.shard)
            self.release(newest)
            self.scheduler.requeue(newest)
        for job in list(self.scheduler.running):
            for one in job.sequences:
                self.feed(job, one, one.pages, len(one.tokens) - 1, len(one.tokens))
                one.fed = len(one.tokens)
                one.tokens.append((one.lane + one.fed) % 2)
            if job.sequences[0].fed == job.sequences[0].end:
                self.release(job)
                self.scheduler.remove(job)
        assert_no_page_is_lost(self.pages, [one for job in self.scheduler.running for one in job.sequences])

    def run(self, *requests):
        self.scheduler.waiting.extend(requests)
        for step in itertools.count():
            if not (self.scheduler.waiting or self.scheduler.running):
                return
            assert step < 1000
            self.step()

    def release(self, job):
        for one in job.sequences:
            self.scheduler.release(self.pages, one)

    def prefill(self, job, one):
        """Whether anything was left to do."""
        copies = self.pages.take_copies()
        self.pool |= {(shard, new): dict(self.pool[shard, old]) for (shard, new), old in copies.items()}
        pages, limit = self.pages.readable(one.pages)
        one.fed = min(self.pages.filled(pages), limit, len(one.tokens) - 1)
        if one.fed < (end := min(limit, len(one.tokens) - 1, one.fed + 3)):
            self.feed(job, one, pages, one.fed, end)
        return bool(copies) or one.fed < len(one.tokens) - 1

    def feed(self, job, one, pages, start, end):
        for at, target in zip(range(start, end), self.pages.fill(pages, start, end), strict=True):
            if target >= 0:
                self.pool[job.shard, target][at % SIZE] = self.scheduler.version, one.tokens[: at + 1]
                self.writes += 1
        for at in range(end):
            version, tokens = self.pool[job.shard, pages[at // SIZE].index][at % SIZE]
            assert tokens == one.tokens[: at + 1]
            assert one.namespace is None or version == self.scheduler.version


prompts = st.builds(lambda ones, rest: [1] * ones + rest, st.integers(1, 11), st.lists(st.integers(0, 1), max_size=5))
requests = st.builds(request, prompts, st.integers(1, 9), st.integers(1, 3))


@settings(max_examples=300)
@given(st.lists(requests | st.sampled_from(["step", "step", "cancel", "update"]), max_size=30), st.integers(1, 2))
def test_each_sequence_reads_its_own_past_and_requests_start_in_order(events, shards):
    simulation = Simulation(18, shards=shards)
    scheduler = simulation.scheduler
    for event in events:
        if event == "step":
            simulation.step()
        elif event == "cancel" and scheduler.running:
            simulation.release(scheduler.running[0])
            scheduler.remove(scheduler.running[0])
        elif event == "update":
            scheduler.version += 1
            scheduler.forget_pages(simulation.pages)
            assert not simulation.pages.kept
        elif isinstance(event, Request):
            scheduler.waiting.append(event)
    simulation.run()
    assert list(simulation.started) == [event for event in events if isinstance(event, Request)]
    assert not simulation.pages.used


def test_a_start_is_written_once_and_reuse_is_exact_to_the_token():
    simulation, start = Simulation(40), list(range(10, 20))
    simulation.run(request([*start, 1, 1], samples=3), request([*start, 2, 2]))
    assert simulation.writes == 10 + 2 + 2
    later = request([*start[:7], 3, 3])
    simulation.run(later)
    assert (later.sequences[0].cached, simulation.writes) == (7, 14 + 2)


def test_the_page_that_was_used_longest_ago_goes_first():
    simulation = Simulation(4)
    first, second, third = ([token] * 7 for token in (5, 6, 7))
    for prompt in (first, second, first, third):
        simulation.pages.grow_to(4)
        simulation.run(request(prompt))
    assert [simulation.pages.lookup((0, 0, None), prompt)[1] for prompt in (first, second, third)] == [7, 0, 7]


@given(st.lists(st.lists(st.integers(0, 1), max_size=9), min_size=4, max_size=16))
def test_the_rows_of_a_tile_begin_with_the_same_pages(starts):
    tiles, shared = tiles_of(dict(enumerate(starts)), 16)
    assert sorted(tiles[tiles >= 0]) == np.flatnonzero(shared).tolist()
    for tile in tiles:
        assert len({(shared[row], *starts[row][: shared[row]]) for row in tile[tile >= 0]}) <= 1


def test_the_samples_of_a_prompt_form_one_tile():
    tiles, shared = tiles_of({row: [0, 1, 2 + row // 8] for row in range(16)}, 16)
    assert sorted(map(sorted, tiles[tiles[:, 0] >= 0].tolist())) == [[*range(8)], [*range(8, 16)]]
    assert shared.tolist() == [3] * 16

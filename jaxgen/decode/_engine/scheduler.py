"""Decides which requests run, and gives their sequences pages. It is plain Python, and knows no model."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from jaxgen.decode._engine.pages import Page, PageAllocator


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """One row of a pass: a hypothesis, or under guidance its twin that goes on from the negative prompt.

    Attributes:
        tokens: Its prompt, and the new tokens that the host has seen.
        end: How many tokens it will have been fed if it uses its whole budget. The last new token is never fed.
        scope: Sequences share pages only if this is equal, and so are their weights and their shard.
        expected: The length of text that its keys are rotated for, where that matters; 0 for its prompt's.
        is_beam: Whether it may take over another hypothesis's past, so that only its prompt stays as it is.
        namespace: That of its pages, or `None` if they must not be kept.
        fed: How many tokens its cache holds, after the passes that have been sent off.
        cached: How many of its tokens it did not have to prefill.
        state: While it is prefilled, the part of its cache that is not in pages.
    """

    tokens: list[int]
    prompt_length: int
    end: int
    lane: int = 0
    scope: Hashable = None
    is_beam: bool = False
    expected: int = 0
    namespace: Hashable = None
    pages: list[Page] = dataclasses.field(default_factory=list)
    fed: int = 0
    cached: int = 0
    state: Any = None

    @property
    def lasting_tokens(self) -> list[int]:
        return self.tokens[: self.prompt_length] if self.is_beam else self.tokens


class Schedulable(Protocol):
    """What the scheduler knows of a request."""

    sequences: list[Sequence]
    shard: int


J = TypeVar("J", bound=Schedulable)


class Scheduler(Generic[J]):
    """First come, first served, so no request starves.

    Attributes:
        waiting: The requests that hold no cache, the oldest first.
        running: Those that have been admitted, the oldest first.
        version: That of the weights. Pages that other weights have written to are not kept.
    """

    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.version = batch_size, 0
        self.waiting: collections.deque[J] = collections.deque()
        self.running: list[J] = []

    def admit(self, pages: PageAllocator, fits: Callable[[J, int], bool]) -> Iterator[J]:
        """Starts the oldest requests that fit. `fits` is asked whether a request has rows on a shard."""
        if not self.waiting or len(self.running) >= self.batch_size:
            return
        share = -(-min(len(self.running) + len(self.waiting), self.batch_size) // pages.shards)
        loads, headroom = [0] * pages.shards, [0] * pages.shards

        def count(job: J) -> None:
            """A page is left for each sequence that will need another, or a request would soon be preempted."""
            loads[job.shard] += 1
            headroom[job.shard] += sum(len(one.pages) * pages.page_size < one.end for one in job.sequences)

        for job in self.running:
            count(job)
        while self.waiting and len(self.running) < self.batch_size:
            job = self.waiting[0]
            needs = [self._pages_needed(pages, job, shard) for shard in range(pages.shards)]
            # A request goes where most of its prompt is, unless that shard has its share of the requests.
            order = sorted(
                range(pages.shards), key=lambda shard: (loads[shard] >= share, needs[shard][1], loads[shard])
            )
            roomy = (at for at in order if fits(job, at) and pages.has_room(at, needs[at][0] + headroom[at]))
            if (shard := next(roomy, None)) is None:
                return
            self.running.append(self.waiting.popleft())
            job.shard = shard
            for one in job.sequences:
                one.namespace, one.fed = (self.version, shard, one.scope), 0
                one.pages, one.cached = pages.allocate(shard, one.namespace, one.lasting_tokens, len(one.tokens))
            count(job)
            yield job

    def reserve(self, pages: PageAllocator, job: J, tokens: int) -> bool:
        """Gives a request's sequences the pages to be fed so many more tokens, as far as there are any."""
        for one in job.sequences:
            while len(one.pages) * pages.page_size < min(one.fed + tokens, one.end):
                if not pages.has_room(job.shard, 1):
                    return False
                one.pages.append(pages.new_page(job.shard))
        return True

    def follow(self, pages: PageAllocator, beams: list[Sequence], parents: list[int]) -> None:
        """Gives each beam its parent's tokens and full pages. The device has copied the page that is not yet full."""
        full = slice((beams[0].prompt_length - 1) // pages.page_size, len(beams[0].tokens) // pages.page_size)
        old = [(beam.tokens, beam.pages[full]) for beam in beams]
        for beam, parent in zip(beams, parents, strict=True):
            beam.tokens, beam.pages[full] = list(old[parent][0]), old[parent][1]
        pages.exchange(
            [page for _, held in old for page in held], [page for beam in beams for page in beam.pages[full]]
        )

    def release(self, pages: PageAllocator, one: Sequence, *, keeps: bool = True) -> None:
        """Takes a sequence's pages away. With `keeps`, later requests may find its new tokens in them too."""
        if keeps and one.namespace is not None and not one.is_beam:
            pages.keep(one.namespace, one.tokens, one.pages, one.fed)
        else:
            pages.release(one.pages)
        one.pages, one.state = [], None

    def requeue(self, job: J) -> None:
        """Puts a request at the head of the queue."""
        self.remove(job)
        self.waiting.appendleft(job)

    def remove(self, job: J) -> None:
        if job in self.running:
            self.running.remove(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def forget_pages(self, pages: PageAllocator) -> None:
        """After a change of weights: no page that exists now will be shared with a later request."""
        pages.forget_all()
        for job in self.running:
            for one in job.sequences:
                one.namespace = None

    def _pages_needed(self, pages: PageAllocator, job: J, shard: int) -> tuple[int, int]:
        """At most how many unused pages a request would take on a shard, and how many of those are new."""
        size, taken, unfilled = pages.page_size, 0, 0
        for one in job.sequences:
            own = -(-len(one.tokens) // size)
            if one.lane != job.sequences[0].lane:
                own -= one.prompt_length // size  # It shares the prompt's pages with its sibling.
            else:
                known, length = pages.lookup((self.version, shard, one.scope), one.lasting_tokens)
                own -= length // size
                taken += sum(not page.users for page in known[: length // size])
            unfilled += own
        return taken + unfilled, unfilled

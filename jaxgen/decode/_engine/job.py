"""One request inside the engine: what was asked for, and how far it has got."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._engine.images import by_digest
from jaxgen.decode._engine.rules import Rules
from jaxgen.decode._engine.scheduler import Sequence
from jaxgen.decode._engine.variants import Variant
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.request import Request
from jaxgen.strategies._prompts import Prompts


class NewTokens(NamedTuple):
    """Some tokens of one result that have become final. The last two fields are empty without `top_logprobs`."""

    tokens: list[int]
    logprobs: list[float]
    top_tokens: Any = ()
    top_logprobs: Any = ()


class Report(NamedTuple):
    """What the host needs of a step: arrays with a row for each slot of a group, or lists for one job.

    The per-token fields start where each hypothesis stood before the step.
    """

    counts: Any  # [n, 4]: the length, whether it runs, its parent, and the next step's token.
    tokens: Any  # [n, new]
    logprobs: Any  # [n, new]
    tops: Any  # With `top_logprobs`: the tokens and their log-probabilities.
    committed: Any  # Where results are ranked: the common start of those that may still win.

    def of_slots(self, slots: list[int]) -> Iterator["Report"]:
        """Waits for the device."""
        counts, tokens, logprobs, *tops = (np.asarray(field)[slots].tolist() for field in (*self[:3], *self.tops))
        committed = [np.asarray(field)[slots] for field in self.committed]
        optional = (zip(*fields, strict=True) if fields else itertools.repeat(()) for fields in (tops, committed))
        return map(Report, counts, tokens, logprobs, *optional)


class StateSize(NamedTuple):
    """The slots in a row's state, which is the part of its cache that is not in pages: for tokens, and for a source."""

    slots: int = 1
    source: int = 0

    def holds(self, other: "StateSize") -> bool:
        return self.slots >= other.slots and self.source >= other.source


@dataclasses.dataclass(frozen=True)
class Client:
    """What the sender of a request wants beyond its result.

    Attributes:
        listener: Gets a result's index and its new tokens, and says whether that result must stop.
        turn_start: Finds how much of the prompt the next turn of its chat will begin with.
    """

    listener: Callable[[int, NewTokens], bool] | None = None
    turn_start: Callable[[], int] | None = None


@dataclasses.dataclass(eq=False)
class Job:
    """A request. The device holds its search and its cache; this is what the host needs to schedule and feed it.

    Attributes:
        prompt: The whole prompt, after any prefix, as one row of NumPy arrays.
        key: The data of its random key.
        budget: The most new tokens.
        shared_length: The longest prompt whose keys do not depend on what follows. A longer one shares no page.
        ids: The prompt's tokens, by which its pages are found.
        variant: What its model adds to the engine's.
        is_alone: Whether it shares no program with others, after one that it did share has raised.
        sent: For each result, the tokens that the listener has had.
        cached_tokens: How many tokens of its prompt it did not have to prefill; `None` until that is known.
        version: That of the weights in its latest step.
        sequences: Those that still need a cache, lane by lane.
        steps: How many tokens the host has seen chosen for each hypothesis that still runs.
        is_ahead: Whether a pass has been sent off for which no token has been chosen yet.
        prefixes: With `return_prefix`, those of the lanes that have ended.
    """

    rules: Rules
    request: Request
    client: Client
    prompt: Prompts
    key: np.ndarray | None
    budget: int
    shared_length: float
    ids: list[int]
    variant: Variant | None = None
    is_alone: bool = False
    is_cancelled: bool = False
    sent: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    cached_tokens: int | None = None
    version: int = 0
    shard: int = 0
    state_size: StateSize = dataclasses.field(default_factory=StateSize)
    result: Generation | None = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.images = by_digest(self.request.inputs.images)
        self.length, self.width = len(self.ids), self.rules.plan.strategy.width
        self.twins = 1 if self.rules.plan.guidance_scale is None else 2  # The sequences of each lane.
        self.source_length = 0 if self.prompt.source_mask is None else int(self.prompt.source_mask.sum())
        self.restart()

    def restart(self) -> None:
        """Goes back to before the first step."""
        prefix, negative, reorders = (
            self.request.inputs.prefix,
            self.request.negative,
            self.rules.plan.strategy.reorders,
        )
        prompts = [(self.ids, self._scope(self.ids, prefix))]
        if self.twins > 1:  # As in transformers, the default is the prompt's last token.
            ids = self.ids[-1:] if negative is None else negative.ids[0][negative.mask[0]].tolist()
            prompts.append((ids, self._scope(ids, None)))
        self.sequences = [
            Sequence(list(ids), len(ids), len(ids) - 1 + self.budget, lane, scope, reorders)
            for lane in range(self.width)
            for ids, scope in prompts
        ]
        self.steps, self.is_ahead = 0, False
        self.offered: dict[int, int] = {}
        self.prefixes: dict[int, Prefix] = {}

    def absorb(self, report: Report) -> tuple[list[tuple[int, NewTokens]], list[int], int]:
        """Takes a step's tokens. It returns each result's final ones, the lanes that have ended, and a count."""
        news, ended, count, before = [], [], 0, self.steps
        for at, one in enumerate(self.sequences):
            length, runs, _, newest = report.counts[one.lane]
            if one.is_beam:
                one.tokens.append(newest)
            else:
                tokens = report.tokens[one.lane][: length - before]
                one.tokens += tokens
                if not runs or self.rules.guesses:  # The device has left it out of the next pass, if there was one.
                    one.fed = len(one.tokens) - bool(tokens)
            if at % self.twins:
                continue
            count, self.steps = count + max(length - before, 0), max(self.steps, length)
            if not runs:
                ended.append(one.lane)
            if not (one.is_beam or report.committed):
                tops = [field[one.lane][: len(tokens)] for field in report.tops] if report.tops else ()
                news.append((one.lane, NewTokens(tokens, report.logprobs[one.lane][: len(tokens)], *tops)))
        if one.is_beam:  # Beams end together.
            self.steps, ended = before + 1, ended if len(ended) == self.width else []
        if report.committed:
            tokens, logprobs, length = report.committed
            part = slice(self.offered.get(0, 0), length)
            news = [(0, NewTokens(tokens[part].tolist(), logprobs[part].tolist()))]
        return news, ended, count

    def offer(self, index: int, new: NewTokens) -> bool:
        """Passes a result's next tokens to the listener, but for those that it had before the job was run again."""
        if self.client.listener is None or not new.tokens:
            return False
        sent, at = self.sent.setdefault(index, []), self.offered.get(index, 0)
        self.offered[index] = at + len(new.tokens)
        if repeated := sent[at : at + len(new.tokens)]:
            if repeated != new.tokens[: len(repeated)]:
                raise RuntimeError("the request was run again after an interruption, and gave other tokens than before")
            new = NewTokens._make(field[len(repeated) :] for field in new)
        stops = self.client.listener(index, new)
        sent += new.tokens  # Only now, or an interruption of the listener would lose them.
        return stops

    def _scope(self, ids: list[int], prefix: Prefix | None) -> Hashable:
        """Whom a prompt shares its pages with: only its siblings, or all with the same prefix and variant."""
        if len(ids) > self.shared_length:
            return object()
        return prefix and weakref.ref(prefix), self.variant and self.variant.stamp

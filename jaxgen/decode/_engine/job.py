"""One request inside the engine: what was asked for, and how far it has got."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgen.decode._decoding.results import Generation
from jaxgen.decode._engine.rules import Rules
from jaxgen.decode._engine.store import LONG_START, common_length
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.request import Request
from jaxgen.strategies._prompts import Prompts


class NewTokens(NamedTuple):
    """Some tokens of one result that have become final. The last two fields are empty without `top_logprobs`."""

    tokens: list[int]
    logprobs: list[float]
    top_tokens: list[list[int]]
    top_logprobs: list[list[float]]


@dataclasses.dataclass(frozen=True)
class Client:
    """What the sender of a request wants beyond its result.

    Attributes:
        listener: Gets a result's index and its new tokens, and says whether that result must stop.
        starts: The lengths of the prompt's starts that must be kept for later requests.
        turn_start: Finds how much of the prompt the next turn of its chat will begin with.
    """

    listener: Callable[[int, NewTokens], bool] | None = None
    starts: Sequence[int] = ()
    turn_start: Callable[[], int] | None = None


@dataclasses.dataclass(eq=False)
class Job:
    """A request. The device holds its search and its cache; this is what the host needs to schedule and feed it.

    Attributes:
        prompt: The whole prompt, after any prefix, as one row of NumPy arrays.
        ids: Its tokens after that prefix.
        key: The data of its random key.
        budget: The most new tokens.
        forks: Whether its hypotheses share a row of the cache. If not, each has its own.
        page_size: That of the pool that it runs in; 0 if it runs in rows, for which its whole budget is set aside.
        shared: The tokens at its start that it holds together with other jobs.
        is_alone: Whether it shares no program with others, after one that it did share has raised.
        sent: For each result, the tokens that the listener has had.
        outputs: How many results it has.
        cached_tokens: How many tokens of its prompt were in the store; `None` before it is admitted.
        shelf: That of the store for the weights that made its cache.
    """

    rules: Rules
    request: Request
    client: Client
    prompt: Prompts
    ids: list[int]
    key: np.ndarray | None
    budget: int
    forks: bool = False
    page_size: int = 0
    shared: int = 0
    is_alone: bool = False
    is_cancelled: bool = False
    sent: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    outputs: int = 1
    cached_tokens: int | None = None
    shelf: Any = None
    result: Generation | None = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.length, self.width = int(self.prompt.lengths[0]), self.rules.plan.strategy.width
        negative = self.request.negative
        self.longest = self.length if negative is None else max(self.length, int(negative.known_lengths[0]))
        self.reset()

    def reset(self) -> None:
        """Goes back to before the first step."""
        self.steps, self.running = 0, [True] * self.width
        self.newest = [int(self.prompt.last_token[0, 0])] * self.width
        self.fed = [self.length - 1] * self.width
        self.tokens: list[list[int]] = [[] for _ in range(self.width)]  # Not kept for hypotheses that are reordered.
        self.offered: dict[int, int] = {}
        self.prefixes: dict[int, Prefix] = {}

    @property
    def is_done(self) -> bool:
        return self.result is not None or self.error is not None

    @property
    def can_pause(self) -> bool:
        return self.page_size > 0

    @property
    def cost(self) -> int:
        if self.page_size:
            return sum(self.running) * -(-(self.length + self.steps) // self.page_size) * self.page_size
        return self.most_tokens(self.forks) - self.shared * (1 if self.forks else self.width)

    def shares_with(self, other: "Job") -> int:
        common = common_length(self.ids, other.ids)
        return common if common >= max(LONG_START, self.budget) else 0

    def most_tokens(self, forks: bool) -> int:
        """What its cache holds if it uses its whole budget."""
        tokens = self.longest * (1 if forks else self.width) + self.width * (self.budget + self.rules.guesses)
        return tokens * (1 if self.rules.plan.guidance_scale is None else 2)

    @property
    def slots_needed(self) -> int:
        """The slots of its own that each hypothesis needs for the next step."""
        return (0 if self.forks else self.longest - self.shared) + self.steps + self.rules.guesses + self.forks

    def offer(self, index: int, new: NewTokens) -> bool:
        """Passes a result's next tokens to the listener, but for those that it had before the job was run again."""
        if self.client.listener is None or not new.tokens:
            return False
        sent, at = self.sent.setdefault(index, []), self.offered.get(index, 0)
        self.offered[index], repeated = at + len(new.tokens), sent[at : at + len(new.tokens)]
        if repeated != new.tokens[: len(repeated)]:
            raise RuntimeError("the request was run again after an interruption, and gave other tokens than before")
        stops = self.client.listener(index, NewTokens._make(field[len(repeated) :] for field in new))
        sent += new.tokens[len(repeated) :]  # Only now, or an interruption of the listener would lose them.
        return stops

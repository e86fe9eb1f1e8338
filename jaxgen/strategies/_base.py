"""The strategy protocol."""

from typing import ClassVar

from jaxtyping import Array, Bool, Float

from jaxgen._core.types import Tree
from jaxgen.strategies._frontier import Frontier
from jaxgen.strategies._hypotheses import FinishReason, Hypotheses
from jaxgen.transforms._base import Padded, Setup
from jaxgen.transforms._context import Context
from jaxgen.transforms._settings import check_settings


class Strategy(Padded):
    """Base class of search methods. A subclass is a frozen dataclass and a pytree, and needs only `step`.

    Fields are traced; declare one as `jax.tree.static()` if it sets a shape. A strategy's state is any pytree of arrays
    with one row per prompt. A prompt is done when none of its live hypotheses is running.

    Attributes:
        reorders: Whether `step` may move a hypothesis to another lane, so that caches must follow parents. True is
            always correct; false is faster for a strategy that never does.
        sums_logits: Whether transformed values are added up as they are. If so, transforms are given
            log-probabilities, as in transformers' beam search; otherwise they are given raw logits.
        takes_padding: As for a `Transform`.

    Example:
        ```python
        class RunnerUp(decode.Strategy):
            def step(self, state, frontier):
                scores, tokens = jax.lax.top_k(jax.nn.log_softmax(frontier.logits), 2)
                return state, frontier.extend(tokens[..., 1], scores[..., 1])


        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, strategy=RunnerUp())
        ```
    """

    reorders: ClassVar[bool] = True
    sums_logits: ClassVar[bool] = False

    @property
    def width(self) -> int:
        """The number of live hypotheses per prompt."""
        return 1

    @property
    def samples(self) -> bool:
        """Whether the strategy needs a key, and a config's temperature and truncation apply."""
        return False

    @property
    def ranks(self) -> bool:
        """Whether the results may be other than the live hypotheses, each in its own lane."""
        return self.reorders or type(self).results is not Strategy.results

    def check(self, setup: Setup) -> None:
        """Runs on the host before anything compiles, and raises if the strategy cannot serve this run."""
        check_settings(self, setup.batch_size)

    def init(self, live: Hypotheses, context: Context) -> tuple[Tree, Hypotheses]:
        """Returns the first state and the first live hypotheses, given `width` empty running ones per prompt."""
        return None, live

    def step(self, state: Tree, frontier: Frontier) -> tuple[Tree, Hypotheses]:
        """Returns the next state and `width` live hypotheses, made with `frontier.extend`."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, state, frontier)")

    def stop(
        self, state: Tree, live: Hypotheses, mask: Bool[Array, "batch n"], reason: FinishReason
    ) -> tuple[Tree, Hypotheses]:
        """Ends the marked live hypotheses from outside: for `Stream.finish`, or to finalize an unfinished run."""
        return state, live.end(mask, reason)

    def results(self, state: Tree, live: Hypotheses) -> tuple[Hypotheses, Float[Array, "batch results"]]:
        """Returns the hypotheses to hand out, in order, and their scores; `-inf` marks a spare lane.

        Before a prompt is done, it returns the ended hypotheses that may still be handed out.
        """
        return live, live.totals

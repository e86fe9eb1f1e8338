"""A recorded model as a `decode.Model`."""

import dataclasses
import json
from typing import Any

from jaxtyping import Array, Float

from jaxgen._core.pytree import PyTree, static
from jaxgen._core.types import Tree
from jaxgen._protocols.model import Model
from jaxgen.models._bridge.interpreter import run_rows, run_stage, run_stage_keeping_cache
from jaxgen.models._bridge.stages import StageCall
from jaxgen.models._caches import Caches


@dataclasses.dataclass(frozen=True, repr=False)
class Definition:
    """All of a model but its weights. Models with equal ones share their compiled programs."""

    body: tuple[StageCall, ...]
    head: StageCall
    hidden_shape: tuple[int, ...]
    generation_config: str
    # They are not leaves, so that an optimiser does not change them.
    buffers: dict[str, Array] = dataclasses.field(compare=False)
    buffers_digest: bytes


class BridgedModel(PyTree, Model):
    """A model from `from_transformers`.

    Attributes:
        weights: The parameters that it uses, under PyTorch's names. Tied ones have their first name only.
        dtype: That of the cache and of the products.
    """

    weights: dict[str, Array]
    _definition: Definition = static()
    dtype: str = static()
    vocab_size: int = static()
    eos_token_id: tuple[int, ...] = static()
    pad_token_id: int | None = static()
    max_positions: int | None = static()
    trained_positions: int | None = static()

    resizable_cache = True
    prompt_count = None
    rope_switch_length = None
    rope_is_dynamic = False

    __repr__ = Model.__repr__

    @property
    def generation_config(self) -> dict[str, Any]:  # type: ignore[override]
        """The model's own generation settings, as a new dict."""
        return json.loads(self._definition.generation_config)

    def init_cache(self, batch: int, slots: int, encoded: Tree = None) -> Caches:
        return Caches(tuple(call.stage.empty_memory(batch, slots, self.dtype) for call in self._definition.body))

    def __call__(self, tokens: Array, positions: Array, mask: Array, cache: Caches) -> tuple[Array, Caches]:
        return self._pass(run_stage_keeping_cache, tokens, positions, mask, cache)

    def call_compiled(
        self, tokens: Array, positions: Array, mask: Array, cache: Caches, *, hidden: bool
    ) -> tuple[Array, Caches]:
        return self._pass(run_stage, tokens, positions, mask, cache, hidden=hidden)

    def _pass(
        self, run: Any, tokens: Array, positions: Array, mask: Array, cache: Caches, *, hidden: bool = True
    ) -> tuple[Any, Caches]:
        values, members, body = {0: tokens, 1: positions}, list(cache.members), self._definition.body
        for at, call in enumerate(body):
            if hidden or at < len(body) - 1 or call.stage.states or call.stage.attention:
                inputs = self._shared(call), [values[number] for number in call.reads], positions, mask, members[at]
                members[at], results = run(*inputs, stage=call.stage, dtype=self.dtype)
                values.update(zip(call.writes, results, strict=True))
                for number in call.frees:
                    del values[number]
        states = values[self._definition.head.reads[0]].reshape(*mask.shape, -1) if hidden else None
        return states, Caches(tuple(members))

    def logits(self, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        head, rows = self._definition.head, hidden.reshape(-1, *self._definition.hidden_shape)
        logits = run_rows(head.stage, self._shared(head), [rows], self.dtype)[0]
        return logits.reshape(*hidden.shape[:-1], self.vocab_size)

    def _shared(self, call: StageCall) -> list[Array]:
        return [self.weights[name] if name in self.weights else self._definition.buffers[name] for name in call.shared]

"""`Session`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from jaxgen.text._kept_prefix import KeptPrefix
from jaxgen.text._prompts.forms import Prompt
from jaxgen.text._results import PipelineOutput, ScoredText, TextChunk

if TYPE_CHECKING:
    from jaxgen.text._pipeline import Pipeline


class Session:
    """A pipeline that keeps the model's cache from one call to the next. `Pipeline.session` makes one.

    Pass the whole prompt or chat each time. The model reads only what follows the longest start that it has in common
    with the last call's prompt and result, so the history may be edited. The results are those of the pipeline.

    Example:
        ```python
        pipe = jaxgen.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        session, chat = pipe.session(), []
        for question in ("Name a river.", "How long is it?"):
            chat.append({"role": "user", "content": question})
            answer = session(chat, max_new_tokens=16).generations[0][0]
            chat.append({"role": "assistant", "content": answer.text})
        ```
    """

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline, self._kept_prefix = pipeline, KeptPrefix()

    def __call__(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> PipelineOutput:
        """As `Pipeline.__call__`. With several prompts or results, it keeps the start that the prompts share."""
        return self._pipeline._with(self._kept_prefix)(prompts, generation_config, **arguments)

    def stream(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> Iterator[TextChunk]:
        """As `Pipeline.stream`. A stream that is left early keeps nothing new."""
        return self._pipeline._with(self._kept_prefix).stream(prompts, generation_config, **arguments)

    def score(
        self, prompts: Prompt | Iterable[Prompt], continuations: str | Iterable[str] | None = None, **arguments: Any
    ) -> list[ScoredText]:
        """As `Pipeline.score`. It keeps the start that the prompts share."""
        return self._pipeline._with(self._kept_prefix).score(prompts, continuations, **arguments)

    def reset(self) -> None:
        """Frees the cache."""
        self._kept_prefix = KeptPrefix()

"""`Pipeline`."""

import datetime
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Self

from jax.sharding import Mesh

from jaxgen._arguments import whole_number
from jaxgen._model import Model
from jaxgen.config._read import read_config
from jaxgen.decode._inputs import checked_model
from jaxgen.text import _schedule, _scoring
from jaxgen.text._call import BATCH_SIZE, Call, Job
from jaxgen.text._inputs import InputRules
from jaxgen.text._prompts import Prompt, blame, each_prompt, render
from jaxgen.text._results import GeneratedText, PipelineOutput, ScoredText, TextChunk
from jaxgen.text._tokenizer import Tokenizer, load_tokenizer


class Pipeline:
    """A model and its tokenizer: text in, text out. It keeps no state between calls, so threads may share one.

    Args:
        model: From `jaxgen.load_model`, or any `decode.Model`.
        tokenizer: A transformers tokenizer.
        generation_config: For calls that bring none of their own: a `transformers.GenerationConfig`, a dict, a JSON
            file or a folder. It overrides the checkpoint's.
    """

    def __init__(self, model: Model, tokenizer: Any, generation_config: Any = None) -> None:
        self.model = checked_model(model)
        self.generation_config = read_config(
            {} if generation_config is None else generation_config, excused=model.generation_config
        )
        self._tokenizer = Tokenizer(tokenizer)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        generation_config: Any = None,
        *,
        dtype: Any = "float32",
        quantize: str | None = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
    ) -> Self:
        """Loads a checkpoint and its tokenizer.

        Args:
            name: A name on the Hugging Face Hub, or a folder.
            generation_config: As for `Pipeline`.
            dtype: As for `jaxgen.load_model`.
            quantize: As for `jaxgen.load_model`.
            mesh: As for `jaxgen.load_model`.
            revision: A branch, tag or commit on the Hub.
        """
        from jaxgen.models import load_model

        model = load_model(name, dtype=dtype, quantize=quantize, mesh=mesh, revision=revision)
        return cls(model, load_tokenizer(name, revision), generation_config)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._tokenizer.wrapped

    def __call__(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> PipelineOutput:
        """Generates for one prompt or many. Every prompt is checked before any work is done.

        Args:
            prompts: A string, a list of chat messages, or any number of those. If a chat's last message is the
                assistant's, the model goes on with it.
            generation_config: Replaces the pipeline's.
            **arguments: Any field of a generation config, which overrides the config, and those below. With no length
                from anywhere, a prompt gets up to 256 new tokens within the model's context.

        Keyword Args:
            transform (Transform): Runs after the config's penalties, and before its temperature and truncation.
            strategy (Strategy): Replaces the config's search settings.
            draft (PromptLookup | DraftModel): Guesses tokens ahead, which changes the speed and not the result.
            seed (int | list[int]): With one, prompt i draws from `fold_in(key(seed), i)`; with one per prompt, from
                `key(seed[i])`. Without it, each call draws anew.
            stop (str | list[str]): Strings that end a result, and are left out of its text.
            bad_words (str | list[str]): Words to ban, as the tokenizer spells them with and without a space before.
            choices (list[str]): The text must be one of these.
            regex (str): The text must match this pattern.
            json_schema (dict | str | type): The text must be JSON that fits this schema or pydantic model.
            include_prompt (bool): Start each text with its prompt.
            skip_special_tokens (bool): Leave special tokens out of the text; true by default.
            batch_size (int): The most prompts that run at once; 16 by default.
            progress (bool): Show a progress bar on standard error.

        Raises:
            PromptError: A prompt is malformed or too long. It is a `ValueError` that has the prompt's index.
            ValueError: An argument has a bad value, or one value per prompt.
            TypeError: An argument has a bad type.
        """
        call, listed = self._call(generation_config, arguments), list(each_prompt(prompts))
        # The longest go first, so that a request that is too large for the memory fails at the start.
        jobs = sorted(_all_jobs(call, listed), key=lambda job: -len(job.ids))
        results = dict(_schedule.complete(call, jobs, len(jobs)))
        now = datetime.datetime.now(datetime.UTC)
        return PipelineOutput(now, listed, [results[index] for index in range(len(listed))])

    def as_completed(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> Iterator[tuple[int, list[GeneratedText]]]:
        """Like a call, but yields `(index, results)` as each prompt finishes, and reads prompts only as it needs them.

        It is for long jobs: memory is bounded by the batch, and an error or an interruption loses nothing that was
        yielded. At a bad prompt, it finishes those before it and then raises `PromptError`.
        """
        call, each = self._call(generation_config, arguments), each_prompt(prompts)
        total = None
        if isinstance(prompts, Sized):
            total = sum(1 for _ in each_prompt(prompts))
            call.seeds.require_count(total)
        return _schedule.complete(call, itertools.starmap(call.job, enumerate(each)), total)

    def stream(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> Iterator[TextChunk]:
        """Like a call, but yields the text in chunks as it becomes final. Leaving the loop stops the work.

        The chunks of different prompts and sequences are interleaved. Under beam search, the best result's text is
        final once every beam that can still win starts with it, and the other results follow at the end.
        """
        call = self._call(generation_config, arguments)
        return _schedule.stream(call, _all_jobs(call, list(each_prompt(prompts))))

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        continuations: str | Iterable[str] | None = None,
        *,
        window: int | None = None,
        stride: int | None = None,
        batch_size: int = BATCH_SIZE,
        progress: bool = False,
    ) -> list[ScoredText]:
        """Scores each continuation after its prompt or, with no continuations, each text by itself.

        A decoder's prompt and continuation are tokenised as one text, and scored from the first token that is not the
        prompt's own. An encoder-decoder's continuation is its whole output, the end token included. A text by itself
        may have any length, and its first token has no score.

        Args:
            prompts: A string, a list of chat messages, or any number of those.
            continuations: One for each prompt. A prompt or a continuation that is not in a list goes with all the
                others.
            window: For texts by themselves: how many tokens the model sees at once; its context by default.
            stride: How far the window moves each time; half of it by default. Less is slower, and gives each token
                more context.
            batch_size: The most rows that run at once.
            progress: Show a progress bar on standard error.

        Raises:
            PromptError: A prompt or its continuation is malformed, empty or too long.
        """
        batch_size, listed = whole_number("batch_size", batch_size, 1), list(each_prompt(prompts))
        rules = InputRules(self.model, self._tokenizer, read_config(self.generation_config or {}))
        passages = []
        if continuations is None:
            sizes = _scoring.windows(rules, window, stride)
            for index, text in enumerate(listed):
                with blame(index):
                    passages.append(_scoring.whole_text(rules, render(self._tokenizer, text), *sizes))
        elif window is not None or stride is not None:
            raise ValueError("window and stride are for texts by themselves, not for continuations")
        else:
            for index, (prompt, text) in enumerate(_pairs(listed, listed == [prompts], continuations)):
                with blame(index):
                    passages.append(_scoring.continuation(rules, render(self._tokenizer, prompt), text))
        return _scoring.score(self.model, passages, batch_size, progress)

    def perplexity(
        self,
        text: str,
        stride: int | None = None,
        *,
        window: int | None = None,
        batch_size: int = BATCH_SIZE,
        progress: bool = False,
    ) -> float:
        """The perplexity of a text of any length, by a sliding window. The arguments are those of `score`."""
        if not isinstance(text, str):
            raise TypeError(f"text must be one string, got {type(text).__name__}; for several, use score")
        return self.score(text, window=window, stride=stride, batch_size=batch_size, progress=progress)[0].perplexity

    def _call(self, generation_config: Any, arguments: dict[str, Any]) -> Call:
        config = self.generation_config if generation_config is None else generation_config
        return Call(self.model, self._tokenizer, config, **arguments)


def _all_jobs(call: Call, prompts: Sequence[Prompt]) -> list[Job]:
    call.seeds.require_count(len(prompts))
    return [call.job(index, prompt) for index, prompt in enumerate(prompts)]


def _pairs(prompts: list[Prompt], is_one_prompt: bool, continuations: Any) -> Iterable[tuple[Prompt, str]]:
    texts = list(each_prompt(continuations, "continuations"))
    if is_one_prompt or isinstance(continuations, str):
        return itertools.product(prompts, texts)
    if len(prompts) != len(texts):
        raise ValueError(f"there are {len(texts)} continuations for {len(prompts)} prompts: pass one each")
    return zip(prompts, texts, strict=True)

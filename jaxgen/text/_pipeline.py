"""`Pipeline`, and `Session`, which is a pipeline that keeps its cache."""

import copy
import datetime
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxgen._core.arguments import whole_number
from jaxgen._protocols.model import Model
from jaxgen.config._read import read_config
from jaxgen.decode._engine.pool import KeptPool
from jaxgen.decode._request.inputs import checked_model
from jaxgen.text import _running
from jaxgen.text._call import BATCH_SIZE, Call, Task
from jaxgen.text._engine import Engine
from jaxgen.text._loading import load
from jaxgen.text._prompts.chats import Message, Tool, template_arguments
from jaxgen.text._prompts.episodes import Episode
from jaxgen.text._prompts.forms import Prompt, each_prompt
from jaxgen.text._prompts.intake import Intake
from jaxgen.text._results import GeneratedText, PipelineOutput, ScoredText, TextChunk
from jaxgen.text._scoring.labels import classify_texts
from jaxgen.text._scoring.passages import passages, score_passages
from jaxgen.text._tokens.languages import Languages
from jaxgen.text._tokens.tokenizer import Tokenizer
from jaxgen.text._transcribe import Transcriber, checked_sounds

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Pipeline:
    """A model and its tokenizer: text in, text out. It keeps no state between calls, so threads may share one.

    Within a call, a long start that prompts share is prefilled once. To keep the cache between calls, use `session` or
    `engine`.

    Args:
        model: From `jaxgen.load_model`, or any `decode.Model`.
        tokenizer: A transformers tokenizer; or for a model that sees images, its processor.
        generation_config: For calls that bring none of their own: a `transformers.GenerationConfig`, a dict, a JSON
            file or a folder. It overrides the checkpoint's.

    Example:
        ```python
        pipe = jaxgen.Pipeline.from_pretrained("distilbert/distilgpt2")
        print(pipe("Once upon a time", max_new_tokens=12).generations[0][0].text)
        ```
    """

    _kept: KeptPool | None = None  # Only a session keeps its pool of pages between calls.

    def __init__(self, model: Model, tokenizer: "PreTrainedTokenizerBase", generation_config: Any = None) -> None:
        self.model = checked_model(model)
        self.generation_config = read_config(
            {} if generation_config is None else generation_config, excused=model.generation_config
        )
        self._processor = tokenizer if hasattr(tokenizer, "image_processor") else None
        self._tokenizer = Tokenizer(tokenizer if self._processor is None else tokenizer.tokenizer).wrapped
        if self._processor is not None and self._processor.chat_template not in (None, self._tokenizer.chat_template):
            self._tokenizer = copy.copy(self._tokenizer)
            self._tokenizer.chat_template = self._processor.chat_template

    def __repr__(self) -> str:
        return f"<Pipeline of {self.model!r}, with {type(self._processor or self._tokenizer).__name__}>"

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        generation_config: Any = None,
        *,
        dtype: DTypeLike = "float32",
        quantize: str | None = None,
        cache_dtype: str | None = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        bridge: bool = False,
        vision: bool = False,
    ) -> Self:
        """Loads a checkpoint and its tokenizer.

        Args:
            name: A name on the Hugging Face Hub, or a folder. A PEFT adapter with no tokenizer gets its base's.
            generation_config: As for `Pipeline`.
            dtype: As for `jaxgen.load_model`.
            quantize: As for `jaxgen.load_model`.
            cache_dtype: As for `jaxgen.load_model`.
            mesh: As for `jaxgen.load_model`.
            revision: A branch, tag or commit on the Hub.
            subfolder: Where in the repository or folder the model and its tokenizer are.
            token: As for `jaxgen.load_model`.
            cache_dir: As for `jaxgen.load_model`.
            adapter: As for `jaxgen.load_model`. The tokenizer is still that of `name`.
            bridge: As for `jaxgen.load_model`.
            vision: As for `jaxgen.load_model`. The checkpoint's processor is then loaded too.
        """
        location = {"revision": revision, "subfolder": subfolder, "token": token, "cache_dir": cache_dir}
        options = {"dtype": dtype, "quantize": quantize, "cache_dtype": cache_dtype, "mesh": mesh, "adapter": adapter}
        return cls(*load(name, location, **options, bridge=bridge, vision=vision), generation_config)

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The transformers tokenizer."""
        return self._tokenizer

    @property
    def processor(self) -> Any:
        """The transformers processor that prepares images, or `None`."""
        return self._processor

    def __call__(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> PipelineOutput:
        """Generates for one prompt or many. Every prompt is checked before any work is done.

        Args:
            prompts: A string, a chat, a list of token ids, an `Episode`, or any number of those. A chat is a list of
                messages, whose parts may be images; if the last is the assistant's, the model goes on with it. A prompt
                with settings of its own is a dict of `prompt` or `messages` and any of the arguments below, which
                override the call's.
            generation_config: Replaces the pipeline's.
            **arguments: Any field of a generation config, which overrides the config, and those below. With no length
                from anywhere, a prompt gets up to 256 new tokens within the model's context.

        Keyword Args:
            model (Model): The pipeline's own model with LoRA factors, or under `intervene`. Prompts with different
                ones run in one batch.
            transform (Transform): Runs after the config's penalties, and before its temperature and truncation.
            strategy (Strategy): Replaces the config's search settings.
            draft (PromptLookup | DraftModel): Guesses tokens ahead, which changes the speed and not the result.
            stop_when (Callable): Ends a result where it is true, as in `decode.generate`.
            prune_when (Callable): The same, with the finish reason `"pruned"`.
            top_logprobs (int): Also return this many of the likeliest tokens at each position.
            seed (int | list[int]): With one, prompt i draws from `fold_in(key(seed), i)`; with one per prompt, from
                `key(seed[i])`. Without it, each call draws anew.
            stop (str | list[str]): Strings that end a result, and are left out of its text.
            bad_words (str | list[str]): Words to ban, as the tokenizer spells them with and without a space before.
            choices (list[str]): The text must be one of these.
            regex (str): The text must match this pattern.
            json_schema (dict | str | type): The text must be JSON that fits this schema or pydantic model.
            grammar (str): The text must follow this grammar, in Lark's syntax or GBNF.
            thinking_budget (int): The most tokens of thought. The model's closing tag follows, and then the answer.
                With this, or if the prompt ends inside a thought, a constraint holds for that answer.
            tool_choice (str): `"auto"`, `"none"`, `"required"` or a tool's name. Each call that is begun then names
                one of `tools`, fits its schema, and is finished. By default nothing is constrained.
            parallel_tool_calls (bool): With a `tool_choice`, false allows at most one call.
            strict_only (bool): With a `tool_choice`, hold only the tools that are marked `strict` to their schemas.
            continue_final_message (bool): False begins a new turn after a last message of the assistant's.
            negative_prompt (str | list): One prompt, from which `guidance_scale` steers all the others away.
            tools (list): JSON schemas or functions, for the chat template.
            chat_template_kwargs (dict): The template's other variables, such as `enable_thinking`.
            response_template (dict): How an answer is parsed into its `message`, in transformers' format. By default
                the tokenizer's, or that of its family.
            src_lang (str): For mBART, M2M100 and NLLB: the code of the prompts' language.
            tgt_lang (str): The code of the language to write in.
            include_prompt (bool): Start each text with its prompt.
            skip_special_tokens (bool): Leave special tokens out of the text; true by default.
            batch_size (int): The most prompts that run at once; 16 by default.
            progress (bool): Show a progress bar on standard error.

        Raises:
            PromptError: A prompt is malformed or too long. It is a `ValueError` that has the prompt's index.
            ValueError: An argument has a bad value, or one value per prompt.
            TypeError: An argument has a bad type.
        """
        call, listed = self._call(generation_config, arguments), list(each_prompt(prompts)[0])
        results = dict(_running.complete(call, _all_tasks(call, listed), self._kept))
        now = datetime.datetime.now(datetime.UTC)
        return PipelineOutput(now, listed, [results[index] for index in range(len(listed))])

    def as_completed(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> Iterator[tuple[int, list[GeneratedText]]]:
        """Like a call, but yields `(index, results)` as each prompt finishes, and reads prompts only as it needs them.

        It is for long jobs: memory is bounded by the batch, and nothing that was made is lost. At a bad prompt, it
        finishes those before it and then raises `PromptError`. At Ctrl-C, it first yields those that have finished.
        """
        call, (each, is_one) = self._call(generation_config, arguments), each_prompt(prompts)
        total = 1 if is_one else len(prompts) if isinstance(prompts, Sized) else None
        if total is not None:
            call.seeds.require_count(total)
        return _running.complete_lazily(call, itertools.starmap(call.task, enumerate(each)), total)

    def stream(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> Iterator[TextChunk]:
        """Like a call, but yields the text in chunks as it becomes final. Leaving the loop stops the work.

        The chunks of different prompts and sequences are interleaved. Under beam search, the best result's text is
        final once every beam that can still win starts with it, and the other results follow at the end.
        """
        call = self._call(generation_config, arguments)
        return _running.stream(call, _all_tasks(call, list(each_prompt(prompts)[0])), self._kept)

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        continuations: str | Iterable[str] | None = None,
        *,
        window: int | None = None,
        stride: int | None = None,
        top_logprobs: int | None = None,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        batch_size: int = BATCH_SIZE,
        progress: bool = False,
    ) -> list[ScoredText]:
        """Scores each continuation after its prompt or, with no continuations, each text by itself.

        A decoder's prompt and continuation are tokenised as one text, and scored from the first token that is not the
        prompt's own. An answer to a chat has the tokens that the template gives it as a message. An encoder-decoder's
        continuation is its whole output, the end token included. A text by itself may have any length, and its first
        token has no score.

        Args:
            prompts: As for a call.
            continuations: One for each prompt. A prompt or a continuation that is not in a list goes with all the
                others.
            window: For texts by themselves: how many tokens the model sees at once; its context by default.
            stride: How far the window moves each time; half of it by default. Less is slower, and gives each token
                more context.
            top_logprobs: As for a call.
            tools: As for a call.
            chat_template_kwargs: As for a call.
            src_lang: As for a call.
            tgt_lang: As for a call.
            batch_size: The most sequences that run at once.
            progress: Show a progress bar on standard error.

        Raises:
            PromptError: A prompt or its continuation is malformed, empty or too long.
        """
        batch_size = whole_number("batch_size", batch_size, 1)
        intake = self._intake(template_arguments(tools, chat_template_kwargs), src_lang, tgt_lang)
        texts = passages(intake, prompts, continuations, window, stride)
        return score_passages(intake, texts, self._kept, batch_size, top_logprobs, progress)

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

    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        batch_size: int = BATCH_SIZE,
        progress: bool = False,
    ) -> np.ndarray:
        """The outputs of a reward model's head at the last token of each text or chat, as `[prompts, labels]`.

        A chat is taken as it is: its last turn is ended, and no other is begun. The arguments are those of `score`.

        Raises:
            PromptError: A prompt is malformed or too long.
            ValueError: The model has no classification head.
        """
        intake = self._intake(template_arguments(tools, chat_template_kwargs))
        return classify_texts(intake, prompts, whole_number("batch_size", batch_size, 1), progress)

    def transcribe(self, sound: Any, *, sampling_rate: int, language: str | None = None, **arguments: Any) -> Any:
        """Writes down the speech in a sound of any length, with Whisper. It returns a `Transcription`, or a list.

        Args:
            sound: One channel of floats, or a list of such sounds, which then share a batch.
            sampling_rate: In samples a second. Any other than 16,000 is resampled.
            language: A code such as `"en"`. By default it is detected in the first 30 seconds of each sound.
            **arguments: `task="translate"` for a text in English; and as for a call, the fields of a generation config,
                `generation_config`, `transform`, `strategy`, `seed`, `batch_size` (8 by default) and `progress`.
        """
        (sounds, is_one), rate = checked_sounds(sound), whole_number("sampling_rate", sampling_rate, 1)
        tokenizer = Tokenizer(self._tokenizer)
        results = Transcriber(self.model, tokenizer, self.generation_config, language=language, **arguments)(
            sounds, rate
        )
        return results[0] if is_one else results

    def episode(self, messages: Sequence[Message], **template_arguments: Any) -> Episode:
        """Starts an `Episode`, for training on a chat of several turns.

        Args:
            messages: The chat so far.
            **template_arguments: `tools`, and the template's other variables, such as `enable_thinking`.
        """
        tools, variables = template_arguments.pop("tools", None), template_arguments.pop("chat_template_kwargs", None)
        call = self._call(None, {"tools": tools, "chat_template_kwargs": {**(variables or {}), **template_arguments}})
        return call.episode(messages)

    def session(self) -> "Session":
        """Starts a `Session`, whose calls prefill only what the earlier ones have not."""
        return Session(self)

    def engine(self, batch_size: int = BATCH_SIZE, cache_tokens: int | None = None) -> Engine:
        """Starts an `Engine`, for prompts that arrive one at a time. The arguments are those of `decode.Engine`."""
        return Engine(
            self.model, Tokenizer(self._tokenizer, self._processor), self.generation_config, batch_size, cache_tokens
        )

    def _intake(self, template: Mapping[str, Any], src_lang: str | None = None, tgt_lang: str | None = None) -> Intake:
        tokenizer, config = Tokenizer(self._tokenizer, self._processor), read_config(self.generation_config or {})
        return Intake(self.model, tokenizer, config, template, Languages(tokenizer, src_lang, tgt_lang))

    def _call(self, generation_config: Any, arguments: dict[str, Any]) -> Call:
        config = self.generation_config if generation_config is None else generation_config
        return Call.of(self.model, Tokenizer(self._tokenizer, self._processor), config, arguments)


class Session:
    """A pipeline that keeps the model's cache from one call to the next. `Pipeline.session` makes one.

    Pass the whole prompt or chat each time. Only what follows the longest start that it has in common with a recent
    call's prompt and result is prefilled, so the history may be edited. The results are those of the pipeline.

    Example:
        ```python
        pipe = jaxgen.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        session, chat = pipe.session(), []
        for question in ("Name a river.", "How long is it?"):
            chat.append({"role": "user", "content": question})
            answer = session(chat, max_new_tokens=16).generations[0][0]
            chat.append(answer.message)
        ```
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._kept = pipeline, KeptPool()

    def __call__(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> PipelineOutput:
        """As `Pipeline.__call__`."""
        return self._with_pool()(prompts, generation_config, **arguments)

    def stream(
        self, prompts: Prompt | Iterable[Prompt], generation_config: Any = None, **arguments: Any
    ) -> Iterator[TextChunk]:
        """As `Pipeline.stream`. The result of a stream that is left early is not kept."""
        return self._with_pool().stream(prompts, generation_config, **arguments)

    def score(
        self, prompts: Prompt | Iterable[Prompt], continuations: str | Iterable[str] | None = None, **arguments: Any
    ) -> list[ScoredText]:
        """As `Pipeline.score`. It keeps the start that the prompts share."""
        return self._with_pool().score(prompts, continuations, **arguments)

    def reset(self) -> None:
        """Frees the cache."""
        self._kept.clear()

    def _with_pool(self) -> Pipeline:
        pipeline = copy.copy(self._pipeline)
        pipeline._kept = self._kept
        return pipeline


def _all_tasks(call: Call, prompts: Sequence[Prompt]) -> list[Task]:
    call.seeds.require_count(len(prompts))
    return [call.task(index, prompt) for index, prompt in enumerate(prompts)]

"""The arguments of one call of a pipeline, checked and resolved."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import cachetools
import numpy as np
from jaxtyping import Array

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen._core.arguments import whole_number
from jaxgen._core.errors import TooLongError
from jaxgen._protocols.model import Model
from jaxgen.config._fields import KNOWN, LENGTHS
from jaxgen.config._read import read_config, suggestion
from jaxgen.decode._engine.rules import Rules
from jaxgen.decode._request.drafts import Draft
from jaxgen.decode._request.plan import Plan, make_plan
from jaxgen.text._constraints import constrain, fingerprint
from jaxgen.text._messages.reader import Reader, Reading
from jaxgen.text._messages.rules import AnswerRules, CallRules
from jaxgen.text._messages.template import can_parse, template_of
from jaxgen.text._messages.tools import functions_of, schemas_of
from jaxgen.text._prompts.chats import Chat, Tool, template_arguments
from jaxgen.text._prompts.episodes import Episode
from jaxgen.text._prompts.forms import Prompt, blame, without_settings
from jaxgen.text._prompts.intake import Intake
from jaxgen.text._rules import ban, breaker_ids, string_list
from jaxgen.text._seeds import Seeds
from jaxgen.text._settings import end_ids, given_config, overridden, whole_config
from jaxgen.text._tokens.detokenize import Detokenizer
from jaxgen.text._tokens.languages import Languages
from jaxgen.text._tokens.tokenizer import Tokenizer
from jaxgen.text._tokens.transcript import Transcript
from jaxgen.transforms._base import TransformLike, as_transform

BATCH_SIZE = 16
_NEW_TOKENS = 256
_KEPT_CALLS = 64


@dataclasses.dataclass(frozen=True)
class Task:
    """A prompt that is ready to run.

    Attributes:
        call: The arguments that hold for it.
        index: Its index among the caller's prompts.
        ids: The model's input.
        rules: Those of `plan`.
        key: The data of its random key, as one row.
        lead: What its results' texts start with.
        context: The tokens that the new text goes on from; none if it is a text of its own.
        turn_start: For a chat, as for `Client`.
        reading: For a chat, how its answers are made into messages.
        images: The processor's arrays for each of a chat's images.
    """

    call: "Call"
    index: int
    ids: list[int]
    plan: Plan
    rules: Rules
    key: np.ndarray | None
    lead: str = ""
    context: Sequence[int] = ()
    turn_start: Callable[[], int] | None = None
    reading: Reading | None = None
    images: Sequence[Mapping[str, Any]] = ()

    def within_context(self, default_budget: int) -> "Task":
        """For a caller who would see no warning: it must fit the model's context. A default is cut to what fits."""
        model, plan, length = self.call.model, self.plan, len(self.ids)
        if not self.call.has_length:
            plan = plan.with_limits(max_new_tokens=default_budget, is_checkpoints=True)
        context = None if model.is_encoder_decoder else model.max_positions or model.trained_positions
        if context is not None and plan.limits.is_checkpoints and length < context:
            plan = plan.with_limits(max_length=min(plan.limits.max_length or context, context))
        elif context is not None and length + (budget := plan.limits.budgets(np.array([length])).item()) > context:
            with blame(self.index):
                limit = f"the model's maximum context length is {context} tokens"
                raise TooLongError(f"{limit}; this has {length} and asks for {budget} more")
        return dataclasses.replace(self, plan=plan)

    def transcript(self) -> Transcript:
        """An empty text for one of its results."""
        return self.call.transcript(self.plan, self.context, self.reading)


class Call:
    """The arguments of `Pipeline.__call__`, which `of` takes.

    Attributes:
        variant: The caller's `model=`.
        plan: That of every prompt but a chat.
        negative_ids: The one row that guidance steers away from, if the caller gave one.
    """

    _arguments: dict[str, Any]

    @classmethod
    def of(cls, model: Model, tokenizer: Tokenizer, config: object, arguments: dict[str, Any]) -> Self:
        """`config` is for arguments that have no `generation_config`."""
        options = dict(arguments)
        config = config if (own := options.pop("generation_config", None)) is None else own
        call = cls(model, tokenizer, config, **options)
        call._arguments = {**options, "generation_config": config}
        return call

    def __init__(
        self,
        base: Model,
        tokenizer: Tokenizer,
        config: object,
        /,
        *,
        model: Model | None = None,
        transform: "TransformLike | None" = None,
        strategy: decode.Strategy | None = None,
        draft: Draft | None = None,
        stop_when: Callable[[tx.Context], Array] | None = None,
        prune_when: Callable[[tx.Context], Array] | None = None,
        top_logprobs: int | None = None,
        seed: int | Iterable[int] | None = None,
        stop: str | Iterable[str] | None = None,
        bad_words: str | Iterable[str] | None = None,
        choices: Iterable[str] | None = None,
        regex: str | None = None,
        json_schema: Mapping[str, Any] | str | type | None = None,
        grammar: str | None = None,
        thinking_budget: int | None = None,
        tool_choice: str | None = None,
        parallel_tool_calls: bool = True,
        strict_only: bool = False,
        continue_final_message: bool | None = None,
        negative_prompt: Prompt | None = None,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        response_template: Mapping[str, Any] | None = None,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        include_prompt: bool = False,
        skip_special_tokens: bool = True,
        batch_size: int = BATCH_SIZE,
        progress: bool = False,
        **fields: object,
    ) -> None:
        self.variant, model = model, base
        if include_prompt and model.is_encoder_decoder:
            raise ValueError("include_prompt is for decoders: an encoder-decoder's text does not go on from its source")
        self.model, self.tokenizer, self.seeds, self.progress = model, tokenizer, Seeds(seed, model), progress
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._include_prompt, self._skip_special = include_prompt, skip_special_tokens

        languages = Languages(tokenizer, src_lang, tgt_lang)
        keywords = read_config(fields)
        if both := languages.settings.keys() & keywords.keys():
            raise ValueError(f"tgt_lang sets {both.pop()}: pass one of them")
        if stop is not None:
            keywords["stop_strings"] = keywords.get("stop_strings", []) + string_list("stop", stop)
        given = given_config(model, config, keywords | languages.settings)
        if given.get("dry") and "breakers" in given["dry"]:
            given["dry"] = {**given["dry"], "breakers": breaker_ids(tokenizer, given["dry"]["breakers"])}
        self.stops = string_list("stop_strings", whole_config(model, given).get("stop_strings", []))
        # A special token is usually left out of the text, where no search for a stop string would find it.
        self._stop_tokens = {token for token, text in tokenizer.special.items() if text in self.stops}
        variables = template_arguments(tools, chat_template_kwargs)
        self._intake = Intake(model, tokenizer, given, variables, languages, continue_final_message)

        self._response_template = response_template
        if response_template is not None:
            template_of(tokenizer, response_template)

        constraint = constrain(tokenizer, choices=choices, regex=regex, json_schema=json_schema, grammar=grammar)
        self._call_rules = CallRules(tool_choice, parallel_tool_calls, strict_only, json_schema)
        self._answer_rules = AnswerRules(tokenizer, constraint, thinking_budget, self._call_rules)
        self._is_constrained = bool(constraint) or tool_choice is not None
        self._later_transforms = (*ban(tokenizer, bad_words), as_transform("transform", transform))
        self._has_own_rules = (transform, stop_when, prune_when) != (None,) * 3  # They may use `Context.key`.
        self._options: dict[str, Any] = {
            "generation_config": {**given, "stop_strings": []},
            "strategy": strategy,
            "draft": draft,
            "stop_when": stop_when,
            "prune_when": prune_when,
            "top_logprobs": top_logprobs,
            **{name: keywords.get(name) for name in LENGTHS},
        }
        plan = self._made(constraint)
        self.has_length = (plan.limits.max_new_tokens, plan.limits.max_length) != (None, None)
        self.plan = self._completed(plan)
        self.negative_ids = None if negative_prompt is None else [self._negative_ids(negative_prompt)]
        self._rules = functools.cache(functools.partial(Rules, model))
        self._plans: dict[Hashable, Plan] = {}
        self._overriding: cachetools.LRUCache[Hashable, Call] = cachetools.LRUCache(_KEPT_CALLS)

    def task(self, index: int, prompt: Prompt, most: int | None = None) -> Task:
        """Checks and encodes a prompt, under its own settings if it has some.

        One that is far over `most` tokens is refused before all of it is tokenised.
        """
        with blame(index):
            self.seeds.require_index(index)
            prompt, settings = without_settings(prompt)
            try:
                seeds = None if (seed := settings.pop("seed", None)) is None else Seeds(seed, self.model)
                call = self._with_settings(settings) if settings else self
            except TypeError as error:
                raise ValueError(str(error)) from error
            if seeds is None:
                return call._task(index, prompt, functools.partial(self.seeds.key, index), most)
            seeds.require_count(1)
            return call._task(index, prompt, functools.partial(seeds.key, 0), most)

    def episode(self, messages: Prompt) -> Episode:
        if not isinstance(chat := self._intake.check(messages, takes_images=True), Chat):
            raise TypeError(f"an episode starts from a list of chat messages, got {messages!r:.60}")
        if not can_parse():
            raise ImportError("episodes need transformers 5.27 or later")
        return Episode._of(chat, self._intake.input_ids(chat), self._chat_plan.eos_token_ids.tolist())

    def task_of_ids(self, index: int, ids: list[int], budget: int) -> Task:
        """For a caller that has fitted the ids and the budget to the model."""
        key = self.seeds.key(index)[None] if self.plan.strategy.samples else None
        plan = self.plan.with_limits(max_new_tokens=budget, is_checkpoints=False)
        return Task(self, index, ids, plan, self._rules(self.plan), key)

    def transcript(self, plan: Plan, context: Sequence[int], reading: Reading | None = None) -> Transcript:
        detokenizer = Detokenizer(
            self.tokenizer, context, skip_special=self._skip_special, tidy=not self._is_constrained
        )
        thought = reading.tracker() if reading is not None and self.stops else None
        return Transcript(detokenizer, self.stops, {*plan.eos_token_ids.tolist(), *self._stop_tokens}, thought)

    def stop_string(self, transcript: Transcript) -> str | None:
        """The one that has ended a text, which may be a special token."""
        last = transcript.tokens[-1] if transcript.tokens else None
        return transcript.stop_string or (self.tokenizer.special[last] if last in self._stop_tokens else None)

    def _plan_and_reading(self, chat: Chat | None, ids: list[int]) -> tuple[Plan, Reading | None]:
        """Both depend on what the prompt holds of a thought, and on a chat's own tools."""
        plan, rules = self.plan if chat is None else self._chat_plan, self._answer_rules
        if not rules.are_asked_for and not ((chat or rules.constraint) and can_parse()):
            return plan, None
        arguments, special = {} if chat is None else chat.arguments, self.tokenizer.special
        template = template_of(self.tokenizer, self._response_template, arguments.get("chat_template"))
        # SmolLM3's template takes its tools under a name of its own.
        ends, functions = (
            plan.eos_token_ids.tolist(),
            functions_of(arguments.get("tools") or arguments.get("xml_tools")),
        )
        prompt = "" if self.model.is_encoder_decoder or not template.reads_prompt else self.tokenizer.decode(ids)
        if chat is None:
            reading, thought = None, template.thought_of_text(prompt, special.values())
        else:
            written, reasoning = chat.begun_answer()
            prefix, thought = template.turn(prompt, written)
            reasoning = "" if template.tags and template.tags[1] in prefix else reasoning
            schemas = None if template.is_callers and not functions else schemas_of(functions)
            offered, last_tokens = schemas if rules.allow_calls else {}, {*ends, *self._stop_tokens}
            reading = Reading(template, offered, prefix, reasoning, special, last_tokens, thought)
            if written.strip():
                self._require_fresh_start(reading)
        if (key := rules.key(template, thought, functions, chat)) is None:
            return plan, reading
        if (key := (key, plan)) not in self._plans:
            transforms = rules.transforms(template, thought, functions, chat, ends)
            self._plans[key] = self._completed(self._made(transforms, eos_token_id=ends))
        return self._plans[key], reading

    def _require_fresh_start(self, reading: Reading) -> None:
        """A constraint begins with the new tokens, so it cannot finish a value or a call that the prompt has begun."""
        if self._call_rules.choice is not None and Reader(reading).open_call is not None:
            raise ValueError("its last message ends inside a call, which tool_choice cannot go on with")
        if self._call_rules.content is not None:
            (begun := Reader(reading)).close(None)
            if begun.message["content"].strip():
                raise ValueError(
                    "its last message is the assistant's and has content, so it could not fit json_schema as a whole; "
                    "leave that message out, or pass continue_final_message=False for a new turn"
                )

    def _task(self, index: int, prompt: Prompt, key: Callable[[], np.ndarray], most: int | None) -> Task:
        is_decoder, checked = not self.model.is_encoder_decoder, self._intake.check(prompt, takes_images=True)
        ids = self._intake.input_ids(checked, most or (self.plan.limits.max_length if is_decoder else None))
        chat = checked if isinstance(checked, Chat) else None
        plan, reading = self._plan_and_reading(chat, ids)
        self._require_room(plan, len(ids) if is_decoder else 1)
        # What a constraint matches is the text of the new tokens by themselves, with no space added.
        goes_on = is_decoder and not self._is_constrained and (chat is None or chat.is_continued)
        return Task(
            call=self,
            index=index,
            ids=ids,
            plan=plan,
            rules=self._rules(plan),
            key=key()[None] if plan.strategy.samples or self._has_own_rules else None,
            lead=self._intake.text(checked) if self._include_prompt else "",
            context=ids if goes_on else (),
            turn_start=None if chat is None else functools.partial(chat.next_turn_start, ids),
            reading=reading,
            images=() if chat is None else chat.images(),
        )

    def _with_settings(self, settings: dict[str, Any]) -> "Call":
        """This call under a prompt's own settings. Recent ones are kept, since many prompts may have the same."""
        if shared := settings.keys() & {"batch_size", "progress"}:
            raise ValueError(f"{shared.pop()} is a setting of the whole call, not of one prompt")
        if unknown := [key for key in settings if key not in _SETTINGS]:
            raise ValueError(f"it has the key {unknown[0]!r}, which is no setting{suggestion(unknown[0], _SETTINGS)}")
        name = _description(settings)
        if name not in self._overriding:
            given = overridden(self._arguments, settings)
            self._overriding[name] = Call.of(
                self.model, self.tokenizer, self._arguments["generation_config"], given | {"seed": 0}
            )
        return self._overriding[name]

    @functools.cached_property
    def _chat_plan(self) -> Plan:
        ends = end_ids(self.model, self._options["generation_config"], self.tokenizer.wrapped.eos_token_id)
        if set(ends) <= set(self.plan.eos_token_ids.tolist()):
            return self.plan
        return self._completed(self._made(self._answer_rules.constraint, eos_token_id=ends))

    def _made(self, rules: list[tx.Transform], **changes: Any) -> Plan:
        return make_plan(self.model, **self._options, transform=tx.chain(*rules, *self._later_transforms), **changes)

    def _negative_ids(self, prompt: Prompt) -> list[int]:
        if self.plan.guidance_scale is None:
            raise ValueError("negative_prompt needs a guidance_scale other than 1")
        intake = dataclasses.replace(self._intake, template_arguments={}) if isinstance(prompt, str) else self._intake
        try:
            return intake.input_ids(intake.check(prompt))
        except ValueError as error:
            raise ValueError(f"negative_prompt: {error}") from error

    def _completed(self, plan: Plan) -> Plan:
        plan.check(self.model, None)
        if self.has_length:
            return plan
        return plan.with_limits(max_new_tokens=_NEW_TOKENS, max_length=self._intake.context)

    def _require_room(self, plan: Plan, length: int) -> None:
        if (total := plan.limits.max_length) is not None and total <= length:
            limit = "max_length" if self.has_length else "the model's context"
            advice = "" if self.has_length or self.model.max_positions else "; pass max_new_tokens to go past it"
            raise TooLongError(f"it has {length} tokens, so {limit} ({total}) leaves no room for more{advice}")
        if (positions := self.model.max_positions) is not None:
            budget = plan.limits.within(positions, length).budgets(np.array([length])).item()
            self._intake.require_room(
                length + budget, f"its {length} tokens and {budget} new ones make {length + budget}"
            )


_SETTINGS = {*KNOWN, *inspect.getfullargspec(Call).kwonlyargs, "generation_config"}


def _description(value: object) -> Hashable:
    """Equal for equal settings. What is neither plain data nor hashable equals nothing."""
    if isinstance(value, Mapping):
        # A schema that shares its parts may be far too large to walk.
        return dict, tuple(
            (name, (name == "json_schema" and fingerprint(item)) or _description(item)) for name, item in value.items()
        )
    if isinstance(value, list | tuple):
        return list, tuple(map(_description, value))
    return (type(value).__name__, value) if isinstance(value, Hashable) else object()

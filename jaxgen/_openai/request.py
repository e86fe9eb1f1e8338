"""A checked request, and the pipeline's arguments that it stands for."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from jaxgen._core.json import Json
from jaxgen._openai.chats import count_images
from jaxgen._openai.fields import CHAT, COMPLETION, SAMPLERS, checked_fields, numbers
from jaxgen._openai.values import RequestError

if TYPE_CHECKING:
    from jaxgen.text import Pipeline

PATHS = {"/v1/chat/completions": True, "/v1/completions": False}
"""For each path, whether it takes a chat."""

_ARGUMENTS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "thinking_token_budget": "thinking_budget",
    "min_tokens": "min_new_tokens",
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repetition_penalty", "length_penalty", "dry")},
    **{name: name for name in ("stop", "bad_words", "no_repeat_ngram_size", "skip_special_tokens")},
}

Makers = Mapping[str, Callable[..., Any]]
"""A server's own fields, each with the function that makes a transform of its value."""


@dataclasses.dataclass(frozen=True)
class ApiRequest:
    """The body of a request for completions or for a chat's answer.

    Attributes:
        prompts: Strings or lists of ids; or the one chat.
        fields: The others that are set, parsed.
        makers: The server's own fields.
    """

    is_chat: bool
    prompts: list[Json]
    fields: dict[str, Any]
    makers: Makers = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, body: Json, is_chat: bool, makers: Makers | None = None) -> Self:
        checks, key = (CHAT, "messages") if is_chat else (COMPLETION, "prompt")
        fields = checked_fields(body, checks | dict.fromkeys(makers or (), numbers))
        if (prompts := fields.pop(key, None)) is None:
            raise RequestError(f"{key} is required", key, code="missing_required_parameter")
        if len({fields[name] for name in ("max_tokens", "max_completion_tokens") if name in fields}) > 1:
            raise RequestError("max_tokens and max_completion_tokens differ: send one of them", "max_tokens")
        if fields.get("top_logprobs") and not fields.get("logprobs"):
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if "structured_outputs" in fields and fields.get("response_format") is not None:
            raise RequestError("send structured_outputs or response_format, not both", "structured_outputs")
        return cls(is_chat, [prompts] if is_chat else prompts, fields, makers or {})

    @property
    def n(self) -> int:
        return self.fields.get("n", 1)

    @property
    def streams(self) -> bool:
        return self.fields.get("stream", False)

    @property
    def seed(self) -> dict[str, int]:
        """As an argument of the pipeline, if it has one."""
        return {"seed": self.fields["seed"]} if "seed" in self.fields else {}

    @property
    def is_constrained(self) -> bool:
        names = self.fields.keys() & {"tools", "tool_choice", "structured_outputs"}
        return self.fields.get("response_format") is not None or bool(names)

    @property
    def has_images(self) -> bool:
        return self.is_chat and count_images(self.prompts[0]) > 0

    @property
    def echoing_field(self) -> str | None:
        """The field by which it asks for its prompts' text or scores, if it does."""
        return "echo" if self.fields.get("echo") else "prompt_logprobs" if "prompt_logprobs" in self.fields else None

    @property
    def prompt_top_logprobs(self) -> int | None:
        """As `top_logprobs`, for the prompts' tokens."""
        counts = self.fields.get("prompt_logprobs"), self.top_logprobs if self.fields.get("echo") else None
        return max((count for count in counts if count is not None), default=None)

    @property
    def top_logprobs(self) -> int | None:
        """How many of the likeliest tokens it asks for; `None` if it asks for no log-probabilities at all."""
        if self.is_chat:
            return self.fields.get("top_logprobs", 0) if self.fields.get("logprobs") else None
        return self.fields.get("logprobs")

    def settings(self, pipe: "Pipeline", arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Each prompt's own settings, all but the seed, in a call of `pipe` that has these arguments."""
        from jaxgen.text._settings import end_ids, given_config, whole_config

        fields, given = self.fields, given_config(pipe.model, pipe.generation_config, arguments)
        settings = {own: fields[name] for name, own in _ARGUMENTS.items() if name in fields}
        settings |= self._search(whole_config(pipe.model, given), arguments)
        if "response_format" in fields:  # As text, by which an engine knows a schema that it has built.
            settings["json_schema"] = None if (schema := fields["response_format"]) is None else json.dumps(schema)
        settings |= fields.get("structured_outputs", {})
        if self.top_logprobs:
            settings["top_logprobs"] = self.top_logprobs
        if self.is_chat:
            settings |= self._template_arguments(pipe, arguments) | self._call_rules(arguments) | self._last_turn()
        self._require_enforceable()
        if rules := self._transforms(pipe.model.vocab_size, arguments.get("transform")):
            settings["transform"] = rules
        if fields.get("stop_token_ids") or fields.get("ignore_eos"):
            usual = end_ids(pipe.model, given, pipe.tokenizer.eos_token_id if self.is_chat else None)
            own = self._known("stop_token_ids", pipe.model.vocab_size) if fields.get("stop_token_ids") else []
            settings["eos_token_id"] = own if fields.get("ignore_eos") else [*usual, *own]
        return settings

    def _search(self, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Where nothing says otherwise, OpenAI's API samples from the whole distribution, and transformers does not."""
        asked = {name: self.fields[name] for name in SAMPLERS if name in self.fields}
        temperature, has_beams = asked.get("temperature"), config.get("num_beams", 1) > 1
        n = self.fields.get("n", arguments.get("num_return_sequences", 1))
        asks_beams = self.fields.get("use_beam_search")
        if (strategy := arguments.get("strategy")) is not None:
            samples, search = strategy.samples, {}
            clashes = {"n": self.n > 1, "temperature": temperature and not samples, "use_beam_search": asks_beams}
            if name := next(filter(clashes.get, clashes), None):
                raise RequestError(f"{name} cannot be set, since the strategy is {type(strategy).__name__}", name)
        elif asks_beams:  # As in vLLM, there are as many beams as results.
            samples = bool(temperature)
            search = {"do_sample": samples, "num_beams": n, "num_return_sequences": n}
        else:
            samples = config.get("do_sample", not has_beams) if temperature is None else temperature > 0
            if not samples and not has_beams and n > 1:  # Copies, without greedy search's warning about them.
                samples, asked = True, {"temperature": 0.0}
            search = {"do_sample": samples, "num_return_sequences": n}
        if not samples:
            return search
        return search | asked | {"top_k": max(asked.get("top_k", config.get("top_k", 0)), 0)}

    def _template_arguments(self, pipe: "Pipeline", arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The pipeline only warns of what a template leaves out, and a client would never see that."""
        from jaxgen.text._prompts.chats import unused_variables

        asked = {name: self.fields[name] for name in ("tools", "reasoning_effort") if self.fields.get(name)}
        if asked:
            for name in unused_variables(pipe.tokenizer, asked):
                message = f"{name} is not supported, since this model's chat template makes no use of it"
                raise RequestError(message, name, code="unsupported_parameter")
        variables = {**(arguments.get("chat_template_kwargs") or {}), **self.fields.get("chat_template_kwargs", {})}
        variables |= {name: value for name, value in asked.items() if name != "tools"}
        tools = {"tools": self.fields["tools"]} if "tools" in self.fields else {}
        return tools | ({"chat_template_kwargs": variables} if variables else {})

    def _last_turn(self) -> dict[str, bool]:
        """Without either of vLLM's fields, the model goes on with a last message of the assistant's."""
        adds, continues = (self.fields.get(name) for name in ("add_generation_prompt", "continue_final_message"))
        if adds is not None and adds == continues:
            message = "one of add_generation_prompt and continue_final_message must be true, and only one"
            raise RequestError(message, "add_generation_prompt")
        if continues is None and adds is not None:
            continues = not adds
        return {} if continues is None else {"continue_final_message": continues}

    def _call_rules(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A client's "auto" constrains nothing, but for `strict` tools and what its other fields ask for."""
        fields, rules = self.fields, {"tool_choice": None, "parallel_tool_calls": True, "strict_only": False}
        if not fields.get("tools", arguments.get("tools")):
            if fields.get("tool_choice", "auto") not in ("auto", "none"):
                raise RequestError("tool_choice asks for a call, and there are no tools", "tool_choice")
            return rules
        rules |= {name: arguments[name] for name in rules if name in arguments}
        rules["parallel_tool_calls"] = fields.get("parallel_tool_calls", rules["parallel_tool_calls"])
        if fields.get("tool_choice", "auto") != "auto":
            return rules | {"tool_choice": fields["tool_choice"]}
        if rules["tool_choice"] == "auto" or (rules["tool_choice"] and "tool_choice" not in fields):
            return rules
        has_format = fields.get("response_format") or fields.get("structured_outputs")
        is_constrained = self._strict_tools or has_format or not rules["parallel_tool_calls"]
        return rules | {"tool_choice": "auto" if is_constrained else None, "strict_only": bool(is_constrained)}

    @property
    def _strict_tools(self) -> list[dict[str, Json]]:
        return [tool["function"] for tool in self.fields.get("tools", ()) if tool["function"].get("strict")]

    def _require_enforceable(self) -> None:
        """A pipeline only warns of what it cannot enforce, and `strict` asks for all of a schema."""
        from jaxgen.constraints._compiler import unenforced

        form = self.fields.get("response_format") or {}
        schemas = [("tools", tool.get("parameters") or {}) for tool in self._strict_tools]
        for name, schema in schemas + [("response_format", form)] * (form.get("strict") is True):
            if reasons := unenforced(schema):
                raise RequestError(f"{name} is strict, but {reasons[0]}", name)

    def _transforms(self, vocab_size: int, own: Any) -> Any:
        """The request's own fields and its biases, and then the caller's transform; `None` if it has neither."""
        from jaxgen import transforms as tx
        from jaxgen.transforms._base import as_transform

        rules = []
        for name in (name for name in self.makers if name in self.fields):
            make, value = self.makers[name], self.fields[name]
            try:
                rules.append(as_transform(name, make(**value) if isinstance(value, dict) else make(value)))
            except (ValueError, TypeError) as error:
                raise RequestError(f"{name}: {error}", name) from error
        if self.fields.get("logit_bias"):
            rules.append(tx.sequence_bias(self._known("logit_bias", vocab_size)))
        return tx.chain(*rules, as_transform("transform", own)) if rules else None

    def _known(self, name: str, vocab_size: int) -> Any:
        value = self.fields[name]
        if (last := max(value)[0] if isinstance(value, dict) else max(value)) >= vocab_size:
            raise RequestError(f"{name} holds the id {last}, and the model's ids are 0 to {vocab_size - 1}", name)
        return value

"""A checked request, and the pipeline's arguments that it stands for."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from jaxgen._core.json import Json
from jaxgen._openai.fields import CHAT, COMPLETION, checked_fields
from jaxgen._openai.values import RequestError
from jaxgen.config._fields import KNOWN
from jaxgen.config._read import overlay, read_config

if TYPE_CHECKING:
    from jaxgen.text import Pipeline

PATHS = {"/v1/chat/completions": True, "/v1/completions": False}
"""For each path, whether it takes a chat."""

_ARGUMENTS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "thinking_token_budget": "thinking_budget",
    "stop": "stop",
    "repetition_penalty": "repetition_penalty",
    "skip_special_tokens": "skip_special_tokens",
}


@dataclasses.dataclass(frozen=True)
class Request:
    """The body of a request for completions or for a chat's answer.

    Attributes:
        prompts: Strings or lists of ids; or the one chat.
        fields: The others that are set, parsed.
    """

    is_chat: bool
    prompts: list[Json]
    fields: dict[str, Any]

    @classmethod
    def parse(cls, body: Json, is_chat: bool) -> Self:
        fields, key = checked_fields(body, CHAT if is_chat else COMPLETION), "messages" if is_chat else "prompt"
        if (prompts := fields.pop(key, None)) is None:
            raise RequestError(f"{key} is required", key, code="missing_required_parameter")
        if len({fields[name] for name in ("max_tokens", "max_completion_tokens") if name in fields}) > 1:
            raise RequestError("max_tokens and max_completion_tokens differ: send one of them", "max_tokens")
        if fields.get("top_logprobs") and not fields.get("logprobs"):
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return cls(is_chat, [prompts] if is_chat else prompts, fields)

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
        return self.fields.get("response_format") is not None or bool(self.fields.keys() & {"tools", "tool_choice"})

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
        fields, config = self.fields, configured(pipe, arguments)
        settings = {own: fields[name] for name, own in _ARGUMENTS.items() if name in fields}
        settings |= self._search(config, arguments)
        if "response_format" in fields:  # As text, by which an engine knows a schema that it has built.
            settings["json_schema"] = None if (schema := fields["response_format"]) is None else json.dumps(schema)
        if self.top_logprobs:
            settings["top_logprobs"] = self.top_logprobs
        if self.is_chat:
            settings |= self._template_arguments(pipe, arguments) | self._call_rules(arguments) | self._last_turn()
        self._require_enforceable()
        if rules := self._transforms(pipe.model.vocab_size, arguments.get("transform")):
            settings["transform"] = rules
        if fields.get("stop_token_ids"):
            settings["eos_token_id"] = [
                *self._ends(pipe, arguments),
                *self._known("stop_token_ids", pipe.model.vocab_size),
            ]
        return settings

    def _search(self, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Where nothing says otherwise, OpenAI's API samples from the whole distribution, and transformers does not."""
        asked = {name: self.fields[name] for name in ("temperature", "top_p", "top_k", "min_p") if name in self.fields}
        temperature, has_beams = asked.get("temperature"), config.get("num_beams", 1) > 1
        n = self.fields.get("n", arguments.get("num_return_sequences", 1))
        if (strategy := arguments.get("strategy")) is not None:
            samples, search = strategy.samples, {}
            if self.n > 1 or (temperature and not samples):
                name = "n" if self.n > 1 else "temperature"
                raise RequestError(f"{name} cannot be set, since the strategy is {type(strategy).__name__}", name)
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
        for name in unused_variables(pipe.tokenizer, asked) if asked else ():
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
        is_constrained = self._strict_tools or fields.get("response_format") or not rules["parallel_tool_calls"]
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
        """The request's biases and penalties and then the caller's own transform; `None` if the request has none."""
        from jaxgen import transforms as tx
        from jaxgen.transforms._base import as_transform

        makers = {"presence_penalty": tx.presence_penalty, "frequency_penalty": tx.frequency_penalty}
        rules = [make(self.fields[name]) for name, make in makers.items() if self.fields.get(name)]
        if self.fields.get("logit_bias"):
            rules.append(tx.sequence_bias(self._known("logit_bias", vocab_size)))
        return tx.chain(*rules, as_transform("transform", own)) if rules else None

    def _known(self, name: str, vocab_size: int) -> Any:
        value = self.fields[name]
        if (last := max(value)[0] if isinstance(value, dict) else max(value)) >= vocab_size:
            raise RequestError(f"{name} holds the id {last}, and the model's ids are 0 to {vocab_size - 1}", name)
        return value

    def _ends(self, pipe: "Pipeline", arguments: Mapping[str, Any]) -> list[int]:
        """The ids that would end a result anyway."""
        from jaxgen._core.arguments import token_ids

        if (given := _given(pipe, arguments).get("eos_token_id")) is not None:
            return given
        ends, turn_end = list(token_ids("eos_token_id", pipe.model.eos_token_id)), pipe.tokenizer.eos_token_id
        return [*ends, turn_end] if self.is_chat and turn_end is not None and turn_end < pipe.model.vocab_size else ends


def configured(pipe: "Pipeline", arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a generation config that a call with these arguments gets, the checkpoint's included."""
    inherited = {name: value for name, value in pipe.model.generation_config.items() if value is not None}
    return overlay(_given(pipe, arguments), inherited)


def _given(pipe: "Pipeline", arguments: Mapping[str, Any]) -> dict[str, Any]:
    own = arguments.get("generation_config")
    config = read_config((pipe.generation_config or {}) if own is None else own, excused=pipe.model.generation_config)
    return overlay(read_config({name: value for name, value in arguments.items() if name in KNOWN}), config)

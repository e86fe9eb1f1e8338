"""The transform of an answer: its thinking budget, and the constraint or the tool calls that follow the thought."""

import dataclasses
import functools
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jaxgen import transforms as tx
from jaxgen._core.arguments import whole_number
from jaxgen.text._messages.template import CALLS, REASONING, ResponseTemplate, Thought
from jaxgen.text._messages.tools import schemas_of
from jaxgen.text._prompts.chats import Chat
from jaxgen.text._tokens.tokenizer import Tokenizer

Functions = Sequence[Mapping[str, Any]]

_MODES = ("auto", "none", "required")
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
_BLANKS = ("\n", "\n\n", "\n\n\n", " ", "  ", " \n", " \n\n", "\t")


@dataclasses.dataclass(frozen=True)
class CallRules:
    """The arguments of a pipeline's call that constrain tool calls. `content` is its `json_schema`."""

    choice: str | None
    is_parallel: bool
    is_strict_only: bool
    content: Any

    def __post_init__(self) -> None:
        if not (self.choice is None or isinstance(self.choice, str)):
            raise TypeError(f"tool_choice must be 'auto', 'none', 'required' or a tool's name, got {self.choice!r:.60}")
        for name, value in (("parallel_tool_calls", self.is_parallel), ("strict_only", self.is_strict_only)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r:.60}")
        if self.choice is None and (self.is_strict_only or not self.is_parallel):
            raise ValueError("parallel_tool_calls and strict_only need a tool_choice, such as 'auto'")

    def offered(self, functions: Functions) -> dict[str, Any]:
        """The schema of each tool that may be called."""
        loose = {one["name"] for one in functions if self.is_strict_only and not one.get("strict")}
        schemas = schemas_of(functions) | dict.fromkeys(sorted(loose), _ANY_ARGUMENTS)
        if self.choice != "none" and not schemas:
            raise ValueError(f"tool_choice={self.choice!r} needs tools")
        if self.choice not in (*_MODES, *schemas):
            raise ValueError(f"tool_choice is {self.choice!r}, and must be one of {', '.join((*_MODES, *schemas))}")
        return {name: schema for name, schema in schemas.items() if self.choice in ("auto", "required", name)}


class AnswerRules:
    """One call's rules for thoughts and tools. They depend on the prompt, which may open a thought or bring tools.

    Attributes:
        constraint: That of `choices`, `regex`, `json_schema` or `grammar`, if there is one.
        are_asked_for: Whether there is a `thinking_budget` or a `tool_choice`.
        allow_calls: False where the constraint makes all of an answer content, whatever it looks like.
    """

    def __init__(
        self, tokenizer: Tokenizer, constraint: list[tx.Transform], thinking_budget: object, calls: CallRules
    ) -> None:
        may_call = calls.choice not in (None, "none")
        if constraint and may_call and calls.content is None:
            raise ValueError(f"tool_choice={calls.choice!r} cannot be combined with choices, regex or grammar")
        self._tokenizer, self.constraint, self.allow_calls = tokenizer, constraint, may_call or not constraint
        self._calls = calls if calls.choice is not None and self.allow_calls else None
        self._budget = None if thinking_budget is None else whole_number("thinking_budget", thinking_budget, 0)
        self.are_asked_for = self._budget is not None or self._calls is not None

    def key(self, template: ResponseTemplate, thought: Thought, functions: Functions, chat: Chat | None) -> Hashable:
        """Equal for prompts that have the same transform. `None` if that is just the constraint."""
        has_lead = thought == "inside" or (thought == "before" and chat is not None and template.content_tags)
        if not (self.are_asked_for or (self.constraint and has_lead)):
            return None
        return template, thought, self._calls and json.dumps(functions, default=repr)

    def transforms(
        self, template: ResponseTemplate, thought: Thought, functions: Functions, chat: Chat | None, ends: Sequence[int]
    ) -> list[tx.Transform]:
        if template.tags is None and self._budget is not None:
            raise ValueError(
                "thinking_budget needs the tags of a thought, and this model's chat template has none that jaxgen "
                "knows; pass a response_template with a reasoning_content field"
            )
        tokenizer, has_thought = self._tokenizer, template.tags is not None and thought != "after"
        gap = _gap(tokenizer, template.tags[1], chat) if template.tags and has_thought else ""
        header = "" if gap.isspace() else gap  # What gpt-oss writes before content, and not before a call.
        answer = self.constraint if self._calls is None else self._call_rule(template, functions, chat, ends, header)
        if template.tags is None or not has_thought:
            return answer
        opening, closing = (tokenizer.encode_after((), tag) for tag in template.tags)
        gap = gap if answer and not (header and self._calls) else ""
        rule = functools.partial(
            tx.thinking_budget,
            self._budget,
            closing,
            opening=opening,
            answer=answer[0] if answer else None,
            gap=tokenizer.encode_after(closing, gap) if gap else (),
            blanks=self._blanks() if template.thinks_first else None,
            missing_bytes=None if tokenizer.vocabulary is None else tokenizer.vocabulary.missing_bytes,
        )
        if thought == "inside" or not (header and gap):
            return [rule(is_open=thought == "inside")]
        # Content needs its header, so that is written at once, or else after a thought.
        if self._budget is None:
            return [_after_forced(tokenizer.encode_after((), header), answer[0])]
        return [_after_forced(opening, rule(is_open=True))]

    def _blanks(self) -> list[int]:
        return sorted({id for blank in _BLANKS for id in self._tokenizer.encode_after((), blank)})

    def _call_rule(
        self, template: ResponseTemplate, functions: Functions, chat: Chat | None, ends: Sequence[int], header: str
    ) -> list[tx.Transform]:
        assert self._calls is not None
        if self._calls.choice == "none" and CALLS not in template.fields:
            return []
        if chat is None:
            raise ValueError("it is not a chat, so it takes no tool_choice")
        offered = json.dumps(self._calls.offered(functions))
        if CALLS not in template.fields:
            raise ValueError(
                "tool_choice needs the syntax of a call, and this model's chat template has none that jaxgen knows; "
                "pass a response_template with a tool_calls field"
            )
        content = self._calls.content
        rules = dataclasses.replace(self._calls, content=json.dumps(content) if isinstance(content, dict) else content)
        special = tuple(self._tokenizer.special.items())
        return [_call_constraint(self._tokenizer.wrapped, special, tuple(ends), template, offered, rules, header)]


def _after_forced(ids: list[int], rule: tx.Transform) -> tx.Transform:
    return tx.thinking_budget(0, ids, answer=rule)


@functools.lru_cache(maxsize=16)
def _call_constraint(
    tokenizer: Any,
    special: tuple[tuple[int, str], ...],
    ends: tuple[int, ...],
    template: ResponseTemplate,
    schemas: str,
    rules: CallRules,
    header: str,
) -> tx.Transform:
    """Cached, since an agent sends the same tools with every turn, and requests with one table choose together."""
    from jaxgen.constraints._build import tool_calls
    from jaxgen.constraints._compiler import Allowed
    from jaxgen.text._messages.call_syntax import call_syntax

    end_texts = [text for id, text in special if id in ends]
    syntax = call_syntax(template, {text: id for id, text in special}, end_texts, is_written=rules.choice != "none")
    syntax = syntax if rules.choice in _MODES and rules.is_parallel else syntax._replace(between=())
    allowed = Allowed(json.loads(schemas), rules.choice not in ("auto", "none"), rules.content, header)
    return tool_calls(tokenizer, syntax, allowed)


def _gap(tokenizer: Tokenizer, closing: str, chat: Chat | None) -> str:
    """What the chat template writes between a thought and the content."""
    answer = {"role": "assistant", REASONING: "r", "content": "CONTENT"}
    arguments: Mapping[str, Any] = {"chat_template": chat and chat.arguments.get("chat_template")}
    try:
        text = Chat.parse(tokenizer, [{"role": "user", "content": "u"}, answer], arguments).text()
    except ValueError:  # There is no template, or it takes no such chat.
        return ""
    _, found, gap = text.rpartition("CONTENT")[0].rpartition(closing)
    return gap if found and (gap.isspace() or gap.endswith(tuple(tokenizer.special.values()))) else ""

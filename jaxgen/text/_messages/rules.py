"""The transform of an answer: its thinking budget, and the constraint or the tool calls that follow the thought."""

import functools
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jaxgen import transforms as tx
from jaxgen._core.arguments import whole_number
from jaxgen.text._messages.template import CALLS, REASONING, ResponseTemplate, Thought
from jaxgen.text._messages.tools import Schemas
from jaxgen.text._prompts.chats import Chat
from jaxgen.text._tokens.tokenizer import Tokenizer

_MODES = ("auto", "none", "required")


class AnswerRules:
    """Those of one call. What they come to depends on the prompt, which may have opened a thought or have own tools.

    Attributes:
        constraint: That of `choices`, `regex` or `json_schema`, if there is one.
        are_asked_for: Whether there is a `thinking_budget` or a `tool_choice`.
    """

    def __init__(
        self, tokenizer: Tokenizer, constraint: list[tx.Transform], thinking_budget: object, tool_choice: object
    ) -> None:
        if not (tool_choice is None or isinstance(tool_choice, str)):
            raise TypeError(f"tool_choice must be 'auto', 'none', 'required' or a tool's name, got {tool_choice!r:.60}")
        if constraint and tool_choice not in (None, "none"):
            raise ValueError(f"tool_choice={tool_choice!r} cannot be combined with choices, regex or json_schema")
        self._tokenizer, self.constraint, self._choice = tokenizer, constraint, None if constraint else tool_choice
        self._budget = None if thinking_budget is None else whole_number("thinking_budget", thinking_budget, 0)
        self.are_asked_for = self._budget is not None or self._choice is not None

    def key(self, template: ResponseTemplate, thought: Thought, schemas: Schemas) -> Hashable:
        """Equal for prompts that have the same transform. `None` if that is just the constraint."""
        if not (self.are_asked_for or (self.constraint and thought == "inside")):
            return None
        return template, thought, self._choice and json.dumps(schemas)

    def transforms(
        self, template: ResponseTemplate, thought: Thought, schemas: Schemas, chat: Chat | None, ends: Sequence[int]
    ) -> list[tx.Transform]:
        answer = self.constraint or self._calls(template, schemas, chat, ends)
        if template.tags is None and self._budget is not None:
            raise ValueError(
                "thinking_budget needs the tags of a thought, and this model's chat template has none that jaxgen "
                "knows; pass a response_template with a reasoning_content field"
            )
        if template.tags is None or thought == "after":
            return answer
        opening, closing = (self._tokenizer.encode_after((), tag) for tag in template.tags)
        gap = _gap(self._tokenizer, template.tags[1], chat) if answer else ""
        # What is not blank leads to content, which a call does not follow.
        gap = gap if self.constraint or gap.isspace() else ""
        return [
            tx.thinking_budget(
                self._budget,
                closing,
                opening=opening if thought == "before" else (),
                answer=answer[0] if answer else None,
                gap=self._tokenizer.encode_after(closing, gap) if gap else (),
            )
        ]

    def _calls(
        self, template: ResponseTemplate, schemas: Schemas, chat: Chat | None, ends: Sequence[int]
    ) -> list[tx.Transform]:
        choice = self._choice
        if choice is None or (choice == "none" and CALLS not in template.fields):
            return []
        if chat is None:
            raise ValueError("it is not a chat, so it takes no tool_choice")
        if choice != "none" and not schemas:
            raise ValueError(f"tool_choice={choice!r} needs tools")
        if choice not in (*_MODES, *schemas):
            raise ValueError(f"tool_choice is {choice!r}, and must be one of {', '.join((*_MODES, *schemas))}")
        if CALLS not in template.fields:
            raise ValueError(
                "tool_choice needs the syntax of a call, and this model's chat template has none that jaxgen knows; "
                "pass a response_template with a tool_calls field"
            )
        offered = {} if choice == "none" else schemas if choice in _MODES else {choice: schemas[choice]}
        added = tuple(self._tokenizer.added.items())
        return [_call_constraint(self._tokenizer.wrapped, added, tuple(ends), template, json.dumps(offered), choice)]


@functools.lru_cache(maxsize=16)
def _call_constraint(
    tokenizer: Any,
    added: tuple[tuple[str, int], ...],
    ends: tuple[int, ...],
    template: ResponseTemplate,
    schemas: str,
    choice: str,
) -> tx.Transform:
    """Cached, since an agent sends the same tools with every turn, and requests with one table choose together."""
    from jaxgen.constraints._build import tool_calls
    from jaxgen.text._messages.call_syntax import call_syntax

    end_texts = [text for text, id in added if id in ends]
    syntax = call_syntax(template, dict(added), end_texts, is_written=choice != "none")
    syntax = syntax if choice in _MODES else syntax._replace(between=())
    return tool_calls(tokenizer, syntax, json.loads(schemas), is_required=choice not in ("auto", "none"))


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

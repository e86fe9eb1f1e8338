"""How a model writes its answers: a response template, checked, and what can be read off it."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import regex

from jaxgen.text._messages.delimiters import pattern_of, spellings
from jaxgen.text._messages.families import Field, family_template
from jaxgen.text._tokens.tokenizer import Tokenizer

CONTENT, REASONING, CALLS = "content", "reasoning_content", "tool_calls"
_ALIASES = {"thinking": REASONING, "reasoning": REASONING}

Thought: TypeAlias = Literal["before", "inside", "after"]
"""Where a prompt ends, seen from the place of its answer's thought."""


class Turn(NamedTuple):
    """What a prompt holds of its answer.

    Attributes:
        prefix: What the parser must read before the new text.
    """

    prefix: str
    thought: Thought


class ResponseTemplate:
    """One of transformers' response templates. `template_of` makes it.

    Attributes:
        fields: By the key of the message that each one fills.
        texts: The names of those that are plain text, and so can be streamed.
        tags: What opens a thought and what closes it, if the model thinks.
        content_tags: What may end a part of the content.
        reads_prompt: Whether the prompt's text has a say in how an answer is read.
        splitter: For transformers' parser: a template that hands out each other field whole, with its delimiters, so
            that a malformed one is neither lost nor an error. Of calls it finds only the start.
        call_opening: The delimiter before a call.
        call_closing: That after it. It may also match inside the call, as in a string.
        is_callers: Whether the caller gave it, and so may have told the model of tools in some other way.
        thinks_first: Whether a thought can only come before the content.
    """

    def __init__(self, spec: dict[str, Any], *, is_anchored: bool, is_callers: bool) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._load, self._is_anchored, self.is_callers = load_response_template, is_anchored, is_callers
        self._anchor = self._load(spec).start_anchor_re
        self.defaults: dict[str, Any] = {"role": "assistant", CONTENT: "", **spec.get("defaults", {})}
        self.fields: dict[str, Field] = {_ALIASES.get(name, name): field for name, field in spec["fields"].items()}
        self.texts = {
            name for name, field in self.fields.items() if name in (CONTENT, REASONING) or not pattern_of(field, "open")
        }
        self.splitter = self._loaded({name: self._split(name) for name in self.fields})
        self._alone = {name: self._loaded({name: self._without_splitting(name)}) for name in self.fields}
        self.call_opening, self.call_closing = (
            regex.compile(pattern_of(self.fields.get(CALLS, {}), side) or r"\Z", regex.DOTALL)
            for side in ("open", "close")
        )
        thought = self.fields.get(REASONING, {})
        tags = [next(filter(str.strip, spellings(pattern_of(thought, side))), "") for side in ("open", "close")]
        self.tags = (tags[0], tags[1]) if tags[1] else None
        self.thinks_first = r"\A" in (pattern_of(thought, "open") or "")
        self.content_tags = spellings(pattern_of(self.fields.get(CONTENT, {}), "close"))
        self.reads_prompt = is_anchored or self.tags is not None

    def turn(self, prompt: str, written: str) -> Turn:
        """`prompt` is all that the model is given, and `written` the start of an answer that it ends with."""
        opening, closing = (tag.strip() for tag in self.tags or ("", ""))
        before = prompt.rstrip().removesuffix(written.strip()).rstrip()
        is_opened = bool(opening) and before.endswith(opening)
        prefix = self.tags[0] + written if self.tags and is_opened else written
        if self._is_anchored and (anchors := list(self._anchor.finditer(prompt))):
            prefix = prompt[anchors[-1].end() :]
            prefix = opening + prefix if is_opened and opening not in prefix else prefix
        # A thought with no opening tag starts with the answer.
        is_open = (
            prefix.rfind(opening) > prefix.rfind(closing)
            if opening
            else closing not in before[-len(closing) :] + prefix
        )
        if is_open:
            return Turn(prefix, "inside")
        return Turn(prefix, "after" if prefix.strip() or self._ends_thought(before) else "before")

    def thought_of_text(self, prompt: str, special: Iterable[str]) -> Thought:
        """For a prompt that is no chat. A tag that a special token follows belongs to an earlier turn."""
        opening, closing = (tag.strip() for tag in self.tags or ("", ""))
        if self._ends_thought(prompt):
            return "after"
        _, found, rest = prompt.rpartition(opening) if opening else ("", "", "")
        return "inside" if found and not any(tag in rest for tag in (closing, *special)) else "before"

    def parse(self, name: str, text: str) -> Any:
        """The value of a field in a text that holds nothing else; `None` if it is malformed.

        A call comes without its closing delimiter, and any JSON in it is plain.
        """
        from transformers.utils.chat_parsing import parse_response

        try:
            return parse_response(text, self._alone[name], prefix="").get(name)
        except (ValueError, KeyError, TypeError, RecursionError):
            return None

    def _ends_thought(self, prompt: str) -> bool:
        """gpt-oss closes a thought as it closes any message, so there the tag says nothing."""
        if self.tags is None:
            return True
        return prompt.rstrip().endswith(self.tags[1].strip()) and self.tags[1] not in self.content_tags

    def _loaded(self, fields: dict[str, Field]) -> Any:
        return self._load({"start_anchor_pattern": r"\A", "fields": fields})

    def _without_splitting(self, name: str) -> Field:
        field = self.fields[name]
        if name != CALLS:
            return field
        dropped = ("close", "close_pattern", *["content_args"] * (field.get("content") == "json"))
        return {key: value for key, value in field.items() if key not in dropped}

    def _split(self, name: str) -> Field:
        field = self.fields[name]
        if name in self.texts:
            return {key: field[key] for key in field if key.startswith(("open", "close"))} | {"transform": "{content}"}
        if name == CALLS:
            return {"open_pattern": f"(?={pattern_of(field, 'open')})", "transform": "{content}"}
        # The empty group stands for the closing delimiter of a field that the text ends in.
        return {
            "open_pattern": f"(?P<opening>{pattern_of(field, 'open')})(?P<closing>)",
            **({"close_pattern": f"(?P<closing>{close})"} if (close := pattern_of(field, "close")) else {}),
            "content_args": {"strip": False},
            "transform": ["{opening}", "{content}", "{closing}"],
        }


def can_parse() -> bool:
    """Flax models of transformers 4 run beside a release that has no such parser, and their chats must still work."""
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def template_of(tokenizer: Tokenizer, given: object, chat_template: object = None) -> ResponseTemplate:
    """The caller's template, or else the tokenizer's, or else that of the family that the chat template belongs to."""
    if not can_parse():
        raise ImportError("thoughts, tool calls and response templates need transformers 5.27 or later")
    own = getattr(tokenizer.wrapped, "response_template", None) if given is None else given
    if own is None:
        source = chat_template or getattr(tokenizer.wrapped, "chat_template", None)
        # A template that is code, as Mistral's own is, shows its family only in its special tokens.
        marks = " ".join(source.values()) if isinstance(source, Mapping) else source or " ".join(tokenizer.added)
        thinks = "</think>" * ("</think>" in tokenizer.added)
        return _compiled(json.dumps(family_template(f"{marks} {thinks}")), is_anchored=False, is_callers=False)
    try:
        return _compiled(json.dumps(own), is_anchored=True, is_callers=given is not None)
    except (TypeError, ValueError, re.error) as error:
        whose = "the tokenizer's " * (given is None)
        raise ValueError(f"{whose}response_template is not valid: {error}") from error


@functools.lru_cache(maxsize=32)
def _compiled(spec: str, *, is_anchored: bool, is_callers: bool) -> ResponseTemplate:
    return ResponseTemplate(json.loads(spec), is_anchored=is_anchored, is_callers=is_callers)

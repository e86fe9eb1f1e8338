"""How a model writes tool calls. Each list holds the texts that are allowed in one place."""

from collections.abc import Mapping
from typing import Any, NamedTuple

CALL_ID = "\ue003"
"""In the texts of a syntax, it stands for a call's id: nine letters and digits, as Mistral's models write it."""


class Tags(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object. A value other than a string is JSON.

    Attributes:
        before_key: What starts an argument.
        before_value: What follows its name.
        after_value: What ends it.
        separators: What stands between two.
        quotes: What stands round a string, which has no escapes. `None` if strings are JSON too. Quotes that are
            not empty are Gemma 4's dialect: nested strings have them too, and all keys are bare and sorted.
    """

    before_key: tuple[str, ...]
    before_value: tuple[str, ...]
    after_value: tuple[str, ...]
    separators: tuple[str, ...]
    quotes: tuple[str, str] | None


class CallSyntax(NamedTuple):
    """One or more calls, which end the answer.

    Attributes:
        before_name: What starts the first call.
        before_arguments: What follows a tool's name.
        between: What leads from a call's arguments to the next call's name. Empty if there can only be one.
        after_arguments: What ends the last call.
        tags: `None` if the arguments are a JSON object.
        not_in_text: What the text before the calls may not hold, since it would begin one.
        not_in_strings: What an argument may not hold, since it would end the call.
        tokens: The tags that are special tokens, each with its id.
    """

    before_name: tuple[str, ...]
    before_arguments: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    after_arguments: tuple[str, ...] = ()
    tags: Tags | None = None
    not_in_text: tuple[str, ...] = ()
    not_in_strings: tuple[str, ...] = ()
    tokens: tuple[tuple[str, int], ...] = ()


class Allowed(NamedTuple):
    """What may be written in that syntax.

    Attributes:
        schemas: That of each tool that may be called.
        is_required: Whether there must be a call, with no text before it.
        content: A JSON schema, if the answer is either calls or a value that fits it.
        before_content: What the model writes before that value.
    """

    schemas: Mapping[str, Any]
    is_required: bool = False
    content: Any = None
    before_content: str = ""

"""How a model writes tool calls. Each list holds the texts that are allowed in one place."""

from typing import NamedTuple


class Tags(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object. A value other than a string is JSON.

    Attributes:
        before_key: What starts an argument.
        before_value: What follows its name.
        after_value: What ends it.
        separators: What stands between two.
        quotes: What stands round a string, which has no escapes. `None` if strings are JSON too.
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
        tokens: The tags that must be written as one token, each with its id.
    """

    before_name: tuple[str, ...]
    before_arguments: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    after_arguments: tuple[str, ...] = ()
    tags: Tags | None = None
    not_in_text: tuple[str, ...] = ()
    not_in_strings: tuple[str, ...] = ()
    tokens: tuple[tuple[str, int], ...] = ()

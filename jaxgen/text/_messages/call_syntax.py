"""Reads the syntax of tool calls off a response template.

A template only says how to parse. So texts are guessed from its delimiters, and those are kept that it parses back
into the call that they were meant to spell.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxgen.constraints._compiler import CallSyntax, Tags
from jaxgen.text._messages.delimiters import SLOTS, pattern_of, spellings
from jaxgen.text._messages.reader import Reader, Reading
from jaxgen.text._messages.template import CALLS, CONTENT, ResponseTemplate
from jaxgen.text._messages.tools import has_bare_values

_BLANK = ("", "\n", " ")
_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_SCHEMAS = {"f": {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}}
_FUNCTION: dict[str, Any] = {"name": "f", "arguments": {"a": 1, "b": "x"}}


def call_syntax(
    template: ResponseTemplate, special: Mapping[str, int], ends: Sequence[str], *, is_written: bool
) -> CallSyntax:
    """Raises if no call can be written so that the template parses it.

    Args:
        template: One that has a field for calls.
        special: The tokenizer's special tokens, by their text.
        ends: The texts of the end tokens.
        is_written: False if calls are only to be kept out, for which their openings are enough.
    """
    field = template.fields[CALLS]
    openings, closings = (spellings(pattern_of(field, side)) for side in ("open", "close"))
    openings = [opening for opening in openings if opening.strip()]
    guesses = _guesses(field, openings, closings) if is_written else iter(())
    syntax = next(filter(None, (_verified(template, guess, ends) for guess in guesses)), None)
    if not openings or (is_written and syntax is None):
        raise ValueError(
            f"tool_choice cannot constrain the response template's tool_calls, with content={field.get('content')!r} "
            f"after {pattern_of(field, 'open')!r}. It writes a name and then arguments as 'json' or 'xml-inline', "
            "between delimiters that are fixed texts"
        )
    syntax = syntax or CallSyntax(())
    delimiters = [pattern_of(one, side) for one in template.fields.values() for side in ("open", "close")]
    inner = [] if syntax.tags is None else [*itertools.chain(*syntax.tags[:3]), *(syntax.tags.quotes or ())]
    written = " ".join([*inner, *(text for pattern in delimiters for text in spellings(pattern))])
    tokens = {tag: id for tag, id in special.items() if _TAG.fullmatch(tag) and tag in written and tag not in ends}
    in_content = " ".join(template.content_tags)
    starts = {_start(opening.partition(SLOTS["name"])[0], in_content) for opening in openings}
    others = {*(tag for tag in tokens if tag not in in_content), *(template.tags or ())[:1]}
    return syntax._replace(
        not_in_text=tuple(sorted((starts | others) - {""})),
        not_in_strings=tuple(sorted(_not_in_strings(syntax.tags, starts))),
        tokens=tuple(tokens.items()),
    )


def _not_in_strings(tags: Tags | None, starts: set[str]) -> set[str]:
    """What would end a string that has no escapes, or begin another argument or call inside it."""
    if tags is None or tags.quotes is None:
        return set()
    if tags.quotes[1]:
        return {tags.quotes[1]}
    return {*starts, *(text.strip() for text in (*tags.before_key, *tags.after_value))} - {""}


def _start(delimiter: str, elsewhere: str) -> str:
    """As much of a delimiter as commits a model to it: its first tag, unless that is also written `elsewhere`."""
    tag = _TAG.search(delimiter)
    return tag[0] if tag and tag[0] not in elsewhere else delimiter.strip()


def _joined(*places: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map("".join, itertools.product(*places))))


def _split(texts: Sequence[str], slot: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What stands before a slot, and what stands after it."""
    parts = [text.split(SLOTS[slot], 1) for text in texts if SLOTS[slot] in text]
    return _joined(part[0] for part in parts), _joined(part[1] for part in parts)


def _guesses(field: Mapping[str, Any], openings: list[str], closings: list[str]) -> Iterator[CallSyntax]:
    options, (before, after) = field.get("content_args", {}), _split(openings, "name")
    if field.get("content") == "xml-inline":
        before_key, rest = _split(spellings(options.get("tag_pattern")), "key")
        is_json = not has_bare_values(options)
        tags = Tags(before_key, *_split(rest, "value"), _BLANK[:2], None if is_json else ("", ""))
        yield CallSyntax(before, _joined(after, _BLANK[:2]), (), _joined(_BLANK[:2], closings), tags)
    if field.get("content") != "json":
        return
    if options.get("unquoted_keys"):
        quotes = next(map(tuple, options.get("string_delims", ())), None)
        tags = Tags(("",), (":",), ("",), (",",), quotes)
        yield CallSyntax(before, _joined(after, "{"), (), _joined("}", closings), tags)
    yield CallSyntax(before, _joined(after, _BLANK), (), _joined(_BLANK, closings))
    # Otherwise the name is in the JSON, under a key that the field's transform may give.
    keys = re.findall(r"\{(?:content\.)?(\w+)\}", json.dumps(field.get("transform")))
    for name, arguments in itertools.product(["name", *keys], ["arguments", "parameters", *keys]):
        head, middle = f'{{"{name}": "', (f'", "{arguments}": ',)
        yield CallSyntax(_joined(openings, _BLANK, [head]), middle, (), _joined("}", _BLANK, closings))
        yield CallSyntax(
            _joined(openings, _BLANK, [f"[{head}"]), middle, (f"}}, {head}",), _joined(["}]"], _BLANK, closings)
        )


def _verified(template: ResponseTemplate, guess: CallSyntax, ends: Sequence[str]) -> CallSyntax | None:
    """The guess with only the texts that parse back, each tried beside the first of every other place."""
    places = guess.before_name, guess.before_arguments, guess.after_arguments
    if not all(places) or (guess.tags is not None and not all(guess.tags[:4])):
        return None
    arguments = _arguments(guess.tags)

    def parses(start: str, middle: str, end: str, *between: str) -> bool:
        reader = Reader(Reading(template, _SCHEMAS, "", "", {}, ()))
        text = start + "".join(f"f{middle}{arguments}{tail}" for tail in (*between, end))
        reader.read([0], [text.replace(SLOTS["id"], "a" * 9)])
        reader.close(None)
        functions = [call["function"] for call in reader.message.get(CALLS, ())]
        return functions == [_FUNCTION] * (1 + len(between)) and not reader.message[CONTENT].strip()

    start, middle, end = (place[0] for place in places)
    if not parses(start, middle, end):
        return None
    starts = tuple(text for text in guess.before_name if parses(text, middle, end))
    closings = [text for text in guess.after_arguments if parses(start, middle, text)]
    open_ended = [text for text in closings if not any(token in text for token in ends)]
    # A constraint allows an end token wherever its text is complete, so the syntax stops short of one.
    at_end = re.compile("|".join(map(re.escape, ends)) or "(?!)")
    return guess._replace(
        before_name=starts,
        before_arguments=tuple(text for text in guess.before_arguments if parses(start, text, end)),
        between=tuple(
            text for text in guess.between or _joined(open_ended, starts) if parses(start, middle, end, text)
        ),
        after_arguments=_joined(at_end.split(text)[0] for text in closings),
    )


def _arguments(tags: Tags | None) -> str:
    """How the arguments of `_FUNCTION` are written."""
    if tags is None:
        return json.dumps(_FUNCTION["arguments"])
    values = {"a": "1", "b": "x".join(tags.quotes or '""')}
    return tags.separators[0].join(
        tags.before_key[0] + key + tags.before_value[0] + value + tags.after_value[0] for key, value in values.items()
    )

"""Reads JSON files as people save them."""

import json
import re
from pathlib import Path
from typing import Any, TypeAlias

Json: TypeAlias = Any
"""What `json.loads` gives, before it has been checked."""


def read_json(path: Path) -> dict[str, Json]:
    """Reads one JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    content = parse_json(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}")
    return content


def parse_json(text: bytes | str, name: str) -> Json:
    """Any JSON value. `name` says where it is from, for errors."""

    def without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result and result[key] != value:
                raise ValueError(f"{name} sets {key!r} twice, to {result[key]!r} and to {value!r}")
            result[key] = value
        return result

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not valid JSON: {_cause(error)}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8, UTF-16 or UTF-32 text: bad byte at offset {error.start}") from None


def _cause(error: json.JSONDecodeError) -> str:
    """Says what a person did wrong, where the parser only says what it expected."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    place = f"at line {error.lineno}, column {error.colno}"
    if not before and not after:
        return "it is empty"
    if not after:
        return f"it breaks off {place}"
    if after.startswith(("//", "/*", "#")):
        return f"there is a comment {place}"
    # Python 3.13 points at such a comma, and earlier versions at the bracket after it.
    if re.match(r",\s*[]}]", after) or (before.endswith(",") and after[0] in "]}"):
        return f"a comma has nothing after it {place}"
    return f"{error.msg.removesuffix(' at')} {place}, where it reads {after.splitlines()[0][:30]!r}"

"""Checks of JSON values. Each takes a field's name and its value, and returns the value or raises `RequestError`."""

import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

from jaxgen._core.json import Json

Check = Callable[[str, Json], Any]


class RequestError(ValueError):
    """A request that is refused. The attributes are those of OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def refuse(name: str, allowed: str, value: Json) -> NoReturn:
    raise RequestError(f"{name} must be {allowed}, got {json.dumps(value)[:60]}", name)


def _of_type(kind: type, allowed: str) -> Check:
    return lambda name, value: value if isinstance(value, kind) else refuse(name, allowed, value)


flag, string, mapping = _of_type(bool, "true or false"), _of_type(str, "a string"), _of_type(dict, "an object")


def number(least: float, most: float = math.inf) -> Check:
    def check(name: str, value: Json) -> float:
        if type(value) not in (int, float) or not least <= value <= min(most, 1e38):
            refuse(name, f"a number {_range(least, most)}", value)
        return float(value)

    return check


def whole(least: int, most: int = 2**31 - 1) -> Check:
    def check(name: str, value: Json) -> int:
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            refuse(name, f"a whole number {_range(least, most)}", value)
        return int(value)

    return check


def list_of(item: Check, most: float = math.inf) -> Check:
    def check(name: str, value: Json) -> list[Any]:
        if not isinstance(value, list):
            refuse(name, "a list", value)
        if len(value) > most:
            raise RequestError(f"{name} has {len(value):,} items, and the limit is {most:,}", name)
        return [item(f"{name}[{index}]", one) for index, one in enumerate(value)]

    return check


def _range(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most}"

"""The JSON schema of what a pydantic model accepts.

The one that pydantic gives leaves out much of what its types check: a `Decimal` is any string there, and the keys of a
`dict[int, str]` are any names. This adds those checks, or refuses the type.
"""

import functools
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias

from pydantic.json_schema import GenerateJsonSchema

from jaxgen.constraints._compiler.patterns.formats import DATE, HEX, IPV4, IPV6, LABEL, LOCAL_TIME, OCTET
from jaxgen.constraints._compiler.patterns.ranges import Bound, plain_pattern

_Json: TypeAlias = dict[str, Any]
_Core: TypeAlias = Any
"""A node of pydantic's own description of a type."""

_REAL = r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]{1,15})?"
_IPV4_NETWORK = rf"{OCTET}(?:\.0\.0\.0/8|\.{OCTET}(?:\.0\.0/16|\.{OCTET}(?:\.0/24|\.{OCTET}/32)))"
_IPV4_INTERFACE = f"{IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_URL_CHARACTER = f"(?:[A-Za-z0-9._~!$&()*+,;=:@/-]|%{HEX}{HEX})"
_HOST = rf"(?:(?:{LABEL}\.)*[A-Za-z]+|{IPV4})(?::[1-9][0-9]{{0,3}})?"
_AFTER_SCHEME = rf"://{_HOST}(?:/{_URL_CHARACTER}*)?(?:\?{_URL_CHARACTER}*)?(?:#{_URL_CHARACTER}*)?"

_FORMATS = {
    **{f"uuid{n}": f"{HEX}{{8}}-{HEX}{{4}}-{n}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}" for n in range(1, 9)},
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "ipv4network": _IPV4_NETWORK,
    "ipvanynetwork": _IPV4_NETWORK,
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
    "path": r"[^\0]*",
}
_UNKNOWN_FORMATS = ("file-path", "directory-path", "zoneinfo", "name-email", "color", "base64url", "ipv6network")
_UNKNOWN_VALIDATORS = ("import_string", "PathType.", "EncodedStr.", "PaymentCardNumber.")
_UNKNOWN_TYPES = ("json", "is-subclass")
_COMPARISONS = ("gt", "ge", "lt", "le", "now_op")


def schema_of(model: Any) -> _Json:
    if not hasattr(model, "__pydantic_core_schema__"):
        return model.model_json_schema()
    return model.model_json_schema(schema_generator=_Generator)


class _Generator(GenerateJsonSchema):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._place: tuple[str, ...] = ()
        self._settings: _Json = {}
        self._field_names: dict[int, str] = {}

    def build_schema_type_to_method(self) -> dict[Any, Callable[[_Core], _Json]]:
        methods = super().build_schema_type_to_method()
        return {kind: functools.partial(self._by_type, method) for kind, method in methods.items()}

    def generate_inner(self, schema: _Core) -> _Json:
        outer = self._place, self._settings
        if "cls" in schema and "config" in schema:
            self._place, self._settings = (schema["cls"].__name__,), schema["config"]
        if id(schema) in self._field_names:
            self._place += (self._field_names[id(schema)],)
        if isinstance(schema.get("fields"), dict):
            self._field_names |= {id(field): name for name, field in schema["fields"].items()}
        try:
            return self._by_format(schema, super().generate_inner(schema))
        finally:
            self._place, self._settings = outer

    def _refuse(self, what: str) -> ValueError:
        return ValueError(
            f"{'.'.join(self._place)} has {what}, which a constraint cannot enforce: "
            "give the field a plain type, and check it afterwards"
        )

    def _by_format(self, core: _Core, schema: _Json) -> _Json:
        """For the types that pydantic checks by functions of its own."""
        function = core["function"].get("function") if isinstance(core.get("function"), dict) else None
        is_own = str(getattr(function, "__module__", "")).startswith("pydantic.")
        validator, name = getattr(function, "__qualname__", "") if is_own else "", schema.get("format")
        if validator.startswith(_UNKNOWN_VALIDATORS) or name in _UNKNOWN_FORMATS:
            raise self._refuse(f"pydantic's check {name or validator!r}")
        if validator.startswith("ByteSize."):
            return {"type": "integer", "minimum": 0, "maximum": 2**53}
        if name in _FORMATS:
            return _matching(_without(schema, "format"), _FORMATS[name])
        if name == "email" and validator:
            return _matching(schema, r"(?!.*\.(?i:arpa|invalid|local|localhost|onion|test)$).{0,64}")
        return schema | {"format": "byte"} if name == "base64" else schema

    def _by_type(self, method: Callable[[_Core], _Json], core: _Core) -> _Json:
        kind, schema = core["type"], method(core)
        if kind in _UNKNOWN_TYPES:
            raise self._refuse(f"pydantic's check {kind!r}")
        if kind in ("date", "time", "datetime", "timedelta", "fraction") and any(name in core for name in _COMPARISONS):
            raise self._refuse(f"a bound on a {kind}")
        match kind:
            case "decimal":
                return self._decimal(core)
            case "datetime" | "time" if core.get("tz_constraint", "aware") != "aware":
                if core["tz_constraint"] != "naive":
                    raise self._refuse("a fixed time zone")
                return _matching(_without(schema, "format"), f"{DATE}T" * (kind == "datetime") + LOCAL_TIME)
            case "timedelta" if schema.get("format") == "duration":
                return _matching(schema, "(?!.*[0-9]{6}).*")
            case "url" | "multi-host-url":
                schemes = "|".join(map(re.escape, core.get("allowed_schemes") or [])) or "[a-z]+"
                return _matching(_without(schema, "format"), f"(?:{schemes}){_AFTER_SCHEME}")
            case "fraction":
                return _matching({"type": "string"}, _FORMATS["fraction"])
            case "complex":
                return _matching(schema, rf"{_REAL}(?:j|[+-][0-9]{{1,15}}(?:\.[0-9]{{1,15}})?j)?")
            case "bytes" if "max_length" in core:  # It counts bytes, and a schema characters.
                return _matching(schema, r"[\0-\x7f]*")
            case "str":
                return self._string(core, schema)
            case "set" | "frozenset" if core.get("min_length", 0) <= 1 and not _is_listed(core.get("items_schema", {})):
                return _without(schema, "uniqueItems")  # pydantic drops the repeats.
            case "custom-error" if core["custom_error_type"] == "is_hashable":
                return {"type": ["string", "number", "boolean", "null"]}
        return schema | {"propertyNames": self._keys(core["keys_schema"])} if "keys_schema" in core else schema

    def _string(self, core: _Core, schema: _Json) -> _Json:
        lengths = {"minLength": self._settings.get("str_min_length"), "maxLength": self._settings.get("str_max_length")}
        schema = {keyword: length for keyword, length in lengths.items() if length is not None} | schema
        strips = core.get("strip_whitespace", self._settings.get("str_strip_whitespace"))
        return (
            _matching(schema, r"(?:\S(?:[\s\S]*\S)?)?")
            if strips and schema.keys() & {"minLength", "pattern"}
            else schema
        )

    def _keys(self, core: _Core) -> _Json:
        """A name is a string, which pydantic converts."""
        schema = self.generate_inner(core)
        if core["type"] in ("int", "float") and "multiple_of" not in core:
            return _matching({"type": "string"}, plain_pattern(*_bounds(core), fractions=core["type"] == "float"))
        if core["type"] == "bool":
            return {"enum": ["true", "false"]}
        if core["type"] == "enum" and core.get("sub_type") == "int":
            return {"enum": [str(member.value) for member in core["members"]]}
        if schema.get("type", "string") != "string":
            raise self._refuse(f"keys of the type {core['type']!r}")
        return schema

    def _decimal(self, core: _Core) -> _Json:
        low, high = _bounds(core)
        text = _matching({"type": "string"}, plain_pattern(low, high, fractions=True))
        digits, places = core.get("max_digits"), core.get("decimal_places")
        if "multiple_of" in core:
            _, step, exponent = Decimal(str(core["multiple_of"])).normalize().as_tuple()
            if step != (1,) or int(exponent) > 0:
                raise self._refuse("a Decimal's multiple_of other than 1, 0.1, 0.01 and so on")
            text = _matching(text, f"-?{_decimal_digits(15, -int(exponent))}")
        elif digits is None and places is None:
            keywords = {
                "exclusiveMinimum" if low[1] else "minimum": low[0],
                "exclusiveMaximum" if high[1] else "maximum": high[0],
            }
            return {"anyOf": [{"type": "number", **{k: v for k, v in keywords.items() if math.isfinite(v)}}, text]}
        # A JSON number passes through a float, which may change its digits.
        if digits is not None and places is None:
            return _matching(text, f"-?(?:{'|'.join(_decimal_digits(n, digits - n) for n in range(digits + 1))})")
        return (
            text
            if places is None
            else _matching(text, f"-?{_decimal_digits(28 if digits is None else digits - places, places)}")
        )


def _decimal_digits(whole: int, places: int) -> str:
    fraction = rf"(?:\.[0-9]{{1,{places}}})" if places else "(?:)"
    return f"[0-9]{{1,{whole}}}{fraction}?" if whole > 0 else f"0{fraction}"


def _bounds(core: _Core) -> tuple[Bound, Bound]:
    def bound(name: str, side: int, is_exclusive: bool) -> list[Bound]:
        if name not in core:
            return []
        limit = core[name] if isinstance(core[name], int) else float(core[name])
        return [(limit, side if is_exclusive or Decimal(str(limit)) != Decimal(str(core[name])) else 0)]

    lows, highs = bound("ge", 1, False) + bound("gt", 1, True), bound("le", -1, False) + bound("lt", -1, True)
    return max(lows, default=(-math.inf, 0)), min(highs, default=(math.inf, 0))


def _is_listed(core: _Core) -> bool:
    return core.get("type") in ("enum", "literal", "bool", "definition-ref")


def _without(schema: _Json, keyword: str) -> _Json:
    return {name: value for name, value in schema.items() if name != keyword}


def _matching(schema: _Json, pattern: str) -> _Json:
    return schema | {"allOf": [*schema.get("allOf", []), {"pattern": f"^(?:{pattern})$"}]}

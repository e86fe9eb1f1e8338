"""The JSON schema of what a pydantic model accepts.

The one that pydantic gives leaves out much of what its types check: a `Decimal` is any string there, and the keys of a
`dict[int, str]` are any names. This adds those checks from the core schema, which is what pydantic validates by, or
names the field that has one that it cannot add.
"""

import functools
import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit, SchemaValidator, ValidationError

from jaxgen.constraints._compiler.limits import check_time
from jaxgen.constraints._compiler.patterns.formats import DATE, HEX, IPV4, IPV6, LABEL, LOCAL_TIME, OCTET
from jaxgen.constraints._compiler.patterns.ranges import Bound, moved_inward, plain_pattern
from jaxgen.constraints._compiler.schemas.deferred_checks import (
    Core,
    DeferredChecks,
    kind_of,
    own_function,
    with_string_config,
)
from jaxgen.constraints._compiler.schemas.document import Document
from jaxgen.constraints._compiler.schemas.source import as_json

_Json: TypeAlias = dict[str, Any]

_ASCII = r"[\0-\x7f]*"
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
_UNKNOWN_FORMATS = ("file-path", "directory-path", "zoneinfo", "name-email", "color", "ipv6network")
_UNKNOWN_VALIDATORS = ("import_string", "PathType.", "EncodedStr.", "PaymentCardNumber.")
_UNKNOWN_TYPES = ("json", "is-subclass")
_PREDICATE = "apply_known_metadata.<locals>.val_func"
_TEMPORAL_FORMATS = {"date": "date", "time": "time", "datetime": "date-time", "timedelta": "duration"}
_BASE64_DIGITS = {"base64": "[A-Za-z0-9+/]", "base64url": "[A-Za-z0-9_-]"}
_INLINE_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_MOST_DIGITS = 100
_COMPARISONS = ("gt", "ge", "lt", "le", "now_op")


def document_of(model: Any) -> Document:
    if not hasattr(model, "__pydantic_core_schema__"):
        return Document(as_json(model.model_json_schema()))

    warnings: list[str] = []
    generator = type("Generator", (_Generator,), {"warnings": warnings})  # pydantic takes a class, and no arguments.
    return Document(as_json(model.model_json_schema(schema_generator=generator)), warnings)


class _Generator(GenerateJsonSchema):
    """Walks the core schema as pydantic does, and tracks the current field and config, for messages and defaults."""

    warnings: list[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._place: tuple[str, ...] = ()
        self._settings: _Json = {}
        self._field_names: dict[int, str] = {}
        self._core_definitions: dict[str, Core] = {}

    def build_schema_type_to_method(self) -> dict[Any, Callable[[Core], _Json]]:
        methods = super().build_schema_type_to_method()
        return {kind: functools.partial(self._by_type, method) for kind, method in methods.items()}

    def generate_inner(self, schema: Core) -> _Json:
        check_time()
        outer = self._place, self._settings
        if "cls" in schema and "config" in schema:
            self._place, self._settings = (schema["cls"].__name__,), schema["config"]
        elif "ref" in schema and not self._place:  # A type alias that several fields share.
            self._place = (schema["ref"].partition(":")[0].rpartition(".")[2],)
        if name := self._field_names.get(id(schema), schema.get("name")):
            self._place += (name,)
        if isinstance(schema.get("fields"), dict):
            self._field_names |= {id(field): name for name, field in schema["fields"].items()}
        self._core_definitions |= {one["ref"]: one for one in schema.get("definitions", ())}
        try:
            schema = self._deferred.moved(schema)
            if "ref" in schema and "cls" not in schema:  # What is added to an alias must go into its definition.
                schema = {"type": "chain", "steps": [_without(schema, "ref")], "ref": schema["ref"]}
            if schema["type"].endswith("-field"):
                return self._field(schema)
            return self._by_function(schema, super().generate_inner(schema))
        finally:
            self._place, self._settings = outer

    def handle_invalid_for_json_schema(self, schema: Core, error_info: str) -> _Json:
        return super().handle_invalid_for_json_schema(schema, f"{'.'.join(self._place)}, which has {error_info}")

    @property
    def _deferred(self) -> DeferredChecks:
        return DeferredChecks(self._core_definitions, self._settings, self._warn)

    def _cannot_enforce(self, what: str) -> str:
        return f"{'.'.join(self._place)} has {what}, which a constraint cannot enforce"

    def _refuse(self, what: str) -> ValueError:
        return ValueError(f"{self._cannot_enforce(what)}: give the field a plain type, and check it afterwards")

    def _warn(self, what: str) -> None:
        self.warnings.append(f"{self._cannot_enforce(what)}, so the model may reject what is written")

    def _field(self, core: Core) -> _Json:
        """The schema of a field. Warns if the field is required but would be missing from what is written."""
        is_required = core.get("required", True) and core["schema"]["type"] != "default"
        by_name = any(self._settings.get(key) for key in ("validate_by_name", "populate_by_name"))
        if (paths := _alias_paths(core)) and all(len(path) > 1 for path in paths) and not by_name:
            if not is_required:
                raise PydanticOmit
            self._warn("an alias that is a path")
        try:
            return super().generate_inner(core)
        except PydanticOmit:
            if is_required:
                self._warn("no default and no JSON schema")
            raise

    def _by_function(self, core: Core, schema: _Json) -> _Json:
        """Adds the checks of the types that pydantic validates by a Python function of its own, such as `ByteSize`."""
        validator, name = own_function(core), schema.get("format")
        if validator.startswith(_UNKNOWN_VALIDATORS) or name in _UNKNOWN_FORMATS:
            raise self._refuse(f"pydantic's check {name or validator!r}")
        if validator == _PREDICATE:
            self._warn("a predicate")
        if validator == "pattern_bytes_validator":
            self._warn("a type that pydantic does not read from JSON")
        if kind_of(core) == "byte-size":
            return _number("integer", core) | {"allOf": [{"minimum": 0, "maximum": 2**53}]}
        if name in _FORMATS:
            return _matching(_without(schema, "format"), _FORMATS[name])
        if name == "email" and validator:
            return _matching(schema, r"(?!.*\.(?i:arpa|invalid|local|localhost|onion|test)$).{0,64}")
        if kind_of(core) == "encoded-bytes":
            name = core["function"]["function"].__self__.encoder.get_json_format()
            if self._settings.get("val_json_bytes", "utf8") != "utf8":
                self._warn("bytes that are decoded twice")
        if name in _BASE64_DIGITS:
            return _also(_without(schema, "format"), _base64(core if validator else {}, _BASE64_DIGITS[name]))
        return schema

    def _by_type(self, method: Callable[[Core], _Json], core: Core) -> _Json:
        """The schema of one node. `method` gives pydantic's own, which is kept where it says enough."""
        kind = core["type"]
        if kind in _UNKNOWN_TYPES:
            raise self._refuse(f"pydantic's check {kind!r}")
        if kind in (*_TEMPORAL_FORMATS, "fraction"):
            if any(name in core for name in _COMPARISONS):
                raise self._refuse(f"a bound on a {kind}")
            if "multiple_of" in core:
                self._warn(f"multiple_of on a {kind}")
        match kind:
            case "int" | "float":
                return _number("integer" if kind == "int" else "number", core)
            case "decimal":
                return self._decimal(core)
            case "date" | "time" | "datetime" | "timedelta":
                return self._temporal(core)
            case "url" | "multi-host-url":
                return _url(core)
            case "fraction":
                return _matching({"type": "string"}, _FORMATS["fraction"])
            case "complex":
                return _matching({"type": "string"}, rf"{_REAL}(?:j|[+-][0-9]{{1,15}}(?:\.[0-9]{{1,15}})?j)?")
            case "bytes":
                return _bytes(core, self._settings.get("val_json_bytes", "utf8"))
            case "str":
                return _string(with_string_config(core, self._settings))
            case "literal" | "enum":
                return self._listed(core, method(core))
            case "set" | "frozenset":
                return self._set(method, core)
            case "tuple" | "named-tuple":  # pydantic lets these lengths replace those that the items imply.
                schema = method(_without(core, "min_length", "max_length"))
                return _also(schema, _lengths(core, "Items"))
            case "custom-error" if core["custom_error_type"] == "is_hashable":
                return {"type": ["string", "number", "boolean", "null"]}
            case "model-fields" | "typed-dict":
                return self._with_extras(core, method(core))
        return method(core) | {"propertyNames": self._keys(core)} if "keys_schema" in core else method(core)

    def _temporal(self, core: Core) -> _Json:
        """Always ISO 8601, which pydantic reads even if the model dumps numbers."""
        kind, zone = core["type"], core.get("tz_constraint", "aware")
        if zone == "naive":
            return _matching({"type": "string"}, f"{DATE}T" * (kind == "datetime") + LOCAL_TIME)
        if zone != "aware":
            raise self._refuse("a fixed time zone")
        schema = {"type": "string", "format": _TEMPORAL_FORMATS[kind]}
        return _matching(schema, "(?!.*[0-9]{6}).*") if kind == "timedelta" else schema

    def _listed(self, core: Core, schema: _Json) -> _Json:
        """Leaves out the values that do not survive JSON, such as tuples and bytes."""
        validator, values = SchemaValidator(_without(core, "ref")), schema.get("enum", [schema.get("const")])
        kept = [value for value in values if _accepts(validator, value)]
        if not kept:
            self._warn("only values that pydantic does not read from JSON")
        return schema | {"enum": kept} if 0 < len(kept) < len(values) else schema

    def _set(self, method: Callable[[Core], _Json], core: Core) -> _Json:
        items = core.get("items_schema", {"type": "any"})
        if hashable := self._deferred.hashable(items):
            core = core | {"items_schema": hashable}
        else:
            self._warn("a set of items that cannot be hashed")
        may_repeat = core.get("min_length", 0) <= 1 and not _is_listed(items)  # pydantic drops the repeats.
        return _without(method(core), "uniqueItems") if may_repeat else method(core)

    def _with_extras(self, core: Core, schema: _Json) -> _Json:
        """Keeps the names of extra properties within their type, and apart from every name that sets a field."""
        listed = schema["properties"]
        aliases = (path[0] for field in core["fields"].values() for path in _alias_paths(field))
        if "allow" in (core.get("extra_behavior"), self._settings.get("extra_fields_behavior")):
            schema["properties"] = listed | {name: False for name in (*core["fields"], *aliases) if name not in listed}
        if "extras_keys_schema" in core:
            own = [{"const": name} for name in listed]
            schema["propertyNames"] = {"anyOf": [self.generate_inner(core["extras_keys_schema"]), *own]}
        return schema

    def _keys(self, mapping: Core) -> _Json:
        """The schema of a dict's keys. In JSON they are strings, which pydantic converts to the keys' type."""
        core = self._deferred.moved(mapping["keys_schema"])
        while core["type"] == "chain":
            core = core["steps"][0]
        schema, kind = self.generate_inner(core), core["type"]
        converts = any(map(with_string_config(core, self._settings).get, ("strip_whitespace", "to_lower", "to_upper")))
        is_one_to_one = kind in ("int", "any", "date") or _is_listed(core) or (kind == "str" and not converts)
        if mapping.get("min_length", 0) > 1 and not is_one_to_one:
            self._warn("a min_length and keys that can be spelt in several ways")
        if kind in ("int", "float") and "multiple_of" not in core:
            numbers = plain_pattern(*moved_inward(*_bounds(core)), fractions=kind == "float")
            return _matching({"type": "string"}, f"(?!-0$){numbers}")
        if kind == "bool":
            return {"enum": ["true", "false"]}
        if kind == "enum" and core.get("sub_type") == "int":
            return {"enum": [str(member.value) for member in core["members"]]}
        if schema.get("type", "string") != "string":
            raise self._refuse(f"keys of the type {kind!r}")
        return schema

    def _decimal(self, core: Core) -> _Json:
        text = _matching({"type": "string"}, plain_pattern(*moved_inward(*_bounds(core)), fractions=True))
        digits, places = core.get("max_digits"), core.get("decimal_places")
        digits = digits if digits is None or places is not None else min(digits, _MOST_DIGITS)
        if "multiple_of" in core:
            _, step, exponent = Decimal(str(core["multiple_of"])).normalize().as_tuple()
            if step != (1,) or int(exponent) > 0:
                raise self._refuse("a Decimal's multiple_of other than 1, 0.1, 0.01 and so on")
            text = _matching(text, f"-?{_decimal_digits(15, -int(exponent))}")
        elif digits is None and places is None:
            return {"anyOf": [_number("number", core), text]}
        # A JSON number passes through a float, which may change its digits.
        if digits is not None and places is None:
            return _matching(text, f"-?(?:{'|'.join(_decimal_digits(n, digits - n) for n in range(digits + 1))})")
        return (
            text
            if places is None
            else _matching(text, f"-?{_decimal_digits(28 if digits is None else digits - places, places)}")
        )


def _number(name: str, core: Core) -> _Json:
    schema: _Json = {"type": name}
    low, high = _bounds(core)
    if "multiple_of" in core:
        step = core["multiple_of"]
        schema["multipleOf"] = step if isinstance(step, int) else float(step)
        if name == "number" or not isinstance(step, int):  # Larger integers change as they become floats.
            low, high = max(low, (-(2**53), 0)), min(high, (2**53, 0))
    for (limit, side), keyword, inward in [(low, "minimum", math.inf), (high, "maximum", -math.inf)]:
        if name == "number" and side and 2**53 <= abs(limit) < math.inf:  # A nearby integer would round to the limit.
            limit, side = math.nextafter(limit, inward), 0
        if abs(limit) != math.inf:
            schema[f"exclusive{keyword.title()}" if side else keyword] = limit
    return schema


def _string(core: Core) -> _Json:
    schema = {"type": "string", **_lengths(core, "Length")}
    patterns = [pattern for pattern in (core.get("pattern"), *core.get("patterns", ())) if pattern is not None]
    for pattern in patterns:
        schema = _also(schema, {"pattern": _with_inline_flags(pattern)})
    if core.get("ascii_only"):
        schema = _matching(schema, _ASCII)
    if core.get("strip_whitespace") and (patterns or core.get("min_length")):  # These see the stripped string.
        schema = _matching(schema, r"(?:\S(?:[\s\S]*\S)?)?")
    return schema


def _with_inline_flags(pattern: str | re.Pattern[str]) -> str:
    if isinstance(pattern, str):
        return pattern
    flags = "".join(letter for letter, flag in _INLINE_FLAGS.items() if pattern.flags & flag)
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern


def _bytes(core: Core, encoding: str) -> _Json:
    """pydantic's lengths count the decoded bytes, and a schema's the characters."""
    if encoding == "base64":
        return {"type": "string"} | _base64(core, _BASE64_DIGITS["base64url"])
    lengths = _lengths(core, "Length")
    if encoding == "hex":
        return _matching({"type": "string"} | {key: 2 * size for key, size in lengths.items()}, f"(?:{HEX}{HEX})*")
    return _matching({"type": "string"} | lengths, _ASCII) if "max_length" in core else {"type": "string"} | lengths


def _base64(core: Core, digit: str) -> _Json:
    """Groups of three bytes, and then a padded one with none, one or two. The spare bits must be zero."""
    least, most = core.get("min_length", 0), core.get("max_length")
    alternatives = []
    for rest, ending in enumerate(["", f"{digit}[AQgw]==", f"{digit}{{2}}[AEIMQUYcgkosw048]="]):
        padded = bool(rest)
        lengths = {"minLength": 4 * (max(math.ceil((least - rest) / 3), 0) + padded)}
        if most is not None:
            lengths["maxLength"] = 4 * ((most - rest) // 3 + padded)
        if lengths["minLength"] <= lengths.get("maxLength", math.inf):
            alternatives.append(_matching(lengths, f"(?:{digit}{{4}})*{ending}"))
    return {"anyOf": alternatives or [False]}


def _url(core: Core) -> _Json:
    """pydantic measures a URL after it has normalised it."""
    schemes = "|".join(map(re.escape, core.get("allowed_schemes") or [])) or "[a-z]+"
    schema = _matching({"type": "string"} | _lengths(core, "Length"), f"(?:{schemes}){_AFTER_SCHEME}")
    if "max_length" in core:  # It may gain a path and a port.
        port = f":{core['default_port']}" if core.get("default_port") else ""
        schema["maxLength"] = max(core["max_length"] - len(core.get("default_path") or "/") - len(port), 0)
    if "min_length" in core:  # It may lose a port, a segment such as `/./`, and a file's host.
        schema = _matching(schema, r"(?!file:|.*(?::[0-9]|/\.|%2[eE])).*")
    return schema


def _alias_paths(field: Core) -> list[list[Any]]:
    alias = field.get("validation_alias") or []
    return [[alias]] if isinstance(alias, str) else alias if all(isinstance(one, list) for one in alias) else [alias]


def _accepts(validator: SchemaValidator, value: Any) -> bool:
    check_time()
    try:
        validator.validate_json(json.dumps(value))
    except ValidationError:
        return False
    return True


def _lengths(core: Core, unit: str) -> _Json:
    return {f"{end}{unit}": core[f"{end}_length"] for end in ("min", "max") if f"{end}_length" in core}


def _decimal_digits(whole: int, places: int) -> str:
    fraction = rf"(?:\.[0-9]{{1,{places}}})" if places else "(?:)"
    return f"[0-9]{{1,{whole}}}{fraction}?" if whole > 0 else f"0{fraction}"


def _bounds(core: Core) -> tuple[Bound, Bound]:
    def bound(name: str, side: int, is_exclusive: bool) -> list[Bound]:
        if name not in core:
            return []
        limit = core[name] if isinstance(core[name], int) else float(core[name])
        return [(limit, side if is_exclusive or Decimal(str(limit)) != Decimal(str(core[name])) else 0)]

    lows, highs = bound("ge", 1, False) + bound("gt", 1, True), bound("le", -1, False) + bound("lt", -1, True)
    return max(lows, default=(-math.inf, 0)), min(highs, default=(math.inf, 0))


def _is_listed(core: Core) -> bool:
    return core.get("type") in ("enum", "literal", "bool", "definition-ref")


def _without(schema: _Json, *keys: str) -> _Json:
    return {name: value for name, value in schema.items() if name not in keys}


def _also(schema: _Json, other: _Json) -> _Json:
    return schema | {"allOf": [*schema.get("allOf", []), other]} if other else schema


def _matching(schema: _Json, pattern: str) -> _Json:
    return _also(schema, {"pattern": f"^(?:{pattern})$"})

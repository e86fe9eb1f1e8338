"""Moves the checks that pydantic runs after a type onto the type itself, in a model's core schema.

pydantic puts `Field(ge=0)` into the node of an `int`. Where it cannot, as on a union or after a validator, it wraps the
node in a function that checks the result. Its JSON schema leaves such a check out, or writes it under a wrong key.
"""

import functools
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import SchemaValidator

from jaxgen.constraints._compiler.limits import check_time

Core: TypeAlias = Any
"""A node of pydantic's core schema, which is what it validates by."""

_BOUNDS, _LENGTHS = ("gt", "ge", "lt", "le"), ("min_length", "max_length")
_CONVERSIONS = ("strip_whitespace", "to_lower", "to_upper")
_TIGHTER: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(["gt", "ge", "min_length"], max),
    **dict.fromkeys(["lt", "le", "max_length", "max_digits", "decimal_places"], min),
}
_MAPPINGS = ("dict", "frozendict", "ordered-dict", "counter")
_SIZED = (
    "bytes",
    "encoded-bytes",
    "url",
    "multi-host-url",
    "list",
    "deque",
    "tuple",
    "named-tuple",
    "set",
    "frozenset",
)
_CHECKS_OF = {
    **dict.fromkeys(["int", "float", "byte-size"], (*_BOUNDS, "multiple_of")),
    **dict.fromkeys([*_SIZED, *_MAPPINGS], _LENGTHS),
    "decimal": (*_BOUNDS, "multiple_of", "max_digits", "decimal_places"),
    "str": (*_LENGTHS, *_CONVERSIONS, "pattern", "ascii_only"),
}
_UNCHANGED = {"to_lower": r"^[\x00-@\[-\x7f]*$", "to_upper": r"^[\x00-`{-\x7f]*$"}
_UNHASHABLE = ("list", "deque", "set", "dict", "ordered-dict", "counter", "typed-dict")
_SCALARS = {"type": "union", "choices": [{"type": kind} for kind in ("str", "float", "bool", "none")]}
_OWN_TYPES = {"ByteSize.": "byte-size", "EncodedBytes.": "encoded-bytes", "GenerateSchema._path_schema": "path"}
_MISPLACED_KEYS = (*_BOUNDS, "multiple_of", "max_digits", "decimal_places")
_LENGTH_KEYS = ("minLength", "maxLength", "minItems", "maxItems")
_HOOKS = ("pydantic_js_functions", "pydantic_js_annotation_functions")
_KEYWORDS = {
    "gt": ["exclusiveMinimum"],
    "ge": ["minimum"],
    "lt": ["exclusiveMaximum"],
    "le": ["maximum"],
    "multiple_of": ["multipleOf"],
    "pattern": ["pattern"],
    "min_length": ["minLength", "minItems", "minProperties"],
    "max_length": ["maxLength", "maxItems", "maxProperties"],
}


class _Check(NamedTuple):
    """One of `Field`'s arguments, and pydantic's own function that raises if a value breaks it."""

    name: str
    value: Any
    validate: Callable[[Any], object]

    def passes(self, value: object) -> bool:
        try:
            self.validate(value)
        except (TypeError, ValueError):
            return False
        return True


def own_function(core: Core) -> str:
    """The name of the function by which a node validates, if it is one of pydantic's."""
    function = _function(core)
    function = function.func if isinstance(function, functools.partial) else function
    is_own = str(getattr(function, "__module__", "")).startswith("pydantic.")
    return getattr(function, "__qualname__", "") if is_own else ""


def kind_of(core: Core) -> str:
    """A node's type. The types that pydantic builds from functions get names of their own."""
    name = own_function(core)
    return next((kind for start, kind in _OWN_TYPES.items() if name.startswith(start)), core["type"])


def with_string_config(core: Core, config: dict[str, Any]) -> Core:
    """A string's node, with the defaults of its model written in."""
    names = (*_LENGTHS, *_CONVERSIONS)
    return {name: config[f"str_{name}"] for name in names if config.get(f"str_{name}") is not None} | core


class DeferredChecks(NamedTuple):
    """Moves checks in copies of a model's nodes. The model itself is never changed.

    Attributes:
        definitions: The nodes that references point to.
        config: The config of the model that holds the nodes.
        warn: Called for each check that cannot be moved.
    """

    definitions: dict[str, Core]
    config: dict[str, Any]
    warn: Callable[[str], None]

    def moved(self, core: Core) -> Core:
        """The node, with the checks that it runs after its inner type moved onto that type."""
        if not (checks := list(_checks_of(core))):
            return core
        inner, stale = core["steps"][0] if core["type"] == "chain" else core["schema"], [*_MISPLACED_KEYS]
        for check in checks:
            if narrowed := self._narrowed(inner, check):
                inner = narrowed
                stale += _LENGTH_KEYS
            else:
                self.warn(f"the check {check.name}={check.value!r}")
        metadata = dict(core.get("metadata") or {})
        updates = metadata.get("pydantic_js_updates", {})
        metadata["pydantic_js_updates"] = {key: value for key, value in updates.items() if key not in stale}
        if _has_custom_schema(inner):  # That schema may ignore the node, and so the checks that were moved onto it.
            metadata[_HOOKS[1]] = [functools.partial(_with_keywords, checks), *metadata.get(_HOOKS[1], ())]
        return {"type": "chain", "steps": [inner], "metadata": metadata} | {k: core[k] for k in core.keys() & {"ref"}}

    def hashable(self, core: Core) -> Core | None:
        """The part of a type that a set can hold."""
        return self._narrowed(core, _Check("hashable", True, hash))

    def _narrowed(self, core: Core, check: _Check, trail: tuple[str, ...] = ()) -> Core | None:
        """A node whose values all pass the check. `None` if no value is sure to pass."""
        check_time()
        core = {key: value for key, value in self.moved(core).items() if key != "ref"}
        if any(getattr(hook, "__qualname__", "").startswith("_SecretField.") for hook in _hooks(core)):
            core["metadata"] = core["metadata"] | {_HOOKS[0]: []}  # A secret's schema ignores the node.
        narrowed = functools.partial(self._narrowed, check=check, trail=trail)
        match kind := kind_of(core):
            case "definition-ref":
                if (reference := core["schema_ref"]) in trail:
                    return None
                return self._narrowed(self.definitions[reference], check, (*trail, reference))
            case "nullable" if not check.passes(None):
                return narrowed(core["schema"])
            case "union":
                choices = (one[0] if isinstance(one, tuple) else one for one in core["choices"])
                return core | {"choices": kept} if (kept := list(filter(None, map(narrowed, choices)))) else None
            case "chain":
                return core | {"steps": [first]} if (first := narrowed(core["steps"][0])) else None
            case "literal" | "enum" | "bool" | "none":
                values = core.get("expected") or core.get("members") or ([True, False] if kind == "bool" else [None])
                if len(kept := list(filter(check.passes, values))) == len(values):
                    return core
                if kind == "enum":
                    kept = [member.value for member in kept]
                return {"type": "literal", "expected": kept} if kept else None
            case "any" if check.name == "hashable":
                return _SCALARS
            case "any":
                return narrowed({"type": "union", "choices": [{"type": one} for one in ("float", "str", "list")]})
            case "tuple" if check.name == "hashable":
                items = list(map(narrowed, core["items_schema"]))
                return core | {"items_schema": items} if all(items) else None
        if key := _inner_key(kind, core):
            return core | {key: inner} if (inner := narrowed(core[key])) else None
        if check.name == "hashable":
            return None if kind in _UNHASHABLE or core.get("cls", object).__hash__ is None else core
        if check.name not in _CHECKS_OF.get(kind, ()):
            return None
        return _with_check(with_string_config(core, self.config) if kind == "str" else core, check)


def _function(core: Core) -> Any:
    return core["function"].get("function") if isinstance(core.get("function"), dict) else None


def _hooks(core: Core) -> list[Any]:
    """The functions that edit or replace a node's JSON schema."""
    return [hook for key in _HOOKS for hook in (core.get("metadata") or {}).get(key, ())]


def _has_custom_schema(core: Core) -> bool:
    """Whether the node, or one that it wraps, has a `WithJsonSchema` or a user's `__get_pydantic_json_schema__`."""
    modules = [str(getattr(hook, "__module__", "")) for hook in _hooks(core)]
    if any(module == "pydantic.json_schema" or not module.startswith("pydantic.") for module in modules):
        return True
    key = _inner_key(core["type"], core)
    parts = [core[key]] if key else [*core.get("steps", ())[:1], *core.get("choices", ())]
    return any(_has_custom_schema(part) for part in parts if isinstance(part, dict))


def _with_keywords(checks: list[_Check], core: Core, handler: Callable[[Core], dict[str, Any]]) -> dict[str, Any]:
    plain = (check for check in checks if isinstance(check.value, str if check.name == "pattern" else int | float))
    added = [
        {key: value}
        for name, value, _ in plain
        if value not in (math.inf, -math.inf)
        for key in _KEYWORDS.get(name, ())
    ]
    schema = handler(core)
    return schema | {"allOf": [*schema.get("allOf", ()), *added]} if added else schema


def _checks_of(core: Core) -> Iterator[_Check]:
    function = _function(core)
    if core["type"] == "function-after" and isinstance(function, functools.partial) and own_function(core):
        yield from (_Check(name, value, function) for name, value in function.keywords.items())
    if core["type"] == "chain":
        for step in core["steps"][1:]:
            step = step["schema"] if step["type"] == "function-wrap" and own_function(step) else step
            if step["type"] == "str":
                names = (name for name in _CHECKS_OF["str"] if step.get(name))
                yield from (_Check(name, step[name], SchemaValidator(step).validate_python) for name in names)


def _inner_key(kind: str, core: Core) -> str | None:
    """For a node that wraps another, the key of the one that reads the JSON."""
    if kind == "lax-or-strict":
        return "strict_schema" if core.get("strict") else "lax_schema"
    if kind == "json-or-python":
        return "json_schema"
    if kind.startswith("function-") or kind in ("nullable", "default", "custom-error"):
        return next((key for key in ("json_schema_input_schema", "schema") if key in core), None)
    return None


def _with_check(core: Core, check: _Check) -> Core | None:
    name, value = check.name, check.value
    if name in (*_BOUNDS, "multiple_of") and not isinstance(value, int | float | Decimal):
        return None
    if core.get("to_lower") or core.get("to_upper"):  # The check sees the converted string.
        core = core | {
            "patterns": (*core.get("patterns", ()), _UNCHANGED["to_lower" if core.get("to_lower") else "to_upper"])
        }
    if name == "pattern":
        return core | {"patterns": (*core.get("patterns", ()), value)}
    if name == "multiple_of":
        return _with_step(core, value)
    return core | {name: _TIGHTER[name](core[name], value) if name in core and name in _TIGHTER else value}


def _with_step(core: Core, step: Any) -> Core | None:
    exact = Fraction(str(step))
    if "multiple_of" in core:
        other = Fraction(str(core["multiple_of"]))
        return core | {"multiple_of": math.lcm(*map(int, (exact, other)))} if exact % 1 == other % 1 == 0 else None
    if core["type"] == "decimal":
        is_power_of_ten = exact.numerator == 1 and str(exact.denominator).rstrip("0") == "1"
        return core | {"multiple_of": step} if is_power_of_ten else None
    # This check takes a remainder of floats, which is zero only for a step that a float holds exactly.
    return core | {"multiple_of": step} if exact == step else None

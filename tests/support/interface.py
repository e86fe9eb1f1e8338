"""Describes the public interface of the jaxgen that is imported, and finds what a later one has broken.

To record a release, put it on `PYTHONPATH` and run
`python -P tests/support/interface.py > tests/released/interface.json`.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
from unittest import mock

MODULES = ["", ".cli", ".constraints", ".decode", ".harness", ".models", ".server", ".testing", ".text", ".transforms"]
COMMANDS = ["generate", "chat", "score", "serve"]
# Only jaxgen makes these, from private types. Their constructors may change, as may any that needs a private argument.
MADE_BY_JAXGEN = {"Prefix", "Session", "State", "Stream"}

_Parameter = inspect.Parameter
_POSITIONAL = {_Parameter.POSITIONAL_ONLY.name, _Parameter.POSITIONAL_OR_KEYWORD.name}
_VARIADIC = {_Parameter.VAR_POSITIONAL.name, _Parameter.VAR_KEYWORD.name}


def parameters(function):
    """Each public parameter as `[name, kind, repr of its default or None]`, or `None` if a private one is required."""
    found = inspect.signature(function).parameters.values()
    if any(p.name.startswith("_") and p.default is p.empty for p in found):
        return None
    public = [p for p in found if not p.name.startswith("_")]
    return [[p.name, p.kind.name, None if p.default is p.empty else _public_repr(p.default)] for p in public]


def _public_repr(value):
    """Without a dataclass's private or empty fields, which a release may add."""
    return re.sub(r", (\w+=\(\)|_\w+=\w+)", "", repr(value))


def names():
    """Every public name and class member, with its parameters if it is a function."""
    found = {}
    for module in (importlib.import_module(f"jaxgen{suffix}") for suffix in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_called = callable(value) and name not in MADE_BY_JAXGEN
            found[path] = parameters(value) if is_called and not _has_foreign_constructor(value) else None
            if inspect.isclass(value):
                found |= {f"{path}.{member}": described for member, described in _members(value)}
    return found


def _is_ours(value):
    return value.__module__.startswith("jaxgen")


def _has_foreign_constructor(value):
    return inspect.isclass(value) and not any("__init__" in vars(base) for base in filter(_is_ours, value.__mro__))


def _members(cls):
    bases = list(filter(_is_ours, cls.__mro__))
    members = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    members |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    protocols = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"}
    for name in sorted(name for name in members if not name.startswith("_") or name in protocols):
        yield name, parameters(value) if inspect.isroutine(value := getattr(cls, name, None)) else None


def flags():
    """Every flag and positional argument of each command, with how many values it takes, its default and choices."""
    from jaxgen.cli._flags import parse

    found = {}
    for command in COMMANDS:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_intermixed_args", autospec=True) as parsing:
            parsing.return_value = mock.MagicMock(), []
            parse([command])
        for action in parsing.call_args.args[0]._actions:
            for flag in action.option_strings or [action.dest]:
                choices = action.choices and list(action.choices)
                found[f"{command} {flag}"] = [action.nargs, repr(action.default), choices]
    return found


def broken_calls(old, new):
    """Why a call that fitted the old parameters may not fit the new ones, or may mean something else."""
    if new is None:
        yield "it can no longer be called"
        return
    by_name = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if kind in _VARIADIC:
            if kind not in (kind for _, kind, _ in new):
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        else:
            new_index, new_kind, new_default = by_name[name]
            if new_kind not in (kind, _Parameter.POSITIONAL_OR_KEYWORD.name):
                yield f"{name} is now {new_kind}"
            elif kind in _POSITIONAL and new_index != index:
                yield f"{name} has moved"
            if default not in (None, new_default):
                yield f"{name} had the default {default}, and has {new_default}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and kind not in _VARIADIC and default is None:
            yield f"{name} is new and required"


def _one_per_line(entries):
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()) + "\n}"


if __name__ == "__main__":
    print(f'{{"names": {_one_per_line(names())},\n"flags": {_one_per_line(flags())}}}')

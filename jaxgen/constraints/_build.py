"""The public calls. Each checks its arguments, runs the compiler, and puts the table on the device."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgen._core.arguments import whole_number
from jaxgen._core.buckets import power_of_two
from jaxgen._core.vocabulary import vocabulary_of
from jaxgen._core.warn import warn
from jaxgen.constraints._compiler import (
    Allowed,
    CallSyntax,
    Compiled,
    compile_calls,
    compile_choice,
    compile_regex,
    compile_schema,
)
from jaxgen.constraints._device.constraint import Constraint
from jaxgen.constraints._device.matcher import Matcher
from jaxgen.transforms import Transform

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LEAST_STACK = 64
_DEEPEST_ARGUMENT = 32


def choice(tokenizer: "PreTrainedTokenizerBase", options: Iterable[str]) -> Transform:
    """Makes the new text exactly one of `options`.

    Args:
        tokenizer: The model's transformers tokenizer.
        options: The allowed texts. Spaces count: after a prompt that ends in a word, most should start with one.

    Raises:
        ValueError: There is no option, or the tokenizer cannot spell one.

    Example:
        ```python
        verdict = constraints.choice(tokenizer, [" yes", " no"])
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, transform=verdict)
        ```
    """
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise TypeError(f"options must be a list of strings, got {options!r}")
    return _on_device(compile_choice(options, vocabulary_of(tokenizer)))


def regex(tokenizer: "PreTrainedTokenizerBase", pattern: str) -> Transform:
    """Makes the new text pass `re.fullmatch(pattern, text)`.

    Args:
        tokenizer: The model's transformers tokenizer.
        pattern: In the syntax of Python's `re`, with flags inline, as in `(?i)yes|no`.

    Raises:
        ValueError: The pattern is broken or too large, needs text that the tokenizer cannot spell, or has a
            lookaround, a backreference, a word boundary, or an atomic group or possessive quantifier.

    Example:
        ```python
        year = constraints.regex(tokenizer, " [12][0-9]{3}")
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, transform=year)
        ```
    """
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string, with any flags inline as in '(?i)yes|no'; got {pattern!r}")
    return _on_device(compile_regex(pattern, vocabulary_of(tokenizer)))


def json_schema(
    tokenizer: "PreTrainedTokenizerBase", schema: Mapping[str, Any] | str | bool | type, *, max_depth: int = 32
) -> Transform:
    """Makes the new text a JSON value that is valid under `schema`, on one line, with properties in the schema's order.

    Args:
        tokenizer: The model's transformers tokenizer.
        schema: A JSON Schema (drafts 4 to 2020-12) as a dict or as JSON text, or a pydantic model. It may be in
            the envelope of a tool or a response format, such as `{"name": ..., "schema": ...}`.
        max_depth: How many arrays and objects of a recursive or free-form part may be open at once, up to 1,000.

    Raises:
        ValueError: The schema is broken or too large, has a keyword that would not be enforced, or needs text that
            the tokenizer cannot spell. The message gives the place in the schema.

    Example:
        ```python
        tree = {"type": "object", "properties": {"name": {"maxLength": 20}, "parts": {"items": {"$ref": "#"}}}}
        transform = constraints.json_schema(tokenizer, tree, max_depth=6)
        ```
    """
    max_depth = whole_number("max_depth", max_depth, 0)
    is_model = isinstance(schema, type) and hasattr(schema, "model_json_schema")
    if not is_model and not isinstance(schema, Mapping | str | bool):
        raise TypeError(f"schema must be a dict, JSON text or a pydantic model class, got {schema!r}")
    return _on_device(compile_schema(schema, vocabulary_of(tokenizer), max_depth))


def grammar(tokenizer: "PreTrainedTokenizerBase", text: str) -> Transform:
    """Makes the new text follow a context-free grammar. It needs the `grammar` extra.

    llguidance computes the allowed tokens on the host, at each step. If the budget ends first, the text is only the
    start of a match, and the result ends with `LENGTH`.

    Args:
        tokenizer: The model's transformers tokenizer.
        text: The grammar, in Lark's syntax as llguidance takes it, or in GBNF.

    Raises:
        ValueError: llguidance refuses the grammar, or it has more than 262,144 bytes or takes over 5 seconds to build.

    Example:
        ```python
        nested = constraints.grammar(tokenizer, 'start: " " item\\nitem: /[0-9]/ | "(" item "+" item ")"')
        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, transform=nested)
        ```
    """
    if not isinstance(text, str):
        raise TypeError(f"the grammar must be a string, in Lark's syntax or GBNF; got {text!r:.60}")
    try:
        from jaxgen.constraints._grammar.transform import Grammar
    except ModuleNotFoundError as error:
        raise ImportError(f"a grammar needs {error.name}: install jaxgen's `grammar` extra") from error
    return Grammar.of(text, vocabulary_of(tokenizer))


def tool_calls(tokenizer: "PreTrainedTokenizerBase", syntax: CallSyntax, allowed: Allowed) -> Transform:
    """Makes each call that is begun name one of the tools and fit its schema. A pipeline's `tool_choice` uses it."""
    return _on_device(compile_calls(syntax, allowed, vocabulary_of(tokenizer), _DEEPEST_ARGUMENT))


def _on_device(compiled: Compiled) -> Transform:
    for message in compiled.warnings:
        warn(message)
    with jax.ensure_compile_time_eval():  # Inside the caller's jit, the table stays concrete, so `check` can read it.
        matcher = Matcher(*jax.device_put((compiled.table, np.int32(compiled.max_depth))))
    return Constraint(matcher, power_of_two(compiled.stack_size, _LEAST_STACK))

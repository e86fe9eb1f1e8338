"""Transforms that make the output match: one of some choices, a regular expression, a JSON schema, or a grammar.

The first three are compiled once, on the host, into a table that the decoding loop reads on the device. JSON schemas
need the `constraints` extra, and grammars the `grammar` extra.
"""

from jaxgen.constraints._build import choice, grammar, json_schema, regex

__all__ = ["choice", "grammar", "json_schema", "regex"]

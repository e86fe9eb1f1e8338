"""Transforms that make the output match: one of some choices, a regular expression, or a JSON schema.

Each is compiled once, on the host, into a table that the decoding loop reads on the device. JSON schemas need
the `constraints` extra.
"""

from jaxgen.constraints._build import choice, json_schema, regex

__all__ = ["choice", "json_schema", "regex"]

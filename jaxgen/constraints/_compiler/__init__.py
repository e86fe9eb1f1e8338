"""Compiles choices, a pattern or a schema into a table of NumPy arrays. It runs on the host and uses no JAX.

The rest of jaxgen uses only the names below: its functions, the syntax of tool calls, and the layout of the table.
"""

from jaxgen.constraints._compiler.automata.pushdown import DEAD, ENDED, RETURN, START, UNCOUNTED
from jaxgen.constraints._compiler.stages import (
    Compiled,
    compile_calls,
    compile_choice,
    compile_regex,
    compile_schema,
    unenforced,
)
from jaxgen.constraints._compiler.syntax import CALL_ID, Allowed, CallSyntax, Tags
from jaxgen.constraints._compiler.tables.layout import MOST_PARTS, NO_PART, NOWHERE, WORD_BITS, Action, Table

__all__ = [
    "CALL_ID",
    "DEAD",
    "ENDED",
    "MOST_PARTS",
    "NOWHERE",
    "NO_PART",
    "RETURN",
    "START",
    "UNCOUNTED",
    "WORD_BITS",
    "Action",
    "Allowed",
    "CallSyntax",
    "Compiled",
    "Table",
    "Tags",
    "compile_calls",
    "compile_choice",
    "compile_regex",
    "compile_schema",
    "unenforced",
]

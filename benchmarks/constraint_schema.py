"""A ten-field schema, and what its constraint costs to build beside outlines-core's own index."""

import collections
import copy
import json
import time

import jax
import outlines_core.json_schema

from jaxgen import constraints
from jaxgen._core.vocabulary import vocabulary_of

_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "email": {"type": "string", "format": "email"},
    "city": {"type": "string"},
    "joined": {"type": "string", "format": "date"},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
    "balance": {"type": "number"},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 5},
    "notes": {"type": ["string", "null"]},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}


def build_times(tokenizer) -> dict:
    """Wall seconds for jaxgen's table and for outlines-core's index of the same schema, and the table's bytes.

    Both sides start from a tokenizer that has not been read before.
    """
    jax.device_put(0)  # Starting the backend is no part of a build.
    fresh = copy.copy(tokenizer)
    start = time.perf_counter()
    constraint = jax.block_until_ready(constraints.json_schema(fresh, SCHEMA))
    ours = time.perf_counter() - start

    fresh = copy.copy(tokenizer)
    start = time.perf_counter()
    ids = collections.defaultdict(list)
    for index, piece in vocabulary_of(fresh).pieces.items():
        ids[piece].append(index)
    pattern = outlines_core.json_schema.build_regex_from_schema(json.dumps(SCHEMA))
    outlines_core.Index(pattern, outlines_core.Vocabulary(tokenizer.eos_token_id, dict(ids)))
    theirs = time.perf_counter() - start

    table_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(constraint))
    return {"build_seconds": ours, "outlines_core_seconds": theirs, "table_bytes": table_bytes}

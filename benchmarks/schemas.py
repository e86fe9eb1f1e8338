"""What constraints do with real schemas: how many they serve, and what building and decoding cost.

    python -m benchmarks.schemas SCHEMAS.jsonl

Each line of the file has a `schema`, and `tests` that each have `data` and `valid`, as in JSONSchemaBench's MaskBench
and in the JSON Schema Test Suite.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import transformers

import jaxgen
from benchmarks.features import CHAT, after, chat, speedup
from benchmarks.report import Row, table
from jaxgen import constraints, decode
from jaxgen import transforms as tx

_NODE = {"name": {"maxLength": 20}, "parts": {"items": {"$ref": "#"}, "maxItems": 10}, "notes": {}}
TREE = {"type": "object", "properties": _NODE, "required": list(_NODE)}
_TOO_LARGE = [
    {"pattern": "[ab]*a[ab]{40}$"},
    {"items": {"type": "number"}, "minItems": 10**9},
    {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]},
]
_CHUNK = 32


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one schema. `seconds` is its build's, or its refusal's."""

    seconds: float
    refusal: str | None = None
    valid_banned: tuple[str, ...] = ()
    invalid_allowed: tuple[str, ...] = ()

    @property
    def is_served(self) -> bool:
        return self.refusal is None and not self.valid_banned


@jax.jit(static_argnames="vocab_size")
def _read(constraint: tx.Transform, context: tx.Context, tokens: jax.Array, vocab_size: int) -> Any:
    def step(context: tx.Context, token: jax.Array) -> tuple[tx.Context, jax.Array]:
        logit = constraint(jnp.zeros((1, 1, vocab_size)), context)[..., token]
        return context.replace(state=constraint.update(token[None, None], logit, context)), logit[0, 0] == 0

    return jax.lax.scan(step, context, tokens)


def allows(constraint: tx.Transform, tokenizer: Any, text: str) -> bool:
    """Whether the tokenizer's own spelling of the text, and then the end token, may be written."""
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    context = tx.Context.from_tokens([[[0]]], eos_token_ids=tokenizer.eos_token_id)
    context = context.replace(state=constraint.init(context))
    for chunk in np.pad(tokens, (0, -len(tokens) % _CHUNK), "edge").reshape(-1, _CHUNK):
        context, allowed = _read(constraint, context, chunk, len(tokenizer))
        if not np.all(allowed):
            return False
    return True


def try_schema(tokenizer: Any, case: dict[str, Any]) -> Outcome:
    start = time.perf_counter()
    try:
        with warnings.catch_warnings(action="ignore"):
            constraint = jax.block_until_ready(constraints.json_schema(tokenizer, case["schema"]))
    except ValueError as error:
        return Outcome(time.perf_counter() - start, str(error))
    seconds = time.perf_counter() - start
    texts = [(json.dumps(test["data"]), test["valid"]) for test in case["tests"]]
    wrong = [(text, valid) for text, valid in texts if allows(constraint, tokenizer, text) != valid]
    return Outcome(seconds, None, *(tuple(text for text, valid in wrong if valid == kind) for kind in (True, False)))


def real_schemas(path: Path) -> list[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    outcomes = [try_schema(tokenizer, json.loads(line)) for line in path.read_text().splitlines()]
    seconds = [outcome.seconds for outcome in outcomes if outcome.refusal is None]
    served = 100 * statistics.mean(outcome.is_served for outcome in outcomes)
    return [
        Row(f"Of {len(outcomes)} schemas, built", 100 * len(seconds) / len(outcomes), "%"),
        Row("Built, with every valid instance allowed", served, "%"),
        Row("Invalid instances allowed", sum(len(outcome.invalid_allowed) for outcome in outcomes), ""),
        Row("Median time to build, on SmolLM2's tokenizer", statistics.median(seconds), " s"),
        Row("Longest time to build or to refuse", max(outcome.seconds for outcome in outcomes), " s"),
    ]


def recursive_schema() -> list[Row]:
    model, tokenizer = jaxgen.load_model(CHAT), transformers.AutoTokenizer.from_pretrained(CHAT)
    tree = constraints.json_schema(tokenizer, TREE)
    run = functools.partial(decode.generate, model, chat("Describe a bicycle's parts as JSON."), max_new_tokens=96)
    count = run(transform=tree).lengths.item()
    speed = speedup(lambda: run(eos_token_id=(), stop_when=after(count)), lambda: run(transform=tree))
    refusals = [try_schema(tokenizer, {"schema": schema, "tests": []}) for schema in _TOO_LARGE]
    if not all(outcome.refusal for outcome in refusals):
        raise RuntimeError("a schema that should be too large was built")
    return [
        Row("Decoding under a recursive schema against none; SmolLM2-135M", speed),
        Row("Longest time to refuse one of three runaway schemas", max(one.seconds for one in refusals), " s"),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemas", type=Path)
    rows = real_schemas(parser.parse_args().schemas)
    print(table(["Figure", "Value"], [row.cells() for row in rows]))

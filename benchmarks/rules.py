"""What a sampler or a grammar adds to a step of SmolLM2-135M with 16 rows.

A whole run varies by more than that, so the choice of tokens is timed apart: on a model that only looks its logits up.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import transformers

import jaxgen
from benchmarks.processes import timed
from benchmarks.report import Row
from benchmarks.workloads import NEW_TOKENS, SMOLLM2, random_ids
from jaxgen import constraints, decode, models
from jaxgen import transforms as tx

_SQL = r"""
start: statement+
statement: "SELECT " names " FROM " NAME (" WHERE " test)? ";\n"
names: NAME (", " NAME)*
test: NAME (" = " | " > ") (NUMBER | STRING) | "(" test (" AND " | " OR ") test ")"
NAME: /[a-z_]{1,12}/
NUMBER: /[0-9]{1,6}/
STRING: /'[^'\n]{0,40}'/
"""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Recorded(decode.Model):
    """Gives one of some logits that the real model has given."""

    table: jax.Array
    vocab_size = property(lambda self: self.table.shape[1])

    def init_cache(self, batch: int, slots: int, encoded: Any = None) -> decode.Cache:
        return models.Caches(())

    def __call__(self, tokens: Any, positions: Any, mask: Any, cache: Any) -> tuple[Any, Any]:
        return (tokens + positions)[..., None] % len(self.table), cache

    def logits(self, hidden: Any) -> jax.Array:
        return self.table[hidden[..., 0]]


def _shares_of_a_step(rules: dict[str, dict[str, Any]]) -> list[Row]:
    model, ids = jaxgen.load_model(SMOLLM2), random_ids(16, 32)
    generate = functools.partial(decode.generate, max_new_tokens=NEW_TOKENS, eos_token_id=(), strategy=decode.Sample())
    recorded = _Recorded(generate(model, ids[:1], key=jax.random.key(0), return_logits="raw").logits[0, 0])

    def seconds(model: decode.Model, rounds: int, **options: Any) -> float:
        def run(seed: int) -> None:  # Another seed gives other texts, whose masks a grammar has not seen.
            lengths = generate(model, ids[:, :1], key=jax.random.key(seed), **options).lengths
            if np.asarray(lengths).min() < NEW_TOKENS:
                raise RuntimeError("a row has ended early")

        return min(timed(functools.partial(run, seed))[0] for seed in range(rounds))

    steps, plain = seconds(model, 2), seconds(recorded, 6)
    return [Row(name, 100 * (seconds(recorded, 6, **options) - plain) / steps, "%") for name, options in rules.items()]


def samplers() -> list[Row]:
    made = {"top_n_sigma": tx.top_n_sigma(1), "p_less": tx.p_less(), "xtc": tx.xtc(0.5, 0.1), "dry": tx.dry(0.8)}
    rules: dict[str, dict[str, Any]] = {name: {"transform": rule} for name, rule in made.items()}
    rules["low_confidence"] = {"prune_when": decode.low_confidence(0.0, 16)}
    return _shares_of_a_step({f"`{name}`, as a share of a step; SmolLM2-135M, 16 rows": x for name, x in rules.items()})


def grammar() -> list[Row]:
    rule = constraints.grammar(transformers.AutoTokenizer.from_pretrained(SMOLLM2), _SQL)
    return _shares_of_a_step({"A grammar of SQL, as a share of a step; SmolLM2-135M, 16 rows": {"transform": rule}})

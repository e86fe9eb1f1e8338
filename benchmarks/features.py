"""What each feature costs or gains, as a ratio to jaxgen without it. Each function returns rows of a table."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import transformers

import jaxgen
from benchmarks.constraint_schema import SCHEMA, build_times
from benchmarks.processes import timed
from benchmarks.report import Row
from benchmarks.workloads import GPT2, NEW_TOKENS, random_ids
from jaxgen import constraints, decode
from jaxgen import transforms as tx

DISTILGPT2 = "distilbert/distilgpt2"
CHAT, LARGER_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGE = (
    "The lighthouse stood on a narrow spit of rock at the mouth of the harbour. Every evening the keeper climbed its "
    "hundred and twelve steps, trimmed the wick and polished the great lens. In winter the storms threw spray over the "
    "gallery, and the supply boat could not land for weeks. He kept a careful log of teh ships that passed, and of the "
    "birds that struck the glass on foggy nights."
)
ENDLESS: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "eos_token_id": ()}


def speedup(plain: Callable[[], Any], feature: Callable[[], Any], rounds: int = 4) -> float:
    """The best time of `plain` over that of `feature`. They take turns, and the first round holds the compilations."""
    times = [
        [timed(lambda run=run: jax.block_until_ready(run()))[0] for run in (plain, feature)] for _ in range(rounds)
    ]
    return float(np.divide(*np.min(times, axis=0)))


def compilations(run: Callable[[], Any]) -> int:
    events: list[str] = []

    def listen(event: str, duration: float, **details: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    run()
    jax.monitoring.unregister_event_duration_listener(listen)
    return events.count("/jax/core/compile/backend_compile_duration")


def compiled(model: decode.Model, ids: np.ndarray, **options: Any) -> Any:
    """`generate` compiled ahead, for runs too long to warm up. Call it with the model and the ids."""
    return jax.jit(functools.partial(decode.generate, **options)).lower(model, ids).compile()


def after(counts: Any) -> Any:
    """A stopping rule that stands in for an end token."""
    return jax.tree_util.Partial(_has_generated, np.reshape(counts, (-1, 1)))


def _has_generated(counts: Any, context: tx.Context) -> Any:
    return context.num_generated >= counts


def chat(text: str) -> list[int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]


def loop() -> list[Row]:
    model, one, many = jaxgen.load_model(GPT2), random_ids(1, 32), random_ids(16, 32)
    greedy = functools.partial(decode.generate, model, **ENDLESS)
    chain = tx.chain(
        tx.repetition_penalty(1.2), tx.no_repeat_ngram(3), tx.temperature(0.8), tx.top_k(50), tx.top_p(0.9)
    )
    sampling = {"strategy": decode.Sample(), "transform": chain, "key": jax.random.key(0)}
    streamed = speedup(lambda: greedy(one), lambda: decode.stream(model, one, **ENDLESS).result(), 6)
    chained = speedup(lambda: greedy(many), lambda: greedy(many, **sampling))
    unused = speedup(lambda: greedy(one), lambda: greedy(one, max_new_tokens=960, stop_when=after(NEW_TOKENS)), 6)
    return [
        Row("`stream` against `generate`; GPT-2, 1 prompt", streamed),
        Row("Sampling with a chain of five transforms against greedy; GPT-2, 16 prompts", chained),
        Row("A budget of 960 that ends after 64 against a budget of 64; GPT-2", unused),
    ]


def _draft_speedup(model: decode.Model, prompt: str, draft: Any, rounds: int) -> float:
    run = functools.partial(decode.generate, model, chat(prompt), max_new_tokens=80, eos_token_id=())
    if run().tolist() != run(draft=draft).tolist():
        raise RuntimeError("a draft changed the tokens")
    return speedup(run, lambda: run(draft=draft), rounds)


def speculation() -> list[Row]:
    small, lookup = jaxgen.load_model(CHAT), decode.PromptLookup()
    edit = f"Fix the spelling mistake in this passage and write it out again, with no other change.\n\n{PASSAGE}"
    story = "Write a short story about a fox."
    drafted = _draft_speedup(jaxgen.load_model(LARGER_CHAT), story, decode.DraftModel(small), 2)
    return [
        Row("Prompt lookup, editing a passage; SmolLM2-135M", _draft_speedup(small, edit, lookup, 3)),
        Row("Prompt lookup, writing a story; SmolLM2-135M", _draft_speedup(small, story, lookup, 3)),
        Row("SmolLM2-135M drafting 4 tokens for 360M, writing a story", drafted),
    ]


def samples() -> list[Row]:
    model, rows = jaxgen.load_model(DISTILGPT2), []
    for length, new in ((32, 256), (512, 32)):
        ids, options = random_ids(1, length), {"max_new_tokens": new, "eos_token_id": (), "key": jax.random.key(0)}
        separate, shared = (
            functools.partial(compiled(model, prompts, strategy=decode.Sample(n), **options), model, prompts)
            for prompts, n in ((ids.repeat(64, axis=0), 1), (ids, 64))
        )
        name = f"64 samples against 64 rows, {length}-token prompt, {new} new; distilgpt2"
        rows.append(Row(name, speedup(separate, shared, 1)))
    return rows


def constrained() -> list[Row]:
    model, tokenizer = jaxgen.load_model(CHAT), transformers.AutoTokenizer.from_pretrained(CHAT)
    build = build_times(tokenizer)
    ids, schema = chat("Describe a book as JSON."), constraints.json_schema(tokenizer, SCHEMA)
    run = functools.partial(decode.generate, model, ids, max_new_tokens=96)
    count = run(transform=schema).lengths.item()
    speed = speedup(lambda: run(eos_token_id=(), stop_when=after(count)), lambda: run(transform=schema))
    return [
        Row("Decoding under a ten-field schema against none; SmolLM2-135M", speed),
        Row("Time to build it, over outlines-core's own", build["build_seconds"] / build["outlines_core_seconds"]),
        Row("Size of its table", build["table_bytes"] / 1e6, " MB"),
    ]

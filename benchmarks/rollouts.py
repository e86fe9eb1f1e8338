"""The engine on requests of uneven length and with different settings. Each function returns rows of a table."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import transformers

import jaxgen
from benchmarks import llama_cpp
from benchmarks.features import CHAT, speedup
from benchmarks.processes import timed
from benchmarks.report import Row
from benchmarks.workloads import NEW_TOKENS, SMOLLM2, random_ids
from jaxgen import constraints, decode, models
from jaxgen._core.programs import wait_for_compilations
from jaxgen.models._checkpoints.random import random_model

BATCH = 16
_TINY = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 64}


def uneven(count: int, median: int, most: int, vocab: int) -> tuple[list[list[int]], list[int]]:
    """Prompts of 16 to 96 random ids, and log-normal budgets."""
    rng = np.random.default_rng(0)
    budgets = np.clip(rng.lognormal(np.log(median), 1.2, count), 1, most).astype(int).tolist()
    return [rng.integers(vocab // 8, vocab, length).tolist() for length in rng.integers(16, 97, count)], budgets


def many(model: decode.Model, prompts: list[list[int]], budgets: list[int], batch: int = BATCH) -> list[list[int]]:
    options: dict[str, Any] = {"batch_size": batch, "max_new_tokens": budgets.__getitem__, "eos_token_id": ()}
    return [result.tolist()[0][0] for _, result in sorted(decode.generate_many(model, prompts, **options))]


def rollouts() -> list[Row]:
    model, (prompts, budgets) = jaxgen.load_model(SMOLLM2), uneven(48, 30, 500, 30000)
    (first, _), (warm, tokens) = (timed(lambda: many(model, prompts, budgets)) for _ in range(2))
    rows = [
        Row(f"48 uneven rollouts of {sum(budgets):,} tokens in all, warm; SmolLM2-135M", warm, " s"),
        Row("The same in a new process, compiling included", first, " s"),
    ]
    if shutil.which("llama-server") is None:
        return rows
    with llama_cpp.server(SMOLLM2, BATCH, 768) as complete, ThreadPoolExecutor(BATCH) as pool:
        complete(prompts[0], 2)
        seconds, theirs = timed(lambda: list(pool.map(complete, prompts, budgets)))
    if list(map(len, theirs)) != budgets:
        raise RuntimeError("llama.cpp made other numbers of tokens")
    return [
        *rows,
        Row("Warm, against llama.cpp's server with 16 slots in float32", seconds / warm),
        Row(
            "Rollouts whose first 8 tokens equal llama.cpp's",
            sum(a[:8] == b[:8] for a, b in zip(tokens, theirs, strict=True)),
            " of 48",
        ),
    ]


def own_settings() -> list[Row]:
    def request(n: int) -> dict[str, Any]:
        fields = {f"field{n}{letter}": {"type": "string", "minLength": 200} for letter in "abcd"[: 1 + n % 4]}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        numbers = {"temperature": 0.5 + n / 16, "top_p": 0.8 + n / 100, "repetition_penalty": 1.05 + n / 100}
        return {"messages": [{"role": "user", "content": "Describe a book."}], "json_schema": schema, **numbers}

    def run(requests: list[dict[str, Any]]) -> None:
        out = pipe(requests, do_sample=True, seed=0, max_new_tokens=64)
        lengths.append(sum(len(results[0].tokens) for results in out.generations))

    pipe, lengths = jaxgen.Pipeline.from_pretrained(CHAT), []
    ratio = speedup(lambda: run([request(0)] * BATCH), lambda: run(list(map(request, range(BATCH)))), 3)
    building, _ = timed(
        lambda: [constraints.json_schema(pipe.tokenizer, request(n)["json_schema"]) for n in range(BATCH)]
    )
    name = "16 requests with 16 settings and schemas against 16 alike, warm, per token; SmolLM2-135M"
    return [
        Row(name, ratio * lengths[1] / lengths[0]),
        Row("Building those schemas, at their first use", building, " s"),
    ]


def adapters() -> list[Row]:
    model, prompts = jaxgen.load_model(SMOLLM2), random_ids(BATCH, 32).tolist()
    variants = [models.add_lora(model, 8, key=jax.random.key(n)) for n in range(BATCH)]

    def run(variants: list[Any]) -> None:
        engine = decode.Engine(model, batch_size=BATCH)
        for prompt, variant in zip(prompts, variants, strict=True):
            engine.submit(prompt, model=variant, max_new_tokens=NEW_TOKENS, eos_token_id=())
        while engine.pending:
            engine.step()
        wait_for_compilations()

    name = "16 requests with 16 adapters of rank 8 on every projection against none, warm; SmolLM2-135M"
    return [Row(name, speedup(lambda: run([None] * BATCH), lambda: run(variants), 3))]


def host_time() -> list[Row]:
    """On a tiny model the host's work is all that counts."""
    model, prompts = random_model({**_TINY, "num_hidden_layers": 1}), uneven(1024, 1, 1, 64)[0]
    pipe = jaxgen.Pipeline(model, transformers.AutoTokenizer.from_pretrained(SMOLLM2))
    batches = [prompts[start : start + BATCH] for start in range(0, len(prompts), BATCH)]
    options: dict[str, Any] = {"max_new_tokens": 8, "eos_token_id": []}
    text = speedup(lambda: [pipe(batch, **options) for batch in batches], lambda: pipe(prompts, **options), 3)
    tokens = speedup(
        lambda: [decode.generate(model, batch, **options).tolist() for batch in batches],
        lambda: many(model, prompts, [8] * len(prompts)),
        3,
    )
    seconds = min(timed(lambda: pipe(prompts, **options))[0] for _ in range(2))
    return [
        Row(
            "Host time for each prompt of a pipeline's call; 1,024 prompts, 8 new tokens, a tiny model",
            1e3 * seconds / len(prompts),
            " ms",
        ),
        Row("That call against calls of 16 prompts", text),
        Row("`generate_many` against `generate` in batches of 16; the same prompts", tokens),
    ]

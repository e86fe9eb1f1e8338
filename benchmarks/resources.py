"""Memory, compile time and accuracy. Each function returns rows of a table."""

import collections
import functools
import itertools
import pydoc_data.topics
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import transformers

import jaxgen
from benchmarks.features import DISTILGPT2, ENDLESS, compiled, speedup
from benchmarks.processes import isolated, resident_bytes, timed
from benchmarks.report import Row
from benchmarks.workloads import CONFIGS, GPT2, LLAMA_8B, SMOLLM2, T5, random_ids
from jaxgen import decode
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._checkpoints.random import random_model


def growth() -> list[Row]:
    """The arithmetic grows tenfold at most, but for attention over a longer prompt."""
    model, rows = jaxgen.load_model(DISTILGPT2), []

    def cost(batch: int = 1, length: int = 32, beams: int = 0, new: int = 16) -> np.ndarray:
        ids, strategy = random_ids(batch, length), decode.Beam(beams) if beams else None
        run = compiled(model, ids, max_new_tokens=new, eos_token_id=(), strategy=strategy)
        seconds = min(timed(lambda: jax.block_until_ready(run(model, ids)))[0] for _ in range(2))
        return np.array([seconds, run.memory_analysis().temp_size_in_bytes])

    for name, small, large in (
        ("prompt (96 to 960)", {"length": 96, "new": 1}, {"length": 960, "new": 1}),
        ("batch (2 to 20)", {"batch": 2}, {"batch": 20}),
        ("beams (2 to 20)", {"beams": 2}, {"beams": 20}),
    ):
        time, memory = cost(**large) / cost(**small)
        rows += [
            Row(f"Ten times the {name}: {what}; distilgpt2", x) for what, x in (("time", time), ("memory", memory))
        ]
    return rows


def _scoring_bytes() -> int:
    model = jaxgen.load_model(GPT2)
    before = resident_bytes("VmRSS")
    jax.block_until_ready(decode.score(model, random_ids(8, 1024)))
    return resident_bytes() - before


def _beam_peak(beams: int) -> int:
    decode.generate(jaxgen.load_model(T5), random_ids(1, 512), max_new_tokens=64, strategy=decode.Beam(beams)).tolist()
    return resident_bytes()


def _growth_over_prompts() -> int:
    model = random_model({"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 100})
    prompts = ([index % 100] * (1 + index % 12) for index in itertools.count())
    results = decode.generate_many(model, prompts, batch_size=16, max_new_tokens=lambda index: 1 + index % 16)
    collections.deque(itertools.islice(results, 1000), maxlen=0)
    before = resident_bytes("VmRSS")
    collections.deque(itertools.islice(results, 9000), maxlen=0)
    return resident_bytes("VmRSS") - before


def memory() -> list[Row]:
    beams = isolated(_beam_peak, 8) / isolated(_beam_peak, 1)
    return [
        Row("Scoring 8 x 1024 tokens on GPT-2: peak beyond the weights", isolated(_scoring_bytes) / 1e9, " GB"),
        Row("Peak memory of 8 beams over that of 1; T5-small, 512-token source", beams),
        Row(
            "`generate_many`: growth from prompt 1,000 to 10,000; tiny model",
            isolated(_growth_over_prompts) / 1e6,
            " MB",
        ),
    ]


def _first_token_seconds(cache: str) -> float:
    jax.config.update("jax_compilation_cache_dir", cache)
    model = jaxgen.load_model(SMOLLM2)
    return timed(lambda: next(decode.stream(model, random_ids(1, 32), max_new_tokens=64)))[0]


def compilation() -> list[Row]:
    with tempfile.TemporaryDirectory() as cache:
        first, second = isolated(_first_token_seconds, cache), isolated(_first_token_seconds, cache)
    abstract: Any = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, "bfloat16"), blueprint(CONFIGS[LLAMA_8B]))
    large, _ = timed(functools.partial(compiled, abstract, random_ids(1, 32), max_new_tokens=64))
    return [
        Row("First token of a first process, compiling; SmolLM2-135M", first, " s"),
        Row("First token of a second process, with the compilation cache, over that", second / first),
        Row("Tracing and compiling `generate` for 32 layers (Llama-3-8B's shape)", large, " s"),
    ]


def _reference_ids(name: str) -> np.ndarray:
    """The first 2,048 tokens of the Python language reference that ships with the interpreter, in rows of 512."""
    text = "\n".join(pydoc_data.topics.topics.values())[:20000]
    return np.reshape(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids[:2048], (4, 512))


def perplexity() -> list[Row]:
    rows = []
    for label, name in (("GPT-2", GPT2), ("SmolLM2-135M", SMOLLM2)):
        ids = _reference_ids(name)
        before, size = _perplexity_and_bytes(jaxgen.load_model(name), ids)
        for quantize in ("int8", "int4"):
            after, smaller = _perplexity_and_bytes(jaxgen.load_model(name, quantize=quantize), ids)
            change = f"{quantize}'s change in perplexity ({before:.2f} to {after:.2f}); {label}"
            rows.append(Row(change, 100 * (after / before - 1), "%"))
            rows.append(Row(f"{quantize}'s memory over float32's; {label}", 100 * smaller / size, "%"))
    return rows


def _perplexity_and_bytes(model: decode.Model, ids: np.ndarray) -> tuple[float, int]:
    each = decode.score(model, ids).perplexity
    return float(np.exp(np.log(each).mean())), sum(weight.nbytes for weight in jax.tree.leaves(model))


def int4() -> list[Row]:
    exact, narrow = (jaxgen.load_model(SMOLLM2, quantize=quantize) for quantize in (None, "int4"))

    def speed(batch: int) -> float:
        run = functools.partial(decode.generate, input_ids=random_ids(batch, 32), **ENDLESS)
        return speedup(lambda: run(exact), lambda: run(narrow))

    return [Row(f"int4 against float32; SmolLM2-135M, greedy, a batch of {batch}", speed(batch)) for batch in (1, 16)]


def narrow_weights() -> list[Row]:
    ids, exact = random_ids(8, 128), jaxgen.load_model(GPT2)
    narrow = {"bfloat16": jaxgen.load_model(GPT2, dtype="bfloat16"), "int8": jaxgen.load_model(GPT2, quantize="int8")}
    return [
        Row(
            f"Scoring 8 x 128 tokens in {name} against float32; GPT-2",
            speedup(functools.partial(decode.score, exact, ids), functools.partial(decode.score, model, ids), 5),
        )
        for name, model in narrow.items()
    ]


def many_sizes() -> list[Row]:
    """A long-lived process, whose calls go on meeting sizes and settings that compile. It takes about two hours."""
    model = random_model({"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 100})
    rng, marks = np.random.default_rng(0), []
    strategies = [decode.Greedy(), decode.Sample(), decode.Sample(2), decode.Beam(2)]
    for call in range(1, 2001):
        rows, length, new = (int(2 ** rng.uniform(0, top)) for top in (5, 8, 7))
        strategy = strategies[rng.integers(len(strategies))]
        ids = rng.integers(100, size=(rows, length))
        decode.generate(model, ids, max_new_tokens=new, strategy=strategy, key=jax.random.key(call)).tolist()
        if call % 1000 == 0:
            marks.append((resident_bytes("VmRSS"), Path("/proc/self/maps").read_text().count("\n")))
    (memory, maps), name = np.divide(marks[1], marks[0]), "After 2,000 varied calls over after 1,000; tiny model"
    return [Row(f"{name}: resident memory", memory), Row(f"{name}: memory maps", maps)]


def narrow_cache() -> list[Row]:
    ids, models = _reference_ids(SMOLLM2), [jaxgen.load_model(SMOLLM2, cache_dtype=dtype) for dtype in (None, "int8")]
    before, after = (float(np.exp(np.log(decode.score(model, ids).perplexity).mean())) for model in models)
    runs = (functools.partial(decode.generate, model, ids[:1], max_new_tokens=32, eos_token_id=()) for model in models)
    change = f"An 8-bit cache's change in perplexity ({before:.2f} to {after:.2f}); SmolLM2-135M"
    return [
        Row(change, 100 * (after / before - 1), "%"),
        Row("An 8-bit cache against float32; SmolLM2-135M, 32 tokens after 512", speedup(*runs, 3)),
    ]

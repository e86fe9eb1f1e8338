"""Everyday jobs, each timed as a whole process: imports, loading, compiling and the work.

`python -m benchmarks.jobs ENGINE JOB` runs one, and prints its results as JSON. No answer has an early
stop. transformers generates in batches of up to 8 with no kept cache, and scores one pair at a time.
"""

import functools
import json
import math
import os
import random
import re
import subprocess
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

from benchmarks.engines import use_baseline
from benchmarks.processes import timed

CHAT_MODEL, PLAIN_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
_BATCH = 8


class Jaxgen:
    def __init__(self, name: str) -> None:
        import jax

        import jaxgen

        self.compilations = 0
        jax.monitoring.register_event_duration_secs_listener(self._count)
        self.pipe = jaxgen.Pipeline.from_pretrained(name)

    @functools.cached_property
    def session(self) -> Any:
        return self.pipe.session()

    def _count(self, event: str, seconds: float, **details: Any) -> None:
        self.compilations += event == "/jax/core/compile/backend_compile_duration"

    def answer(self, chat: list[dict[str, str]], new: int, *, goes_on: bool) -> str:
        run = self.session if goes_on else self.pipe
        return run(chat, max_new_tokens=new, min_new_tokens=new).generations[0][0].text

    def complete(self, prompts: list[str], new: int, **rules: Any) -> list[list[int]]:
        out = self.pipe(prompts, max_new_tokens=new, min_new_tokens=new, **rules)
        return [results[0].tokens for results in out.generations]

    def score(self, prompts: list[str], continuations: list[str]) -> list[float]:
        return [result.total_logprob for result in self.pipe.score(prompts, continuations)]


class Baseline(Jaxgen):
    def __init__(self, name: str) -> None:
        use_baseline()
        super().__init__(name)


class Transformers:
    compilations = 0

    def __init__(self, name: str) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)

    def _generate(self, inputs: Any, new: int, **rules: Any) -> list[list[int]]:
        inputs = inputs.to(self.model.device)
        return self.model.generate(**inputs, max_new_tokens=new, min_new_tokens=new, **rules)[:, -new:].tolist()

    def answer(self, chat: list[dict[str, str]], new: int, *, goes_on: bool) -> str:
        inputs = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        return self.tokenizer.decode(self._generate(inputs, new)[0], skip_special_tokens=True)

    def complete(self, prompts: list[str], new: int, **rules: Any) -> list[list[int]]:
        batches = (prompts[start : start + _BATCH] for start in range(0, len(prompts), _BATCH))
        inputs = (self.tokenizer(batch, padding=True, return_tensors="pt") for batch in batches)
        return [row for batch in inputs for row in self._generate(batch, new, **rules)]

    def score(self, prompts: list[str], continuations: list[str]) -> list[float]:
        totals = []
        for prompt, continuation in zip(prompts, continuations, strict=True):
            start = len(self.tokenizer(prompt).input_ids)
            ids = self.tokenizer(prompt + continuation, return_tensors="pt").input_ids.to(self.model.device)
            logprobs = self.model(ids, use_cache=False).logits[0, start - 1 : -1].log_softmax(-1)
            totals.append(logprobs.gather(-1, ids[0, start:, None]).sum().item())
        return totals


Engine = type[Jaxgen] | type[Transformers]
ENGINES: dict[str, Engine] = {"jaxgen": Jaxgen, "baseline": Baseline, "transformers": Transformers}

_WORDS = re.findall(r"\b[a-z]+\b", topics["execmodel"] + topics["types"])  # Nearly all are one token each.
_RANDOM = random.Random(0)


def _text(words: int) -> str:
    start = _RANDOM.randrange(len(_WORDS) - words)
    return " ".join(_WORDS[start : start + words])


def script(engine: Engine) -> tuple[Any, list[Any]]:
    """SmolLM2-135M: one chat answer of 64 tokens"""
    run = engine(CHAT_MODEL)
    return run, [run.answer([{"role": "user", "content": "Why is the sky blue?"}], 64, goes_on=False)]


def chat(engine: Engine) -> tuple[Any, list[Any]]:
    """SmolLM2-135M: 8 turns of 10 to 70 words and 32 new tokens"""
    run, messages = engine(CHAT_MODEL), []
    for _ in range(8):
        messages.append({"role": "user", "content": f"Explain this: {_text(_RANDOM.randint(10, 70))}"})
        messages.append({"role": "assistant", "content": run.answer(messages, 32, goes_on=True)})
    return run, messages[1::2]


def varied(engine: Engine) -> tuple[Any, list[Any]]:
    """GPT-2: 16 calls of 1 to 6 prompts of 5 to 200 tokens, with 8 to 48 new ones"""
    run, results = engine(PLAIN_MODEL), []
    for _ in range(16):
        prompts = [_text(_RANDOM.randint(5, 195)) for _ in range(_RANDOM.randint(1, 6))]
        results += run.complete(prompts, _RANDOM.randint(8, 48))
    return run, results


def few_shot(engine: Engine) -> tuple[Any, list[Any]]:
    """GPT-2: 24 questions after the same 600 tokens, with 8 new ones"""
    run, shots = engine(PLAIN_MODEL), _text(585)
    return run, run.complete([f"{shots}\nQuestion: {_text(8)}?\nAnswer:" for _ in range(24)], 8)


def choices(engine: Engine) -> tuple[Any, list[Any]]:
    """GPT-2: 4 answers scored for each of 16 questions, after the same 400 tokens"""
    run, shots = engine(PLAIN_MODEL), _text(390)
    questions = [f"{shots}\nQuestion: {_text(8)}?\nAnswer:" for _ in range(16)]
    return run, run.score([one for one in questions for _ in range(4)], [f" {_text(3)}" for _ in range(64)])


_RULES: list[dict[str, Any]] = [
    {},
    {"repetition_penalty": 1.3},
    {"no_repeat_ngram_size": 2},
    {"bad_words_ids": [[260], [282, 260]]},
    {"suppress_tokens": [28, 30], "repetition_penalty": 1.1},
    {"do_sample": True, "temperature": 0.7, "top_k": 40},
    {"do_sample": True, "top_p": 0.9, "top_k": 0},
    {"do_sample": True, "min_p": 0.05, "top_k": 0},
]


def rules(engine: Engine) -> tuple[Any, list[Any]]:
    """SmolLM2-135M: 24 new tokens for one prompt, under each of eight sets of rules"""
    run, prompt = engine(CHAT_MODEL), _text(12)
    results = [run.complete([prompt], 24, **each) for each in _RULES]
    return run, [tokens for tokens, each in zip(results, _RULES, strict=True) if "do_sample" not in each]


JOBS: dict[str, Callable[[Engine], tuple[Any, list[Any]]]] = {
    job.__name__.replace("_", "-"): job for job in (script, chat, varied, few_shot, choices, rules)
}


def compare(job: str, peer: str, rounds: int) -> list[str]:
    """A row of the table. The engines take turns, and each is credited with its best run."""
    from huggingface_hub import snapshot_download

    for name in (CHAT_MODEL, PLAIN_MODEL):
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="onnx/*")
    # No compiled programs from earlier runs, but Python's bytecode, which an installed package has.
    unwanted = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted} | {"HF_HUB_OFFLINE": "1"}

    def run(engine: str) -> tuple[float, dict[str, Any]]:
        command = [sys.executable, "-m", __name__, engine, job]
        seconds, output = timed(lambda: subprocess.check_output(command, env=environment))
        return seconds, json.loads(output)

    turns = [[run(engine) for engine in ("jaxgen", peer)] for _ in range(rounds)]
    (ours, report), (theirs, reference) = (min(runs, key=lambda one: one[0]) for runs in zip(*turns, strict=True))
    pairs = list(zip(report["results"], reference["results"], strict=True))
    same = sum(math.isclose(a, b, rel_tol=1e-4) if isinstance(a, float) else a == b for a, b in pairs)
    figures = f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.2f}", str(report["compilations"])
    return [job.capitalize(), str(JOBS[job].__doc__), *figures, f"{same} of {len(pairs)}"]


def header(peer: str) -> list[str]:
    return ["Job", "What it does", "jaxgen", peer, "Ratio", "Compilations", "Equal results"]


if __name__ == "__main__":
    used, results = JOBS[sys.argv[2]](ENGINES[sys.argv[1]])
    print(json.dumps({"compilations": used.compilations, "results": results}))

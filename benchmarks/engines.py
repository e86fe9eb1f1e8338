"""Each engine loads a workload's model and returns a function that runs it once.

That function returns the new tokens of each row or, for scoring, each row's total log-probability. Engines import
their library late, because each runs in a process of its own.
"""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from benchmarks.workloads import BEAMS, NEW_TOKENS, TOP_P, Workload

BASELINE = "JAXGEN_BENCHMARK_BASELINE"
Run = Callable[[], list[Any]]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def jaxgen_engine(workload: Workload, checkpoint: str, dtype: str, quantize: str | None = None) -> Run:
    import jaxgen

    return jaxgen_run(workload, jaxgen.load_model(checkpoint, dtype=dtype, quantize=quantize))


def baseline_engine(workload: Workload, checkpoint: str, dtype: str) -> Run:
    use_baseline()
    return jaxgen_engine(workload, checkpoint, dtype)


def use_baseline() -> None:
    """Makes this process import jaxgen from the checkout that `--baseline` names."""
    sys.path.insert(0, os.environ[BASELINE])


def jaxgen_run(workload: Workload, model: Any) -> Run:
    import jax

    from jaxgen import decode, transforms

    if workload.method == "score":
        return lambda: decode.score(model, workload.ids).total_logprob.tolist()
    options: dict[str, Any] = {
        "greedy": {},
        "top-p": {"strategy": decode.Sample(), "transform": transforms.top_p(TOP_P), "key": jax.random.key(0)},
        "beam": {"strategy": decode.Beam(BEAMS)},
    }[workload.method]

    def run() -> list[Any]:
        result = decode.generate(model, workload.ids, max_new_tokens=NEW_TOKENS, eos_token_id=(), **options)
        return [results[0] for results in result.tolist()]

    return run


def transformers_engine(workload: Workload, checkpoint: str, dtype: str) -> Run:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    has_encoder = transformers.AutoConfig.from_pretrained(checkpoint).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(checkpoint, dtype=dtype)
    return transformers_run(workload, model.to("cuda" if torch.cuda.is_available() else "cpu"))


def transformers_run(workload: Workload, model: Any) -> Run:
    import torch

    torch.set_num_threads(CORES)
    torch.set_grad_enabled(False)
    model.eval()
    model.generation_config.eos_token_id = None
    ids = torch.tensor(workload.ids, device=model.device)

    def score() -> list[Any]:
        logprobs = model(ids, use_cache=False).logits[:, :-1].float().log_softmax(-1)
        return logprobs.gather(-1, ids[:, 1:, None]).sum((1, 2)).tolist()

    def generate() -> list[Any]:
        sampling = {"do_sample": True, "top_p": TOP_P, "top_k": 0}
        options = {"greedy": {}, "top-p": sampling, "beam": {"num_beams": BEAMS}}[workload.method]
        sequences = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **options)
        return sequences[:, -NEW_TOKENS:].tolist()

    return score if workload.method == "score" else generate


def ctranslate2_engine(workload: Workload, checkpoint: str, dtype: str, quantize: str | None = None) -> Run:
    import json

    import ctranslate2

    folder = ctranslate2_folder(checkpoint)
    has_encoder = (folder / "shared_vocabulary.json").exists()
    vocabulary = json.loads((folder / f"{'shared_' * has_encoder}vocabulary.json").read_text(encoding="utf-8"))
    loader = ctranslate2.Translator if has_encoder else ctranslate2.Generator
    model = loader(str(folder), device="auto", compute_type=quantize or dtype, intra_threads=CORES)
    prompts = [[vocabulary[index] for index in row] for row in workload.ids]
    if workload.method == "score":
        return lambda: [sum(result.log_probs) for result in model.score_batch(prompts)]
    sampling = {"sampling_topk": 0, "sampling_topp": TOP_P}
    options = {
        "beam_size": BEAMS if workload.method == "beam" else 1,
        **(sampling if workload.method == "top-p" else {}),
    }
    options["end_token"] = [len(vocabulary) - 2]  # There must be one. This one is never chosen, as the lengths show.

    def run() -> list[Any]:
        if has_encoder:
            results = model.translate_batch(prompts, max_decoding_length=NEW_TOKENS, **options)
            return [[ids[token] for token in result.hypotheses[0]] for result in results]
        results = model.generate_batch(prompts, max_length=NEW_TOKENS, include_prompt_in_result=False, **options)
        return [result.sequences_ids[0] for result in results]

    ids = {token: index for index, token in enumerate(vocabulary)}
    return run


def ctranslate2_folder(checkpoint: str) -> Path:
    return platformdirs.user_cache_path("jaxgen") / "ctranslate2" / checkpoint.replace("/", "--")


def convert_for_ctranslate2(checkpoint: str) -> None:
    if not ((folder := ctranslate2_folder(checkpoint)) / "model.bin").exists():
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(checkpoint).convert(str(folder), quantization="float32", force=True)


ENGINES: dict[str, Callable[[Workload, str, str], Run]] = {
    "jaxgen": jaxgen_engine,
    "baseline": baseline_engine,
    "transformers": transformers_engine,
    "ctranslate2": ctranslate2_engine,
    "jaxgen-int8": functools.partial(jaxgen_engine, quantize="int8"),
    "ctranslate2-int8": functools.partial(ctranslate2_engine, quantize="int8"),
}

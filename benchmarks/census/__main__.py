"""Tries `models.from_transformers` on a tiny random config of every causal model of the installed transformers.

    python -m benchmarks.census [MODEL_TYPE ...] [--results FOLDER] [--again]

A model that the bridge accepts must then give PyTorch's greedy tokens and their log-probabilities, on other prompts.
Each result is kept in the folder, and is not tried again unless it is named, or failed and `--again` is given.
"""

import argparse
import collections
import multiprocessing
import os
import signal
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.census.tiny import tiny_model
from jaxgen import decode, models
from jaxgen.models._bridge.recording import record

PROMPTS, NEW_TOKENS = ([11, 35, 8, 60, 21, 47, 9, 52, 33], [70, 14, 26]), 10
_SECONDS, _PER_PROCESS = 40, 30


def outcome(kind: str) -> str:
    """One of `equal`, `refused`, `wrong` and `untried`, and the reason."""
    try:
        model = tiny_model(kind)
        model(torch.tensor(PROMPTS[:1]), use_cache=False)
    except Exception as error:
        return f"untried: transformers does not run the tiny config: {error!r}"
    try:
        bridged = models.from_transformers(model)
    except ValueError as error:
        return f"refused: {error}"
    try:
        out = decode.generate(bridged, PROMPTS, max_new_tokens=NEW_TOKENS, eos_token_id=())
        for prompt, tokens, logprobs in zip(PROMPTS, out.tolist(), np.asarray(out.logprobs), strict=True):
            text = torch.tensor([prompt + tokens[0][:-1]])
            expected = model(text, use_cache=False).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
            np.testing.assert_equal(tokens[0], expected.indices.tolist())
            np.testing.assert_allclose(logprobs[0], expected.values, atol=1e-3)
    except Exception as error:
        return f"wrong: {error!r}"
    return "equal"


def _try(paths: list[Path]) -> None:
    """Models in one process share the programs of like layers, which halves the time."""
    for path in paths:
        path.write_text("untried: it crashed, or ran out of time")
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # This ends the process.
        path.write_text(" ".join(outcome(path.name).split())[:300])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--results", type=Path, default=Path("build/census"), metavar="FOLDER")
    parser.add_argument("--again", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal model {', '.join(sorted(unknown))}")
    args.results.mkdir(parents=True, exist_ok=True)

    # Tiny programs compile in a third of the time without machine-code optimisation.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault(
        "XLA_FLAGS", flags + " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
    )
    os.environ["JAX_PLATFORMS"] = "cpu"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    record(tiny_model("llama"), 5)  # The forks share all that this imports. It starts no thread of JAX's.

    paths = [args.results / kind for kind in args.kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    for path in filter(Path.exists, paths):
        if args.kinds or (args.again and path.read_text() != "equal"):
            path.unlink()
    while waiting := [path for path in paths if not path.exists()]:
        process = multiprocessing.get_context("fork").Process(target=_try, args=(waiting[:_PER_PROCESS],))
        process.start()
        process.join()
        for path in filter(Path.exists, waiting):
            print(f"{path.name:28} {path.read_text()}", flush=True)
    counts = collections.Counter(path.read_text().partition(":")[0] for path in paths)
    print(f"transformers {transformers.__version__}, {counts.total()} models: {dict(counts)}")
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()

"""What it costs to reach inside the model. Each function returns rows of a table."""

import functools

import jax
import numpy as np

import jaxgen
from benchmarks.engines import CORES
from benchmarks.features import ENDLESS, compilations, speedup
from benchmarks.report import Row
from benchmarks.workloads import GPT2, NEW_TOKENS, random_ids
from jaxgen import decode, models


def _steer(vector: jax.Array, hidden: jax.Array, layer: jax.Array, positions: jax.Array) -> jax.Array:
    return hidden + vector * (layer == 5)


def steering() -> list[Row]:
    model, ids = jaxgen.load_model(GPT2), random_ids(1, 32)
    plain = functools.partial(decode.generate, model, ids, **ENDLESS)

    def steered(strength: float) -> decode.Generation:
        fn = jax.tree_util.Partial(_steer, np.full(768, strength, np.float32))
        return decode.generate(models.intervene(model, fn), ids, **ENDLESS)

    return [
        Row("A steering vector against none; GPT-2, 1 prompt", speedup(plain, lambda: steered(0.1))),
        Row("Returning one layer's states against none; GPT-2", speedup(plain, lambda: plain(return_hidden=[6]))),
        Row("Compilations for a new steering vector", compilations(lambda: steered(0.2)), ""),
    ]


def guidance() -> list[Row]:
    import torch
    import transformers

    torch.set_num_threads(CORES)
    model, peer = jaxgen.load_model(GPT2), transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval()
    peer.generation_config.eos_token_id = None
    ids, negative = np.split(random_ids(2, 32), 2)

    def ours(scale: float = 1.5) -> list[int]:
        options = {"generation_config": {"guidance_scale": scale}, "negative_prompt_ids": negative}
        return decode.generate(model, ids, **options, **ENDLESS).tolist()[0][0]

    def theirs() -> list[int]:
        options = {"guidance_scale": 1.5, "negative_prompt_ids": torch.tensor(negative), "max_new_tokens": NEW_TOKENS}
        return peer.generate(torch.tensor(ids), **options)[0, -NEW_TOKENS:].tolist()

    if ours() != theirs():
        raise RuntimeError("guidance gave other tokens than transformers")
    plain = functools.partial(decode.generate, model, ids, **ENDLESS)
    return [
        Row("Guidance against transformers'; GPT-2, 1 prompt", speedup(theirs, ours, 2)),
        Row("Guidance against none; GPT-2, 1 prompt", speedup(plain, ours, 3)),
        Row("Compilations for a new guidance scale", compilations(lambda: ours(2.0)), ""),
    ]

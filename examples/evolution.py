"""Evolution strategies (Salimans et al. 2017) on LoRA factors, which need no gradient of the reward.

Each round, a population of perturbed adapters writes greedy answers, and the factors move towards the better ones.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from flax import nnx
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode, models

PROMPTS = ["My favourite thing is", "Yesterday I saw", "The report says"]
NEW = {"max_new_tokens": 6, "eos_token_id": ()}


@functools.partial(jax.jit, static_argnums=0)
def under_vmap(graph: Any, population: Any, frozen: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """The `[members, prompts, tokens]` answers. The frozen weights are not mapped, so they are read once for all."""

    def answers(factors: Any) -> jax.Array:
        return decode.generate(nnx.merge(graph, factors, frozen), ids, attention_mask=mask, **NEW).tokens[:, 0]

    return jax.vmap(answers)(population)


def on_the_engine(engine: decode.Engine, members: list[decode.Model], prompts: list[list[int]]) -> np.ndarray:
    """The same answers. This way suits answers of uneven length, since a request that ends frees its row."""
    tickets = [[engine.submit(prompt, model=member, **NEW) for prompt in prompts] for member in members]
    results = {}
    while engine.pending:
        results |= {update.ticket: update.result for update in engine.step()}
    return np.array([[results[ticket].tolist()[0][0] for ticket in own] for own in tickets])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--pairs", type=int, default=8, help="each noise is tried with both signs")
    parser.add_argument("--noise", type=float, default=0.1)
    parser.add_argument("--engine", action="store_true", help="run the population on an engine, and not under vmap")
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model, pad_token="!")
    lengths = np.array([len(text.strip()) for text in tokenizer.batch_decode(np.arange(model.vocab_size)[:, None])])
    policy = models.add_lora(model, 2, key=jax.random.key(0), targets=["h.5.mlp.c_proj"])
    graph, factors, frozen = nnx.split(policy, nnx.LoRAParam, ...)
    weights, as_factors = jax.flatten_util.ravel_pytree(factors)
    batch, engine = tokenizer(PROMPTS, padding=True, return_tensors="np"), decode.Engine(model, batch_size=64)

    for turn in range(args.rounds):
        noise = args.noise * jax.random.normal(jax.random.key(turn), (args.pairs, len(weights)))
        noise = jnp.concatenate([noise, -noise])
        if args.engine:
            members = [nnx.merge(graph, as_factors(weights + own), frozen) for own in noise]
            answers = on_the_engine(engine, members, tokenizer(PROMPTS).input_ids)
        else:
            population = jax.vmap(as_factors)(weights + noise)
            answers = np.asarray(under_vmap(graph, population, frozen, batch.input_ids, batch.attention_mask))
        rewards = lengths[answers].mean(axis=(1, 2))  # Long words are rewarded.
        weights += (rewards - rewards.mean()) / (rewards.std() + 1e-6) @ noise / args.pairs
        print(f"round {turn}: {rewards.mean():.2f} letters for each token, as in {tokenizer.decode(answers[0, 0])!r}")


if __name__ == "__main__":
    main()

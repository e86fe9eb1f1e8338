"""Tunes a soft prompt (Lester et al. 2021), so that a frozen model answers a country with its capital."""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
import optax
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Russia": "Moscow"}
CAPITALS |= {"Spain": "Madrid", "China": "Beijing", "Greece": "Athens"}
UNSEEN = ["Germany", "England", "Iran", "Ireland"]
START = "Each country and the name of its capital city:"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--learning-rate", type=float, default=0.02)
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    countries, capitals, unseen = (
        tokenizer([f" {word}" for word in words])["input_ids"] for words in (CAPITALS, CAPITALS.values(), UNSEEN)
    )
    optimizer = optax.adam(args.learning_rate)

    def loss(soft: jax.Array, model: decode.Model) -> jax.Array:
        prefix = decode.prefill(model, embeddings=soft)  # One row, which the whole batch shares.
        return -decode.score(model, countries, capitals, prefix=prefix).total_logprob.mean()

    @jax.jit
    def update(soft: jax.Array, state: optax.OptState, model: decode.Model) -> tuple:
        value, gradient = jax.value_and_grad(loss)(soft, model)
        change, state = optimizer.update(gradient, state)
        return optax.apply_updates(soft, change), state, value

    def answers(soft: jax.Array) -> dict[str, str]:
        out = decode.generate(model, unseen, prefix=decode.prefill(model, embeddings=soft), max_new_tokens=1)
        return {name: tokenizer.decode(tokens) for name, (tokens,) in zip(UNSEEN, out.tolist(), strict=True)}

    soft = model.embeddings_for(np.array([tokenizer.encode(START)]))
    state = optimizer.init(soft)
    print("before:", answers(soft))
    for step in range(args.steps):
        soft, state, value = update(soft, state, model)
        if step % 7 == 0:
            print(f"step {step}: loss {value:.3f}")
    print("after:", answers(soft))


if __name__ == "__main__":
    main()

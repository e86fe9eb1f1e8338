"""Samples whole sequences in proportion to `p ** alpha`, by Metropolis-Hastings (Karan and Du 2025).

A low temperature sharpens each token by itself, which is another distribution. Here it only proposes: a step cuts each
chain at a random place, draws a new end from the kept cache, and accepts that with the usual ratio.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx


class Chains(NamedTuple):
    prefix: decode.Prefix  # Each chain's prompt and new tokens, with their cache.
    logprobs: jax.Array  # [chains, length]: the model's.
    proposed: jax.Array  # Those of the same tokens under the proposal.


def drawn(model: decode.Model, prefix: decode.Prefix, alpha: float, length: int, end: int, key: jax.Array) -> Chains:
    """Goes on from each row of the prefix until it has `end` tokens."""
    options = {"strategy": decode.Sample(), "transform": tx.temperature(1 / alpha), "eos_token_id": (), "key": key}
    out = decode.generate(model, prefix=prefix, max_new_tokens=length, max_length=end, return_prefix=True, **options)
    return Chains(out.prefix, out.logprobs[:, 0], out.token_scores[:, 0])


@functools.partial(jax.jit, static_argnames="end")
def step(model: decode.Model, old: Chains, alpha: float, key: jax.Array, *, end: int) -> Chains:
    (count, length), (of_cut, of_draw, of_test) = old.logprobs.shape, jax.random.split(key, 3)
    kept = jax.random.randint(of_cut, (count, 1), 0, length)
    tail = drawn(model, old.prefix.truncate(end - length + kept[:, 0]), alpha, length, end, of_draw)

    def joined(start: jax.Array, rest: jax.Array) -> jax.Array:
        places = jnp.arange(length) - kept
        return jnp.where(places < 0, start, jnp.take_along_axis(rest, places, axis=1, mode="clip"))

    def weight(chains: Chains) -> jax.Array:
        return (alpha * chains.logprobs - chains.proposed).sum(axis=1)

    new = Chains(tail.prefix, joined(old.logprobs, tail.logprobs), joined(old.proposed, tail.proposed))
    accepted = jnp.log(jax.random.uniform(of_test, (count,))) < weight(new) - weight(old)
    rows = jnp.arange(count) + count * accepted
    scores = (jnp.concatenate(pair)[rows] for pair in zip(old[1:], new[1:], strict=True))
    return Chains(decode.Prefix.join([old.prefix, new.prefix]).take(rows), *scores)


def power_samples(
    model: decode.Model, prompt: list[int], alpha: float, length: int, chains: int, steps: int, key: jax.Array
) -> Chains:
    end, keys = len(prompt) + length, jax.random.split(key, 1 + steps)
    start = decode.prefill(model, [prompt], capacity=end).take([0] * chains)
    state = drawn(model, start, alpha, length, end, keys[0])
    for key in keys[1:]:
        state = step(model, state, alpha, key, end=end)
    return state


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--alpha", type=float, default=2.0)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer.encode(args.prompt)
    for name, steps in {"low temperature": 0, "power sampling": args.steps}.items():
        state = power_samples(model, prompt, args.alpha, 12, 8, steps, jax.random.key(0))
        text = tokenizer.decode(state.prefix.tokens[0, len(prompt) :])
        print(f"{name}: mean log-probability {state.logprobs.sum(axis=1).mean():.1f}, as in {text!r}")


if __name__ == "__main__":
    main()

"""Teaches a model long words by policy gradient. Generating, scoring and the update are one compiled function."""

import argparse
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode


def from_samples(model, prompts, key, *, width, length):
    """Continuations drawn from the model: `[batch, width, length]` tokens, and their mask."""
    out = decode.generate(model, prompts, max_new_tokens=length, strategy=decode.Sample(width), key=key)
    return out.tokens, out.mask


def from_beams(model, prompts, key, *, width, length):
    """Continuations drawn from a buffer of beam results, each in proportion to its probability."""
    search = decode.Beam(width, num_return_sequences=width)
    buffer = decode.generate(model, prompts, max_new_tokens=length, strategy=search)
    drawn = jax.random.categorical(key, buffer.total_logprob[:, None], shape=buffer.total_logprob.shape)[..., None]
    return jnp.take_along_axis(buffer.tokens, drawn, axis=1), jnp.take_along_axis(buffer.mask, drawn, axis=1)


EXPLORERS = {"samples": from_samples, "beams": from_beams}


def train(model, prompts, explore, token_rewards, optimizer, keys):
    """REINFORCE (Williams 1992) on the weights of the last norm. Yields the rewards and tokens of one step per key."""
    graph, tuned, frozen = nnx.split(model, nnx.PathContains("output_norm"), ...)

    # The frozen weights are an argument too: closed over, they would be copied into the program as constants.
    @jax.jit
    def update(tuned, frozen, state, key):
        tokens, mask = explore(nnx.merge(graph, tuned, frozen), prompts, key)
        rewards = (token_rewards[tokens] * mask).mean(axis=-1)
        advantages = rewards - rewards.mean(axis=1, keepdims=True)

        def loss(tuned):
            scores = decode.score(nnx.merge(graph, tuned, frozen), prompts, tokens, target_mask=mask)
            return -(advantages * scores.total_logprob).mean()

        changes, state = optimizer.update(jax.grad(loss)(tuned), state)
        return optax.apply_updates(tuned, changes), state, rewards, tokens

    state = optimizer.init(tuned)
    for key in keys:
        tuned, state, rewards, tokens = update(tuned, frozen, state, key)
        yield jax.device_get((rewards, tokens))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The new law will")
    parser.add_argument("--explore", nargs="+", choices=EXPLORERS, default=list(EXPLORERS))
    parser.add_argument("--width", type=int, default=8, help="continuations per step, and the size of the buffer")
    parser.add_argument("--max-new-tokens", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    prompts = [tokenizer.encode(args.prompt)]
    vocabulary = tokenizer.batch_decode([[token] for token in range(model.vocab_size)], skip_special_tokens=True)
    letters = jnp.array([sum(map(str.isalpha, text)) for text in vocabulary])
    keys = list(jax.random.split(jax.random.key(args.seed), args.steps))

    for name in args.explore:
        explore = functools.partial(EXPLORERS[name], width=args.width, length=args.max_new_tokens)
        steps = train(model, prompts, explore, letters, optax.adam(args.learning_rate), keys)
        for step, (rewards, tokens) in enumerate(steps):
            text = tokenizer.decode(tokens[0, 0], skip_special_tokens=True)
            print(f"{name} step {step:2}: {rewards.mean():5.2f} letters per token  {text!r}", flush=True)


if __name__ == "__main__":
    main()

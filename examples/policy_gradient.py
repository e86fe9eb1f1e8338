"""Teaches a model long words by GRPO, over two turns with a tool between them. A whole step is one compiled call."""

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

CLIP = 0.2
MOST_COUNTED = 99


def roll_out(policy, prompts, key, *, tool, width, length):
    """`width` episodes for each prompt, as `[batch, width, ...]` arrays: a turn, the tool's reply, and a second turn.

    Returns the tokens, which of them are real, which of them the policy wrote, and its log-probabilities of those.
    """
    sample = functools.partial(decode.generate, policy, max_new_tokens=length)
    keys = jax.random.split(key)
    first = sample(prompts, strategy=decode.Sample(width), key=keys[0], return_prefix=True)
    reply, is_real = tool(first.tokens.reshape(-1, length), first.mask.reshape(-1, length))
    second = sample(reply, attention_mask=is_real, prefix=first.prefix, strategy=decode.Sample(), key=keys[1])

    def joined(*parts):
        return jnp.concatenate([part.reshape(len(prompts), width, -1) for part in parts], axis=-1)

    return (
        joined(first.tokens, reply, second.tokens),
        joined(first.mask, is_real, second.mask),
        joined(first.mask, jnp.zeros_like(is_real), second.mask),
        joined(first.token_scores, jnp.zeros(reply.shape), second.token_scores),
    )


def train(policy, reference, prompts, play, token_rewards, optimizer, kl_weight, keys):
    """GRPO (Shao et al. 2024) on the LoRA factors. For each key, yields the policy, some figures and the episodes."""
    graph, factors, frozen = nnx.split(policy, nnx.LoRAParam, ...)

    # The other weights are arguments too: closed over, they would be copied into the program as constants.
    @jax.jit
    def update(factors, state, frozen, reference, key):
        tokens, is_real, is_own, sampled = play(nnx.merge(graph, factors, frozen), prompts, key)
        rewards = jnp.mean(token_rewards[tokens], axis=-1, where=is_own)
        advantages = jax.nn.standardize(rewards, axis=1)[..., None]
        mean = functools.partial(jnp.mean, where=is_own)

        def loss(factors):
            options = {"target_mask": is_real, "score_mask": is_own, "reference": reference, "entropy": True}
            scores = decode.score(nnx.merge(graph, factors, frozen), prompts, tokens, **options)
            ratios = jnp.exp(scores.token_scores - sampled)
            gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
            figures = {"KL": mean(scores.kl), "entropy": mean(scores.entropy), "ratio": mean(ratios)}
            return mean(kl_weight * scores.kl - gains), {"reward": rewards.mean(), **figures}

        gradient, figures = jax.grad(loss, has_aux=True)(factors)
        changes, state = optimizer.update(gradient, state)
        return optax.apply_updates(factors, changes), state, figures, tokens, is_real

    state = optimizer.init(factors)
    for key in keys:
        factors, state, *results = update(factors, state, frozen, reference, key)
        yield nnx.merge(graph, factors, frozen), *jax.device_get(results)


def letter_counter(tokenizer, letters):
    """A tool that runs on the device. It replies with the number of letters in a turn."""
    texts = [f" ({count} letters)" for count in range(MOST_COUNTED + 1)]
    replies = tokenizer(texts, add_special_tokens=False)["input_ids"]
    width = max(map(len, replies))
    table = jnp.array([reply + [-1] * (width - len(reply)) for reply in replies])

    def tool(tokens, mask):
        reply = table[jnp.sum(letters[tokens], axis=-1, where=mask).clip(max=MOST_COUNTED)]
        return reply, reply >= 0

    return tool


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The new law will")
    parser.add_argument("--width", type=int, default=8, help="episodes per step")
    parser.add_argument("--max-new-tokens", type=int, default=6, help="per turn")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=0.005)
    parser.add_argument("--kl-weight", type=float, default=0.02)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", help="a folder for the adapter")
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    vocabulary = tokenizer.batch_decode([[token] for token in range(model.vocab_size)], skip_special_tokens=True)
    letters = jnp.array([sum(map(str.isalpha, text)) for text in vocabulary])
    key, *keys = jax.random.split(jax.random.key(args.seed), 1 + args.steps)
    policy = jaxgen.models.add_lora(model, args.rank, key=key)

    tool = letter_counter(tokenizer, letters)
    play = functools.partial(roll_out, tool=tool, width=args.width, length=args.max_new_tokens)
    prompts, optimizer = [tokenizer.encode(args.prompt)], optax.adam(args.learning_rate)
    steps = train(policy, model, prompts, play, letters, optimizer, args.kl_weight, keys)
    for step, (trained, figures, tokens, is_real) in enumerate(steps):
        text = tokenizer.decode(tokens[0, 0][is_real[0, 0]], skip_special_tokens=True)
        shown = ", ".join(f"{name} {figures[name]:.3f}" for name in ("reward", "KL", "entropy", "ratio"))
        print(f"step {step:2}: {shown}  {text!r}", flush=True)
        if args.output:
            jaxgen.models.save_adapter(trained, args.output)


if __name__ == "__main__":
    main()

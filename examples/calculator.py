"""Teaches a chat model to use a calculator, by GRPO. Its episodes run on the engine, each at its own pace."""

import argparse
import concurrent.futures
import functools
import random
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxgen
from jaxgen import decode
from jaxgen.text import Episode

CLIP = 0.2
TURN = 12  # The most tokens in one answer.

# This model's template has no tools, so an example shows it a syntax, and a response template parses that.
START = [
    {"role": "system", "content": "You may use a calculator."},
    {"role": "user", "content": "What is 31*25?"},
    {"role": "assistant", "content": "<calc>31*25</calc>"},
    {"role": "tool", "content": "775"},
    {"role": "assistant", "content": "775"},
]
CALL = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "{content}"}}}
SYNTAX = {
    "start_anchor": "assistant\n",
    "fields": {"tool_calls": {"open": "<calc>", "close": "</calc>", "repeats": True, "transform": CALL}, "content": {}},
}
SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": TURN}


def calculator(expression):
    match = re.fullmatch(r"([0-9]+) ?\* ?([0-9]+)", expression)
    return str(int(match[1]) * int(match[2])) if match else "error"


def play(engine, episode, length, seed):
    """Runs an episode until the model calls no tool, or there is no room for another turn."""
    while True:
        turn_seed = [seed + len(episode.tokens)]
        (result,) = engine.submit(episode, **SAMPLING, response_template=SYNTAX, seed=turn_seed).result()
        calls = [call["function"]["arguments"] for call in result.message.get("tool_calls", [])]
        later = episode.extend(result, [{"role": "tool", "content": calculator(**call)} for call in calls])
        if not calls or len(later.tokens) + TURN > length:
            return episode.extend(result)
        episode = later


def train(pipe, engine, questions, optimizer, *, width, length, rng):
    """GRPO (Shao et al. 2024) on the LoRA factors. For each question, yields its episodes and their rewards."""
    graph, factors, frozen = nnx.split(pipe.model, nnx.LoRAParam, ...)

    @jax.jit
    def update(factors, state, frozen, batch, sampled, rewards):
        advantages = jax.nn.standardize(rewards)[:, None]

        def loss(factors):
            ratios = jnp.exp(decode.score(nnx.merge(graph, factors, frozen), **batch).logprobs - sampled)
            gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
            return -gains.mean(where=batch["score_mask"] == 1)

        changes, state = optimizer.update(jax.grad(loss)(factors), state)
        return optax.apply_updates(factors, changes), state

    state = optimizer.init(factors)
    # With a thread for each episode, a slow tool holds up only its own.
    with concurrent.futures.ThreadPoolExecutor(width) as threads:
        for a, b in questions:
            start = pipe.episode([*START, {"role": "user", "content": f"What is {a}*{b}?"}])
            seeds = [rng.getrandbits(30) for _ in range(width)]
            episodes = list(threads.map(functools.partial(play, engine, start, length), seeds))
            numbers = [re.findall("[0-9]+", episode.messages[-1]["content"]) for episode in episodes]
            rewards = np.array([found[-1:] == [str(a * b)] for found in numbers], np.float32)
            if rewards.std():  # Otherwise every advantage is 0.
                factors, state = update(factors, state, frozen, *Episode.pad(episodes, length), rewards)
                engine.update_weights(nnx.merge(graph, factors, frozen))
            yield episodes, rewards


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--width", type=int, default=8, help="episodes per step")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in an episode")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--learning-rate", type=float, default=0.002)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    base, rng = jaxgen.Pipeline.from_pretrained(args.model), random.Random(args.seed)
    pipe = jaxgen.Pipeline(jaxgen.models.add_lora(base.model, 4, key=jax.random.key(args.seed)), base.tokenizer)
    questions = [(rng.randint(12, 99), rng.randint(12, 99)) for _ in range(args.steps)]
    with pipe.engine(batch_size=args.width) as engine:
        optimizer = optax.adam(args.learning_rate)
        steps = train(pipe, engine, questions, optimizer, width=args.width, length=args.length, rng=rng)
        for step, (episodes, rewards) in enumerate(steps):
            turns = [sum(m["role"] == "assistant" for m in episode.messages[len(START) :]) for episode in episodes]
            said = " | ".join(message["content"] or "a call" for message in episodes[0].messages[len(START) :])
            print(f"step {step}: reward {rewards.mean():.2f}, turns {turns}  {said!r}", flush=True)


if __name__ == "__main__":
    main()

"""A best-first search over sentences, led by a reward model. Each node keeps both models' caches."""

import argparse
import dataclasses
from collections.abc import Sequence

import jax
import optax
from flax import nnx
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx

PAIRS = [
    (" We were all so happy.", " She was afraid of him."),
    (" It was a wonderful day for the whole family.", " It was terrible."),
    (" I loved it.", " I hated every minute of the trip."),
    (" Everyone smiled and laughed.", " My brother was dead."),
    (" My wife gave me a warm hug.", " We were angry and tired."),
    (" The food was great.", " The police said that a man had been shot."),
]


@dataclasses.dataclass(frozen=True)
class Node:
    reward: float
    steps: list[list[int]]
    of_policy: decode.Prefix
    of_judge: decode.Prefix


def expand(policy, judge, node, key, *, width, **settings):
    """Samples next steps. Neither model reads the earlier ones again."""
    out = decode.generate(
        policy, None, prefix=node.of_policy, strategy=decode.Sample(width), key=key, return_prefix=True, **settings
    )
    steps = out.tolist()[0]
    judged = decode.prefill(judge, steps, prefix=node.of_judge)
    rewards = decode.classify(judge, prefix=judged)[:, -1].tolist()
    return [Node(rewards[n], [*node.steps, steps[n]], out.prefix.take([n]), judged.take([n])) for n in range(width)]


def search(policy, judge, prompt, keys, *, depth, max_new_tokens, **settings):
    """For each key, expands the best node of any depth that can still grow. Yields that node and its children."""
    capacity = len(prompt) + depth * max_new_tokens  # With it, all prefixes have one shape.
    frontier = [Node(0.0, [], *(decode.prefill(model, [prompt], capacity=capacity) for model in (policy, judge)))]
    for key in keys:
        if not frontier:
            return
        frontier.sort(key=lambda node: node.reward)
        node = frontier.pop()
        children = expand(policy, judge, node, key, max_new_tokens=max_new_tokens, **settings)
        frontier += [child for child in children if len(child.steps) < depth]
        yield node, children


def cheerful_judge(model, tokenizer, prompt):
    """A stand-in for a reward model: a new head, trained to prefer the first sentence of each pair."""
    graph, head, body = nnx.split(jaxgen.models.add_head(model), nnx.PathContains("classifier"), ...)
    texts = [prompt + tokenizer.encode(text, add_special_tokens=False) for pair in PAIRS for text in pair]

    @jax.jit
    @jax.grad
    def gradient(head, body):
        preferred, rejected = decode.classify(nnx.merge(graph, head, body), texts).reshape(-1, 2).T
        return -jax.nn.log_sigmoid(preferred - rejected).mean()

    optimizer = optax.adam(0.002)
    state = optimizer.init(head)
    for _ in range(20):
        changes, state = optimizer.update(gradient(head, body), state)
        head = optax.apply_updates(head, changes)
    return nnx.merge(graph, head, body)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--reward-model", help="a classifier with the same tokenizer, whose last label is the reward")
    parser.add_argument("--prompt", default="We came home late that night.")
    parser.add_argument("--width", type=int, default=4, help="children of a node")
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--expansions", type=int, default=6)
    parser.add_argument("--max-new-tokens", type=int, default=28, help="per step")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    policy, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    prompt, stop = tokenizer.encode(args.prompt), tokenizer.convert_tokens_to_ids(".")
    judge = jaxgen.load_model(args.reward_model) if args.reward_model else cheerful_judge(policy, tokenizer, prompt)
    keys, nodes = jax.random.split(jax.random.key(args.seed), args.expansions), []
    rules = tx.chain(tx.repetition_penalty(1.2), tx.force_last([stop]), tx.top_k(20))
    settings = {"max_new_tokens": args.max_new_tokens, "eos_token_id": stop, "transform": rules}

    def shown(node):
        return f"{node.reward:.2f} {''.join(map(tokenizer.decode, node.steps))!r}"

    for node, children in search(policy, judge, prompt, keys, depth=args.depth, width=args.width, **settings):
        print(f"expanded {shown(node)}", flush=True)
        nodes += children
    print(f"best {shown(max(nodes, key=lambda node: (len(node.steps), node.reward)))}")


if __name__ == "__main__":
    main()

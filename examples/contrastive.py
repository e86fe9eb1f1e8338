"""Contrastive decoding (Li et al. 2023): prefer what a larger model finds likelier than a smaller one does."""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode, models


def contrast(cutoff: float, expert: jax.Array, amateur: jax.Array) -> jax.Array:
    """The difference, among the tokens that the expert finds at least `cutoff` times as likely as its best."""
    plausible = expert >= expert.max(axis=-1, keepdims=True) + jnp.log(cutoff)
    return jnp.where(plausible, expert - amateur, -jnp.inf)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--expert", default="openai-community/gpt2")
    parser.add_argument("--amateur", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The lighthouse keeper opened the door and")
    parser.add_argument("--cutoff", type=float, default=0.2)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args(argv)

    expert, tokenizer = jaxgen.load_model(args.expert), AutoTokenizer.from_pretrained(args.expert)
    both = models.combine(jax.tree_util.Partial(contrast, args.cutoff), expert, jaxgen.load_model(args.amateur))
    for name, model in {"greedy": expert, "contrastive": both}.items():
        out = decode.generate(model, tokenizer.encode(args.prompt), max_new_tokens=args.max_new_tokens)
        print(f"{name}: {tokenizer.decode(out.tolist()[0][0])!r}")


if __name__ == "__main__":
    main()

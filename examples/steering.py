"""Steers a model by the difference between two prompts' hidden states (Turner et al. 2023)."""

import argparse
from collections.abc import Sequence

import jax
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode, models
from jaxgen import transforms as tx


def steer(vector: jax.Array, block: int, hidden: jax.Array, layer: jax.Array, positions: jax.Array) -> jax.Array:
    return hidden + vector * (layer == block)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="Last weekend I went to")
    parser.add_argument("--towards", default="We talked about the ocean")
    parser.add_argument("--away-from", default="We talked about the election")
    parser.add_argument("--block", type=int, default=2)
    parser.add_argument("--strengths", nargs="+", type=float, default=[0.0, 0.5, -0.5])
    parser.add_argument("--max-new-tokens", type=int, default=24)
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    # The first new token is predicted from a prompt's last state. Layer 0 is the embeddings, so block b gives b + 1.
    pair = tokenizer([args.towards, args.away_from])["input_ids"]
    towards, away = decode.generate(model, pair, max_new_tokens=1, return_hidden=[args.block + 1]).hidden[:, 0, 0, 0]

    for strength in args.strengths:  # The vector is traced, so all strengths share one compiled loop.
        steered = models.intervene(model, jax.tree_util.Partial(steer, strength * (towards - away), args.block))
        ids, rule = tokenizer.encode(args.prompt), tx.no_repeat_ngram(2)
        out = decode.generate(steered, ids, max_new_tokens=args.max_new_tokens, transform=rule)
        print(f"strength {strength}: {args.prompt + tokenizer.decode(out.tolist()[0][0])!r}")


if __name__ == "__main__":
    main()

"""Three ways to shrink the KV cache, and what each does to perplexity.

A window keeps the latest keys. StreamingLLM (Xiao et al. 2023) also keeps the first four, on which heads rest their
attention. H2O (Zhang et al. 2023) gives half of its slots to the keys that have received the most.
"""

import argparse
import pydoc_data.topics
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode, models


def window(slots: int, held: models.Held) -> jax.Array:
    return held.positions


def streaming_llm(slots: int, held: models.Held) -> jax.Array:
    return jnp.where(held.positions < 4, jnp.inf, held.positions)


def h2o(slots: int, held: models.Held) -> jax.Array:
    is_recent = held.positions > held.positions.max() - slots // 2
    return jnp.where(is_recent, jnp.inf, held.attention)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--slots", type=int, nargs="+", default=[16, 32, 64, 128, 256])
    parser.add_argument("--plot", default="eviction.png")
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    text = " ".join(pydoc_data.topics.topics["execmodel"].split())  # From Python's language reference.
    ids = [tokenizer.encode(text, truncation=True, max_length=args.tokens)]

    whole = decode.score(model, ids).perplexity.item()
    print(f"whole cache: {whole:.1f}")
    axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
    axes.axhline(whole, color="grey", linestyle="--", label="Whole cache")
    for name, importance in {"Window": window, "StreamingLLM": streaming_llm, "H2O": h2o}.items():
        evicting = (models.with_eviction(model, n, jax.tree_util.Partial(importance, n)) for n in args.slots)
        perplexities = [decode.score(each, ids).perplexity.item() for each in evicting]
        print(f"{name}: {' '.join(f'{value:.1f}' for value in perplexities)}")
        axes.loglog(args.slots, perplexities, marker="o", label=name)
    axes.set_xticks(args.slots, map(str, args.slots))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="Slots kept by each head", ylabel="Perplexity", title=f"{len(ids[0])} tokens of one text")
    axes.legend()
    axes.figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()

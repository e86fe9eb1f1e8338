"""Finds induction heads (Olsson et al. 2022): those that attend to whatever followed the same token last time."""

import argparse
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

import jaxgen
from jaxgen import decode


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--length", type=int, default=23, help="random tokens, which are then repeated")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--plot", default="induction_heads.png")
    args = parser.parse_args(argv)

    model, length = jaxgen.load_model(args.model), args.length
    once = np.random.default_rng(0).integers(model.vocab_size, size=(args.rows, length))
    ids = np.hstack([np.full((args.rows, 1), model.eos_token_id[0]), once, once])
    pattern = np.asarray(decode.activations(model, ids, "pattern")["pattern"])  # [rows, queries, layers, heads, keys]

    again = 1 + length + np.arange(length)
    scores = pattern[:, again, :, :, again - length + 1].mean(axis=(0, 1))
    ranked = sorted(np.ndindex(scores.shape), key=scores.__getitem__, reverse=True)
    for layer, head in ranked[:5]:
        print(f"{layer}.{head}: {scores[layer, head]:.2f}")

    figure, (layer, head) = Figure(figsize=(8, 3.4), layout="constrained"), ranked[0]
    left, right = figure.subplots(1, 2)
    left.imshow(scores, cmap="Blues", vmin=0, vmax=1)
    left.set(title="Induction score", xlabel="Head", ylabel="Layer")
    image = right.imshow(pattern[0, :, layer, head], cmap="Blues", vmin=0, vmax=1)
    right.set(title=f"The pattern of head {layer}.{head}", xlabel="Key", ylabel="Query")
    figure.colorbar(image, label="Attention weight")
    figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()

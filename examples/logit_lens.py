"""The logit lens (nostalgebraist 2020): what each block's output would predict, if it were the last."""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.figure import Figure
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompt", default="Rome is in Italy and Paris is in")
    parser.add_argument("--plot", default="logit_lens.png")
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode(args.prompt)
    states = decode.activations(model, ids, "block")["block"][0]  # [tokens, layers, width]
    chances = np.asarray(jax.nn.softmax(model.lens(states))).swapaxes(0, 1)
    guesses, confidence = chances.argmax(axis=-1), chances.max(axis=-1)
    for layer, guess in enumerate(guesses[:, -1]):
        print(f"block {layer}: {tokenizer.decode(guess)!r} {confidence[layer, -1]:.2f}")

    def label(token: int) -> str:
        return repr(tokenizer.decode(token))[1:-1].strip()

    axes = Figure(figsize=(1.6 + 0.85 * len(ids), 4), layout="constrained").subplots()
    image = axes.imshow(confidence, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    for (layer, token), guess in np.ndenumerate(guesses):
        colour = "white" if confidence[layer, token] > 0.55 else "black"
        axes.text(token, layer, label(guess), ha="center", va="center", size=8, color=colour, parse_math=False)
    axes.set_xticks(range(len(ids)), list(map(label, ids)), parse_math=False)
    axes.set(yticks=range(len(guesses)), ylabel="Block", title="The likeliest next token")
    axes.figure.colorbar(image, label="Its probability")
    axes.figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()

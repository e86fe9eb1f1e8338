"""One constraint under `Sample` and under `Particles`, beside the model's true distribution given a match."""

import argparse
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from matplotlib.figure import Figure
from transformers import AutoTokenizer

import jaxgen
from jaxgen import constraints, decode

BUDGET = 3


def spellings(text: str, pieces: dict[str, int], most: int) -> Iterator[list[int]]:
    """Every way to write the text in up to `most` tokens."""
    if not text:
        yield []
    for size in range(1, len(text) + 1 if most else 0):
        if text[:size] in pieces:
            yield from ([pieces[text[:size]], *rest] for rest in spellings(text[size:], pieces, most - 1))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="She was born and raised in")
    parser.add_argument("--choices", nargs="+", default=[" New Delhi", " San Marino", " London", " Chicago", " Paris"])
    parser.add_argument("--count", type=int, default=256, help="samples, and particles")
    parser.add_argument("--plot", default="particles.png")
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    prompt, (stop,) = tokenizer.encode(args.prompt), tokenizer.encode(".", add_special_tokens=False)

    def shares(sequences: list[list[int]], log_weights: jax.Array) -> np.ndarray:
        texts = np.array([text.removesuffix(".") for text in tokenizer.batch_decode(sequences)])
        return np.array([np.asarray(jax.nn.softmax(log_weights))[texts == choice].sum() for choice in args.choices])

    # A result is a choice and a full stop, or a choice that takes the whole budget. There are few enough to score.
    pieces = {text: id for id, text in enumerate(tokenizer.batch_decode(np.arange(len(tokenizer))[:, None]))}
    every = [[*tokens, stop][:BUDGET] for choice in args.choices for tokens in spellings(choice, pieces, BUDGET)]
    columns = {"true": shares(every, decode.score(model, prompt, [every]).total_logprob[0])}

    settings = {"max_new_tokens": BUDGET, "eos_token_id": stop, "key": jax.random.key(0)}
    settings["transform"] = constraints.choice(tokenizer, args.choices)
    samples = decode.generate(model, prompt, strategy=decode.Sample(args.count), **settings)
    columns["Sample"] = shares(samples.tolist()[0], np.zeros(args.count))
    particles = decode.generate(model, prompt, strategy=decode.Particles(args.count), **settings)
    columns["Particles"] = shares(particles.tolist()[0], particles.scores[0])

    axes, places = Figure(figsize=(6, 3), layout="constrained").subplots(), np.arange(len(args.choices))
    for index, (name, column) in enumerate(columns.items()):
        print(f"{name}:", {choice: round(float(share), 3) for choice, share in zip(args.choices, column, strict=True)})
        axes.bar(places + (index - 1) * 0.28, column, 0.26, label=name)
    axes.set(xticks=places, xticklabels=args.choices, ylabel="Probability", title=f"{args.prompt} ...")
    axes.legend(frameon=False)
    axes.figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()

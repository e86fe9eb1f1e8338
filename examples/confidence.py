"""How sure a model is: of each token, of a gold answer, and of its own text under several decoding methods."""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx

PROMPTS = [
    "The old lighthouse keeper",
    "Scientists announced on Monday that",
    "My favourite way to cook rice is",
    "In the last minute of the match,",
    "The trouble with most computer programs is",
    "She opened the letter and",
    "The city council has voted to",
    "Long before the first railways were built,",
]

# Each has a temperature, a top-k and a top-p. At 1, 0 and 1 they change nothing, and all share one compiled loop.
SAMPLERS = {
    "temperature 0.7": (0.7, 0, 1.0),
    "top-k 40": (1.0, 40, 1.0),
    "top-p 0.9": (1.0, 0, 0.9),
    "pure sampling": (1.0, 0, 1.0),
}


def show_answer(pipe: jaxgen.Pipeline, question: str, gold: str, min_probability: float) -> None:
    answer = pipe(question, max_new_tokens=8).generations[0][0]
    print(f"prompt: {question!r}")
    for text, logprob in zip(answer.token_texts, answer.logprobs, strict=True):
        print(f"  {np.exp(logprob):6.1%} {text!r}")
    print(f"while at least {min_probability:.0%} sure: {answer.truncate(min_probability).text!r}")

    # The model's answer comes with its scores. Scoring its text again could split that into other tokens.
    for name, one in {"own": answer, "gold": pipe.score(question, gold)[0]}.items():
        print(f"{name} answer: log-probability {one.total_logprob:.2f}, perplexity {one.perplexity:.2f}: {one.text!r}")


def perplexities(pipe: jaxgen.Pipeline, prompts: list[str], max_new_tokens: int) -> dict[str, np.ndarray]:
    """For each method, the model's perplexity on what it made of each prompt."""
    methods = {"beam 4": {"strategy": decode.Beam(4)}, "greedy": {"strategy": decode.Greedy()}}
    for name, (temperature, k, p) in SAMPLERS.items():
        transform = tx.chain(tx.temperature(temperature), tx.top_k(k), tx.top_p(p))
        methods[name] = {"strategy": decode.Sample(), "transform": transform, "key": jax.random.key(0)}

    inputs = pipe.tokenizer(prompts)
    # `perplexity` comes from the model's own distribution, before any transform, so the methods can be compared.
    return {
        name: np.asarray(decode.generate(pipe.model, **inputs, max_new_tokens=max_new_tokens, **method).perplexity)[
            :, 0
        ]
        for name, method in methods.items()
    }


def plot(results: dict[str, np.ndarray], title: str) -> Figure:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for row, values in enumerate(results.values()):
        (dots,) = axes.plot(values, np.full(len(values), row), "o", color="tab:blue", alpha=0.5)
        (median,) = axes.plot(np.median(values), row, "|", color="black", markersize=18, markeredgewidth=2)
    axes.set(xscale="log", xlabel="perplexity of the generated text (log scale)", title=title)
    axes.set(yticks=range(len(results)), yticklabels=list(results), ylim=(len(results) - 0.5, -0.5))
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:g}"),
        minor_formatter=NullFormatter(),
    )
    axes.grid(axis="x", alpha=0.2)
    axes.legend([dots, median], ["one prompt", "median"], loc="upper right")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--question", default="The Statue of Liberty stands in New")
    parser.add_argument("--gold", default=" York Harbor, on Liberty Island.")
    parser.add_argument("--min-probability", type=float, default=0.5)
    parser.add_argument("--num-prompts", type=int, choices=range(1, len(PROMPTS) + 1), default=len(PROMPTS))
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--output", default="perplexity.png")
    args = parser.parse_args(argv)

    pipe = jaxgen.Pipeline.from_pretrained(args.model)
    show_answer(pipe, args.question, args.gold, args.min_probability)

    results = perplexities(pipe, PROMPTS[: args.num_prompts], args.max_new_tokens)
    for name, values in results.items():
        print(f"{name}: median perplexity {np.median(values):.1f}")
    plot(results, f"{args.model}, up to {args.max_new_tokens} new tokens").savefig(args.output, dpi=120)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()

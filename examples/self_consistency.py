"""A vote among sampled solutions (Wang et al. 2022), which drops the unsure ones early (DeepConf; Fu et al. 2025).

A few samples run to their end first. The lowest confidence of each, over a sliding window, sets the threshold.
"""

import argparse
import collections
import re
from collections.abc import Sequence

import numpy as np

import jaxgen
from jaxgen import decode
from jaxgen.text import GeneratedText

SHOTS = """\
Q: A shelf holds 3 red books and 4 blue books. How many books does it hold?
A: There are 3 red books and 4 blue books. 3 + 4 = 7. The answer is 7.
Q: Ben has 9 sweets and eats 2. How many are left?
A: Ben starts with 9 sweets and eats 2. 9 - 2 = 7. The answer is 7.
"""


def lowest_confidence(result: GeneratedText, window: int) -> float:
    confidences = -np.mean(result.top_logprobs, axis=-1)
    window = min(window, len(confidences))
    return float(np.convolve(confidences, np.ones(window) / window, "valid").min())


def vote(results: list[GeneratedText]) -> str:
    found = (re.search(r"answer is (-?\d+)", result.text) for result in results if result.finished)
    counts = collections.Counter(match[1] for match in found if match)
    return ", ".join(f"{answer} ({count})" for answer, count in counts.most_common(3))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--question", default="Mia has 5 apples and buys 3 more. How many apples does she have?")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--window", type=int, default=8)
    args = parser.parse_args(argv)

    pipe, prompt = jaxgen.Pipeline.from_pretrained(args.model), f"{SHOTS}Q: {args.question}\nA:"
    options = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 48, "stop": "\n"}
    first = pipe(prompt, num_return_sequences=8, top_logprobs=20, seed=0, **options).generations[0]
    threshold = np.median([lowest_confidence(result, args.window) for result in first])

    # The same seed twice, to count exactly what pruning saves.
    for name, rule in {"whole": None, "pruned": decode.low_confidence(threshold, args.window)}.items():
        results = pipe(prompt, num_return_sequences=args.samples, prune_when=rule, seed=1, **options).generations[0]
        tokens = sum(len(result.tokens) for result in results)
        dropped = sum(result.finish_reason == "pruned" for result in results)
        print(f"{name}: {tokens} tokens, {dropped} samples dropped; the vote is {vote(results)}")
        if rule is None:
            most = tokens
    print(f"saved: {most - tokens} tokens, or {1 - tokens / most:.0%}")


if __name__ == "__main__":
    main()

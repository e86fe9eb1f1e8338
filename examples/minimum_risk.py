"""Minimum Bayes risk decoding (Eikema and Aziz 2020): of many samples, take the one most like the others."""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
from sacrebleu.metrics import CHRF
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx

SOURCE = (
    "translate English to German: "
    "The committee will discuss the proposal again next week, because several members had doubts."
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--source", default=SOURCE)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    out = decode.generate(
        model,
        tokenizer.encode(args.source),
        max_new_tokens=32,
        strategy=decode.Sample(args.samples),
        transform=tx.epsilon(0.02),
        key=jax.random.key(args.seed),
    )
    texts, chrf = tokenizer.batch_decode(out.tolist()[0], skip_special_tokens=True), CHRF()
    # The samples stand in for the reference that we do not have.
    gains = np.array([[chrf.sentence_score(text, [other]).score for other in texts] for text in texts]).mean(axis=1)
    for index in np.argsort(-gains, kind="stable"):
        print(f"chrF {gains[index]:.1f}, log-probability {out.total_logprob[0, index]:.1f}: {texts[index]!r}")


if __name__ == "__main__":
    main()

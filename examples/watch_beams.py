"""Streams a beam search, and shows the beams competing at each step."""

import argparse
from collections.abc import Sequence

from tqdm import tqdm
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The best thing about living by the sea is")
    parser.add_argument("--num-beams", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=12)
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    steps = decode.stream(
        model, tokenizer.encode(args.prompt), max_new_tokens=args.max_new_tokens, strategy=decode.Beam(args.num_beams)
    )

    for number, step in enumerate(tqdm(steps, unit="token", leave=False), start=1):
        tqdm.write(f"step {number}, settled: {tokenizer.decode(step.committed[0])!r}")
        # A beam that is nobody's parent has just been dropped, and one that is listed twice has split.
        for beam, parent in enumerate(step.parents[0]):
            text = tokenizer.decode(step.sequences[0, beam])
            tqdm.write(f"  beam {beam} from {parent} {step.totals[0, beam]:8.3f}  {text!r}")

    # The winner may have ended at an earlier step, so it comes from the result and not from the last live beams.
    best = steps.result().tolist()[0][0]
    print(f"winner: {tokenizer.decode(best)!r}")


if __name__ == "__main__":
    main()

"""Extracts a record from a text, and ranks the model's alternatives by a beam search that can only write valid JSON."""

import argparse
import collections
import math
from collections.abc import Sequence
from typing import Literal

import pydantic

import jaxgen
from jaxgen import decode

TEXT = "Ada Lovelace, who was born in London in 1815, wrote the first program for Babbage's Analytical Engine."


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=30)
    birth_year: int = pydantic.Field(ge=1000, le=2100)
    field: Literal["mathematics", "computing", "engineering", "literature"]


def extract(pipe: jaxgen.Pipeline, text: str, num_beams: int, max_new_tokens: int) -> list[tuple[Person, float]]:
    """The distinct records that the beams found, likeliest first, each with its probability under the model."""
    request = f"{text}\n\nGive this person's name, birth_year and field of work as JSON on one line."
    out = pipe(
        [[{"role": "user", "content": request}]],
        json_schema=Person,
        strategy=decode.Beam(num_beams, num_return_sequences=num_beams, length_penalty=0.0),
        max_new_tokens=max_new_tokens,
    )
    # Beams that differ only in spacing or in how they split the text into tokens hold the same record.
    probabilities: dict[str, float] = collections.defaultdict(float)
    for result in out.generations[0]:
        if result.finish_reason != "error":
            probabilities[Person.model_validate_json(result.text).model_dump_json()] += math.exp(result.score)
    ranked = sorted(probabilities.items(), key=lambda item: -item[1])
    return [(Person.model_validate_json(record), probability) for record, probability in ranked]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", default=TEXT)
    parser.add_argument("--num-beams", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args(argv)

    ranked = extract(jaxgen.Pipeline.from_pretrained(args.model), args.text, args.num_beams, args.max_new_tokens)
    total = sum(probability for _, probability in ranked)
    print("share of the probability that the beams found, and the record:")
    for person, probability in ranked:
        print(f"{probability / total:6.1%} {person.model_dump_json()}")


if __name__ == "__main__":
    main()

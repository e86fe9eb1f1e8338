"""Reranks T5's best translations from German with a noisy channel (Yee et al. 2019).

A translation y of a source x scores `log p(y|x) + weight * (log p(x|y) + log p(y))`, each term per token. The reverse
term favours a translation that explains all of its source, and the language model favours fluent English.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode

FORWARD, BACKWARD = "translate German to English: ", "translate English to German: "


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--language-model", default="distilbert/distilgpt2")
    parser.add_argument("--source", default="Wir müssen dieses Problem heute lösen.")
    parser.add_argument("--num-beams", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--weight", type=float, default=1.0)
    args = parser.parse_args(argv)

    t5, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    lm, lm_tokenizer = jaxgen.load_model(args.language_model), AutoTokenizer.from_pretrained(args.language_model)

    n_best = decode.generate(
        t5,
        tokenizer.encode(FORWARD + args.source),
        max_new_tokens=args.max_new_tokens,
        strategy=decode.Beam(args.num_beams, num_return_sequences=args.num_beams),
    )
    texts = tokenizer.batch_decode(n_best.tolist()[0], skip_special_tokens=True)

    back = decode.score(
        t5, [tokenizer.encode(BACKWARD + text) for text in texts], [tokenizer.encode(args.source)] * len(texts)
    )
    # A first token has no score, so each text follows the language model's start token.
    fluency = decode.score(lm, [lm_tokenizer.encode(lm_tokenizer.bos_token + text) for text in texts])

    direct, reverse, language = -np.log([n_best.perplexity[0], back.perplexity, fluency.perplexity])
    total = direct + args.weight * (reverse + language)

    print(f"source: {args.source}")
    print("beam  direct reverse      lm   total")
    for beam in np.argsort(-total):
        scores = "".join(f"{term[beam]:8.3f}" for term in (direct, reverse, language, total))
        print(f"{beam:4}{scores}  {texts[beam]}")


if __name__ == "__main__":
    main()

"""A green-list watermark and its detector (Kirchenbauer et al. 2023).

A secret key and the last token make a share of the vocabulary green, and green tokens get a bonus. The detector needs
only the key and the text, and counts how many more tokens are green than chance would make.
"""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxgen
from jaxgen import transforms as tx


def is_green(secret: int, share: float, before: jax.Array, vocab_size: int) -> jax.Array:
    """`[*before.shape, vocab_size]` booleans."""

    def green_list(token: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(jax.random.key(secret), token), share, (vocab_size,))

    return jax.vmap(green_list)(before.ravel()).reshape(*before.shape, vocab_size)


class Watermark(tx.Transform):
    secret: int
    share: float = 0.25
    bonus: float = 2.5

    def __call__(self, logits: jax.Array, context: tx.Context) -> jax.Array:
        return logits + self.bonus * is_green(self.secret, self.share, context.last_token, logits.shape[-1])


def z_score(mark: Watermark, ids: list[int], vocab_size: int) -> float:
    """Over 4, the text is marked. A pair of tokens that comes again is no new evidence, so it counts once."""
    before, after = np.unique([ids[:-1], ids[1:]], axis=1)
    green = is_green(mark.secret, mark.share, jnp.asarray(before), vocab_size)[np.arange(len(after)), after].sum()
    return float((green - mark.share * len(after)) / np.sqrt(len(after) * mark.share * (1 - mark.share)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The lighthouse keeper opened the door and")
    parser.add_argument("--secret", type=int, default=1234)
    args = parser.parse_args(argv)

    pipe, mark = jaxgen.Pipeline.from_pretrained(args.model), Watermark(args.secret)
    options = {"do_sample": True, "seed": 0, "min_new_tokens": 64, "max_new_tokens": 64}
    for name, rule in {"plain": None, "marked": mark, "another key": Watermark(args.secret + 1)}.items():
        text = pipe(args.prompt, transform=rule, **options).generations[0][0].text
        ids = pipe.tokenizer.encode(text, add_special_tokens=False)
        print(f"{name}: z = {z_score(mark, ids, pipe.model.vocab_size):.1f} for {text[:50]!r}")


if __name__ == "__main__":
    main()

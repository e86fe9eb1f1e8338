"""DoLa (Chuang et al. 2024): prefer the tokens that the later layers make likelier than an early one does."""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx

PROMPTS = ["The largest planet in the solar system is", "The capital of Italy is"]


class DoLa(tx.Transform):
    """Contrasts the last layer with whichever of `hidden_layers` differs most from it, by Jensen-Shannon divergence."""

    model: decode.Model
    hidden_layers: tuple[int, ...] = jax.tree.static()
    cutoff: float = 0.1

    def __call__(self, logits: jax.Array, context: tx.Context) -> jax.Array:
        late, early = jax.nn.log_softmax(logits), jax.nn.log_softmax(self.model.logits(context.hidden))
        p, q = jnp.exp(late)[:, :, None], jnp.exp(early)
        divergence = (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum(axis=-1)
        furthest = jnp.take_along_axis(early, divergence.argmax(axis=-1)[..., None, None], axis=2)[:, :, 0]
        plausible = late >= late.max(axis=-1, keepdims=True) + jnp.log(self.cutoff)
        return jnp.where(plausible, late - furthest, -jnp.inf)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompts", nargs="+", default=PROMPTS)
    parser.add_argument("--layers", nargs="+", type=int, default=[2, 4, 6])
    parser.add_argument("--max-new-tokens", type=int, default=8)
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.prompts)["input_ids"]
    for name, rule in {"greedy": None, "DoLa": DoLa(model, tuple(args.layers))}.items():
        out = decode.generate(model, ids, max_new_tokens=args.max_new_tokens, transform=rule)
        for prompt, (tokens,) in zip(args.prompts, out.tolist(), strict=True):
            print(f"{name}: {prompt + tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main()

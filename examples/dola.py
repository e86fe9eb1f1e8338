"""DoLa (Chuang et al. 2024): prefer the tokens that the later layers make likelier than an early one does."""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from matplotlib.figure import Figure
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
        late, early = jax.nn.log_softmax(logits), jax.nn.log_softmax(self.model.lens(context.hidden))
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
    parser.add_argument("--plot", default="dola.png")
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.prompts)["input_ids"]
    first = {}
    for name, rule in {"greedy": None, "DoLa": DoLa(model, tuple(args.layers))}.items():
        out = decode.generate(model, ids, max_new_tokens=args.max_new_tokens, transform=rule, return_logits="processed")
        for prompt, (tokens,) in zip(args.prompts, out.tolist(), strict=True):
            print(f"{name}: {prompt + tokenizer.decode(tokens)!r}")
        first[name] = np.asarray(jax.nn.softmax(out.logits[0, 0, 0]))

    shown = np.argsort(-first["greedy"])[: min(12, np.count_nonzero(first["DoLa"]))]
    axes, places = Figure(figsize=(8, 3), layout="constrained").subplots(), np.arange(len(shown))
    axes.bar(places - 0.2, first["greedy"][shown], 0.38, label="The last layer")
    axes.bar(places + 0.2, first["DoLa"][shown], 0.38, label="DoLa")
    axes.set_xticks(places, tokenizer.batch_decode(shown[:, None]), parse_math=False, size=9)
    axes.set_title(f"{args.prompts[0]} ...", parse_math=False)
    axes.set(ylabel="Probability")
    axes.legend(frameon=False)
    axes.figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()

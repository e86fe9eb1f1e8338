"""A decoding rule of one's own: after one token, force another."""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx


def force_after(trigger: int, forced: int, logits: jax.Array, context: tx.Context) -> jax.Array:
    """In each hypothesis whose last token is `trigger`, bans every token but `forced`."""
    triggered = (context.last_token == trigger)[..., None]
    others = jnp.arange(logits.shape[-1]) != forced
    return jnp.where(triggered & others, -jnp.inf, logits)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="Yesterday I walked from")
    parser.add_argument("--after", default=" the", help="one token, with its leading space")
    parser.add_argument("--force", nargs="+", default=[" purple", " ancient"], help="tokens to try, one run each")
    parser.add_argument("--max-new-tokens", type=int, default=30)
    args = parser.parse_args(argv)

    model, tokenizer = jaxgen.load_model(args.model), AutoTokenizer.from_pretrained(args.model)

    def token(text: str) -> int:
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) != 1:
            parser.error(f"{text!r} is {len(ids)} tokens, and the rule needs exactly one")
        return ids[0]

    # Partial makes the ids traced arguments, so all these rules share one compiled loop.
    rules = {"no rule": tx.chain()}
    rules |= {text.strip(): jax.tree_util.Partial(force_after, token(args.after), token(text)) for text in args.force}

    for name, rule in rules.items():
        out = decode.generate(
            model,
            tokenizer.encode(args.prompt),
            max_new_tokens=args.max_new_tokens,
            transform=tx.chain(tx.repetition_penalty(1.1), rule),
        )
        text = tokenizer.decode(out.tolist()[0][0])
        # `logprobs` are the model's own, from before the rule, so the perplexity shows what the rule cost.
        print(f"{name}: perplexity {out.perplexity[0, 0]:.1f}: {args.prompt + text!r}")


if __name__ == "__main__":
    main()

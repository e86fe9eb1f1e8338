"""Which of GPT-2's heads name the indirect object (Wang et al. 2022): by patching each, and by its direct effect."""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from matplotlib.figure import Figure
from transformers import AutoTokenizer

import jaxgen
from jaxgen import decode, models

NAMES = ["Mary", "John", "Tom", "Anna"]


class Task(NamedTuple):
    """Prompts that differ from their `swapped` twins in who gives, and so in the answer."""

    ids: np.ndarray
    swapped: np.ndarray
    answers: np.ndarray  # For each prompt: the name that is right, and the one that is wrong.


def task_of(tokenizer: Any, names: Sequence[str]) -> Task:
    texts, answers = [], []
    for one, other in zip(names[::2], names[1::2], strict=True):
        for giver, taker in ((one, other), (other, one)):
            texts.append(f"When {one} and {other} went to the store, {giver} gave a drink to")
            answers.append(tokenizer.encode(f" {taker} {giver}"))
    if any(len(answer) != 2 for answer in answers):
        raise ValueError("each name must be one token")
    ids = np.array(tokenizer(texts)["input_ids"])
    return Task(ids, ids[np.arange(len(ids)) ^ 1], np.array(answers))


def last_states(model: decode.Model, ids: np.ndarray, prefix: decode.Prefix | None = None) -> jax.Array:
    return decode.activations(model, ids, "block", layers=[-1], prefix=prefix)["block"][:, -1, 0]


@jax.jit
def margin(model: decode.Model, states: jax.Array, answers: np.ndarray) -> jax.Array:
    """The right name's logit less the wrong one's, as a mean over the prompts of `[..., batch, width]` states."""
    logits = model.lens(states)[..., np.arange(len(answers))[:, None], answers]
    return (logits[..., 0] - logits[..., 1]).mean(axis=-1)


def at(positions: jax.Array, values: jax.Array) -> jax.Array:
    """From `[batch, length, heads, size]`, the values of the tokens at hand."""
    return jax.vmap(lambda row, positions: row[positions])(values, positions)


def patch(head: jax.Array, heads: jax.Array, layer: jax.Array, positions: jax.Array, twins: jax.Array) -> jax.Array:
    return heads.at[..., head, :].set(at(positions, twins)[..., head, :])


def patched_margins(model: decode.Model, task: Task) -> np.ndarray:
    """`[layers, heads]`: the margin when that head writes what it would for the swapped prompt."""
    twins = np.asarray(decode.activations(model, task.swapped, "heads")["heads"])
    # A patch changes nothing before the first token that differs, so those tokens are read once.
    same = (task.ids != task.swapped).any(axis=0).argmax()
    prefix = decode.prefill(model, task.ids[:, :same], capacity=task.ids.shape[1])

    def last_state(layer: int, head: jax.Array) -> jax.Array:
        patched = models.intervene(model, Partial(patch, head), "heads", twins[:, :, layer], layers=[layer])
        return last_states(patched, task.ids[:, same:], prefix)

    # Under `vmap`, the blocks before the patch run once for all of a layer's heads.
    _, _, layers, heads, _ = twins.shape
    states = [jax.vmap(Partial(last_state, layer))(np.arange(heads)) for layer in range(layers)]
    return np.asarray(margin(model, np.stack(states), task.answers))


def nudge(amounts: jax.Array, heads: jax.Array, layer: jax.Array, positions: jax.Array, twins: jax.Array) -> jax.Array:
    heads = jax.lax.stop_gradient(heads)
    return heads + amounts[layer, :, None] * (heads - at(positions, twins[:, :, layer]))


def direct_effects(model: decode.Model, task: Task) -> np.ndarray:
    """`[layers, heads]`: what each head adds to the margin, beyond its twin, with no later layer in between."""
    twins = decode.activations(model, task.swapped, "heads")["heads"]
    # The gradient is stopped in every attention and feed-forward layer, so it follows the residual stream alone.
    frozen = models.intervene(model, lambda update, *_: jax.lax.stop_gradient(update), "feed_forward")

    def nudged_margin(amounts: jax.Array) -> jax.Array:
        nudged = models.intervene(frozen, Partial(nudge, amounts), "heads", twins)
        return margin(model, last_states(nudged, task.ids), task.answers)

    return np.asarray(jax.grad(nudged_margin)(jnp.zeros(twins.shape[2:4])))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--names", nargs="+", default=NAMES, help="pairs of names, of one token each")
    parser.add_argument("--plot", default="indirect_object.png")
    args = parser.parse_args(argv)

    model, task = jaxgen.load_model(args.model), task_of(AutoTokenizer.from_pretrained(args.model), args.names)
    plain = float(margin(model, last_states(model, task.ids), task.answers))
    print(f"margin: {plain:.2f}")
    maps = {
        "Margin lost by a patch": plain - patched_margins(model, task),
        "Direct effect": direct_effects(model, task),
    }

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for axes, (name, effects) in zip(figure.subplots(1, 2), maps.items(), strict=True):
        ranked = sorted(np.ndindex(effects.shape), key=effects.__getitem__, reverse=True)
        listed = [f"{layer}.{head} ({effects[layer, head]:+.2f})" for layer, head in ranked]
        print(f"{name}: {', '.join([*listed[:5], '...', *listed[-2:]])}")
        limit = np.abs(effects).max()
        figure.colorbar(axes.imshow(effects, cmap="RdBu", vmin=-limit, vmax=limit), label="Logits")
        axes.set(title=name, xlabel="Head", ylabel="Layer")
    figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()

"""The transform protocol, plain functions as transforms, and `chain`."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgen._core.pytree import PyTree
from jaxgen._core.types import Tree
from jaxgen.transforms._context import Context

Logits: TypeAlias = Float[Array, "*rows vocab"]
TransformLike: TypeAlias = "Transform | Callable[[Array, Context], Array]"


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is known on the host before a run, for `Transform.check`.

    Attributes:
        vocab_size: The width of the logits.
        eos_token_ids: The ids that end a hypothesis.
        batch_size: The number of prompts. `None` where prompts move between rows, so that no setting can be per prompt.
        prompt_lengths: The real length of each prompt (for an encoder-decoder: of the decoder's), if known.
        budgets: How many tokens each prompt may get, if known. `None` when scoring.
    """

    vocab_size: int
    eos_token_ids: tuple[int, ...]
    batch_size: int | None
    prompt_lengths: np.ndarray | None = None
    budgets: np.ndarray | None = None


class Padded(PyTree):
    """The base of transforms and strategies, each class of which says for itself whether it takes padding."""

    takes_padding: ClassVar[Any] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.takes_padding = vars(cls).get("takes_padding", False)


def takes_padding(part: object) -> bool:
    """Whether a transform, a strategy or a function has declared it. `None` takes padding too."""
    return part is None or bool(getattr(getattr(part, "func", part), "takes_padding", False))


class Transform(Padded):
    """Base class of transforms. A subclass is a frozen dataclass and a pytree: annotate its settings as fields.

    Fields are traced, so a new value does not recompile; declare one as `jax.tree.static()` if it sets a shape.
    A transform with state defines `init` and `update`, and finds the state in `context.state`. The loop carries it,
    and hands each beam its parent's.

    Attributes:
        hidden_layers: The layers that `__call__` finds in `context.hidden`, numbered as for `return_hidden`. Set it as
            a class attribute or a static field.
        takes_padding: Set it if the transform holds no array with a row for each prompt, and makes none as large as
            the context times the vocabulary. Calls of nearby sizes then share its compilation, as with the built-in
            ones. A subclass does not inherit it. A plain function can have it as an attribute.
        spells_text: Set it if the transform allows only the tokens of some text, as a constraint does. It is then left
            out where a config forces the first or the last token.
        cuts_short: Set it if the transform ends a text early to fit `context.remaining`, as a constraint does. A result
            that this has changed then ends with `LENGTH`, even if it has an end token.
        fewest_tokens: How many new tokens it needs to finish, as a constraint does. A thought leaves room for them.

    Example:
        ```python
        class Favour(tx.Transform):
            token: int

            def __call__(self, logits, context=None):
                return logits.at[..., self.token].add(5.0)


        out = decode.generate(model, [[464, 3139, 286]], max_new_tokens=8, transform=Favour(13))
        ```
    """

    hidden_layers = cast(Sequence[int], ())  # An annotation would put it first among a subclass's fields.
    spells_text: ClassVar[bool] = False
    cuts_short: ClassVar[Any] = False
    fewest_tokens = cast(Any, 0)

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        """Returns new logits of the same shape."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, logits, context)")

    def init(self, context: Context) -> Tree:
        """Returns the state before the first new token: a pytree of arrays shaped `[batch, n, ...]`."""
        return None

    def update(self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context) -> Tree:
        """Returns the state once `tokens` are chosen. `context` ends with them, and holds the state before them."""
        return context.state

    def check(self, setup: Setup) -> None:
        """Runs on the host before anything compiles, and raises if the transform cannot serve this run."""


def traceable(name: str, function: object) -> Any:
    """Makes a callable fit to be an argument of a compiled function: a plain one is compiled by identity."""
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"{name} must be a function or an instance of a transform, got {function!r}")
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


class _Function(Transform):
    function: Callable[[Array, Any], Array]

    takes_padding = property(lambda self: takes_padding(self.function))

    def __call__(self, logits: Logits, context: Any = None) -> Array:
        return self.function(logits, context)


class _Chain(Transform):
    members: tuple[Transform, ...]

    takes_padding = property(lambda self: all(map(takes_padding, self.members)))
    fewest_tokens = property(lambda self: jnp.array([0, *(member.fewest_tokens for member in self.members)]).max())

    def __call__(self, logits: Logits, context: Any = None) -> Logits:
        for index, member in enumerate(self.members):
            logits = apply(member, logits, _context_of_member(context, index))
        return logits

    def init(self, context: Context) -> Tree:
        return tuple(member.init(context) for member in self.members)

    def update(self, tokens: Int[Array, "batch n"], token_scores: Float[Array, "batch n"], context: Context) -> Tree:
        members = enumerate(self.members)
        return tuple(member.update(tokens, token_scores, _context_of_member(context, i)) for i, member in members)

    def check(self, setup: Setup) -> None:
        for member in self.members:
            member.check(setup)


def _context_of_member(context: Context, index: int) -> Any:
    return context if context is None or context.state is None else context.replace(state=context.state[index])


def chain(*transforms: TransformLike) -> Transform:
    """Applies transforms and plain functions in the order given. `chain()` changes nothing.

    Example:
        ```python
        rules = tx.chain(tx.temperature(0.5), tx.top_k(2))
        assert rules(jnp.array([1.0, 2.0, 3.0])).tolist() == [-jnp.inf, 4.0, 6.0]
        ```
    """
    return _Chain(tuple(as_transform("each argument of chain", transform) for transform in transforms))


def is_identity(transform: Transform) -> bool:
    return isinstance(transform, _Chain) and all(map(is_identity, transform.members))


def as_transform(name: str, transform: "TransformLike | None") -> Transform:
    if transform is None:
        return _Chain(())
    if isinstance(transform, Transform):
        return transform
    if isinstance(transform, list | tuple):
        raise TypeError(f"{name} must be one transform, got a {type(transform).__name__}: use chain(*transforms)")
    if inspect.isfunction(transform) and transform.__module__.startswith("jaxgen.transforms."):
        raise TypeError(f"{name} must be a transform, got the function that makes one: call {transform.__name__}(...)")
    if _takes_ids_first(transform):
        raise TypeError(
            f"{name} takes (input_ids, scores), as a logits processor of transformers does. A transform takes "
            "(logits, context), and finds the ids in context.tokens"
        )
    return _Function(traceable(name, transform))


def _takes_ids_first(function: Any) -> bool:
    try:
        names = [*inspect.signature(function).parameters, "", ""]
    except (TypeError, ValueError):  # It has no signature, or is no function.
        return False
    return names[0] in ("ids", "input_ids") or names[1] in ("logits", "scores")


def apply(transform: Transform, logits: Logits, context: Context | None) -> Logits:
    """Calls a transform that may be the user's, and names it if its result is not logits."""
    if context is not None and len(transform.hidden_layers) and context._layers:
        context = context.replace(hidden=jnp.stack([context._layers[i] for i in transform.hidden_layers], axis=-2))
    try:
        result = transform(logits, context)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            f"the transform {_name(transform)} has a Python `if` or another truth test on an array. It is compiled, "
            "and runs for all rows at once: write jnp.where(condition[..., None], changed_logits, logits)"
        ) from error
    if getattr(result, "shape", None) != logits.shape:
        got = getattr(result, "shape", type(result).__name__)
        raise ValueError(f"the transform {_name(transform)} must return logits of shape {logits.shape}, got {got}")
    if result.dtype == bool:
        raise TypeError(f"the transform {_name(transform)} returned a mask; return jnp.where(mask, logits, -jnp.inf)")
    return result.astype(logits.dtype)


def initial_state(transform: Any, context: Context) -> Tree:
    """Calls `init`, and checks that the state can follow hypotheses."""
    state = transform.init(context)
    rows = context.length.shape
    for leaf in jax.tree.leaves(state):
        if np.shape(leaf)[:2] != rows:
            raise ValueError(f"a rule's state must be arrays whose shape starts with {rows}, got {np.shape(leaf)}")
    return state


def _name(transform: Transform) -> str:
    named = getattr(transform.function, "func", transform.function) if isinstance(transform, _Function) else transform
    return getattr(named, "__name__", type(named).__name__)

"""A model's input, checked on the host."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import ArrayLike

from jaxgen._core.arguments import check_in_vocabulary, is_traced, numpy_for, whole_number
from jaxgen._core.errors import TooLongError
from jaxgen._core.flat import Snapshot
from jaxgen._core.mesh import with_automatic_axes
from jaxgen._core.pytree import PyTree, first
from jaxgen._core.types import Tensor, Tree
from jaxgen._core.warn import warn
from jaxgen._protocols.model import Model
from jaxgen._protocols.sites import check_prompt_count
from jaxgen.decode._request.images import Images
from jaxgen.decode._request.prefix import Prefix, checked_prefix
from jaxgen.decode._request.tokens import Tokens, appended
from jaxgen.strategies._prompts import Prompts
from jaxgen.transforms._context import UNLIMITED


class Inputs(PyTree):
    """The tokens or features that a call gives the model.

    Attributes:
        prompt: The decoder's tokens, after any prefix.
        prefix: With one row, or one for each prompt.
        source: The tokens for an encoder.
        features: For an encoder that reads no tokens, the caller's `source=`.
        images: Those among the tokens of `prompt`.
        scored_images: In place of those, where `score` has made targets of the prompt's tokens.
    """

    prompt: Tokens
    prefix: Prefix | None = None
    source: Tokens | None = None
    features: Tree = None
    images: Images | None = None
    scored_images: Images | None = None

    @property
    def batch(self) -> int:
        return len(self.prompt.ids)

    @property
    def known_lengths(self) -> np.ndarray | None:
        """The tokens in each prompt, those of its prefix included, or `None` if that is traced."""
        if self.prefix is None or (own := self.prompt.known_lengths) is None:
            return self.prompt.known_lengths
        return None if is_traced(self.prefix.lengths) else own + np.asarray(self.prefix.lengths)

    def key_count(self, *, of_source: bool = False) -> int:
        """The length of an attention pattern's axis of keys, over the source or else over the prefix and the prompt."""
        if of_source:
            if self.source is None:
                raise ValueError("with source=, the model's site_shapes must give the number of keys of each pattern")
            return self.source.ids.shape[1]
        if (prefix := self.prefix) is None:
            return self.prompt.ids.shape[1]
        held = prefix.tokens.shape[1] if is_traced(prefix.lengths) else int(np.asarray(prefix.lengths).max())
        return held + self.prompt.ids.shape[1]

    def with_rows(self, rows: int) -> "Inputs":
        """With rows of padding, which have no real token."""
        source = None if self.source is None else self.source.with_rows(rows)
        features = self.features
        if rows > self.batch:
            features = jax.tree.map(lambda leaf: leaf[np.arange(rows) % self.batch], features)
        return self.replace(prompt=self.prompt.with_rows(rows), source=source, features=features)

    def joined(self, model: Model, slots: int) -> tuple[Prompts, Int[Array, " batch"]]:
        """The prompts, each after its prefix and `slots` wide, and how many tokens of each have been fed."""
        xp = numpy_for(self.prompt)
        new, count, valid = self.prompt.packed(model.vocab_size)
        before = xp.zeros((self.batch, 1), np.int32)
        start = fed = xp.zeros_like(count)
        if (prefix := self.prefix) is not None:
            rows = np.arange(self.batch) % len(prefix.lengths)
            fields = prefix.tokens, prefix.lengths, prefix._fed, prefix._valid
            before, start, fed, was_valid = (xp.asarray(field)[rows] for field in fields)
            valid &= was_valid
        limit = UNLIMITED if model.max_positions is None else model.max_positions
        lengths = start + count
        valid &= lengths <= min(limit, slots)
        prompts = Prompts(appended(before, start, new, count, slots), lengths, xp.full_like(lengths, UNLIMITED), valid)
        prompts = prompts.replace(has_vectors=prefix is not None and prefix._has_vectors)
        if self.source is not None:
            source, count, valid = self.source.packed(model.source_vocab_size or model.vocab_size)
            valid &= prompts.valid & (count > 0) & (count <= limit)
            prompts = prompts.replace(source=source, source_mask=first(count, source.shape[1]), valid=valid)
        return prompts, fed


def checked_model(model: object) -> Model:
    return checked_snapshot(model).tree


def checked_snapshot(model: object) -> Snapshot[Model]:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a decode.Model, got {type(model).__name__}; "
            "see jaxgen.load_model and jaxgen.models.from_function"
        )
    if jax.tree_util.all_leaves([model]):
        raise TypeError(f"{type(model).__name__} must be a pytree, such as an nnx.Module or a registered dataclass")
    snapshot = Snapshot(model)
    leaves = with_automatic_axes(snapshot.leaves)
    return snapshot if leaves is snapshot.leaves else Snapshot(snapshot.flat.outline.unflatten(leaves))


@dataclasses.dataclass(frozen=True)
class PromptArguments:
    """The arguments of a call that belong to its prompts, as the caller gave them. `generate` describes each."""

    input_ids: Any = None
    attention_mask: Any = None
    prefix: Any = None
    source: Tree = None
    decoder_input_ids: Any = None
    key: Any = None
    capacity: object = None
    return_prefix: bool = False
    negative_prompt_ids: Any = None
    negative_prompt_attention_mask: Any = None
    images: Any = None


def checked_inputs(
    model: Model, batch: PromptArguments, start: int | None = None, *, may_be_empty: bool = False
) -> Inputs:
    """Checks everything that is known about the input. `start` is an encoder-decoder's start token."""
    input_ids, attention_mask, prefix = batch.input_ids, batch.attention_mask, batch.prefix
    source, decoder_input_ids = batch.source, batch.decoder_input_ids
    if input_ids is None and attention_mask is not None:
        raise ValueError("attention_mask marks the real tokens of input_ids, and input_ids is None")
    if model.is_encoder_decoder:
        if prefix is not None:
            raise ValueError("a prefix is for decoders; an encoder-decoder takes a forced start in decoder_input_ids")
        if batch.images:
            raise ValueError("images is for decoders; an encoder-decoder takes its encoder's input in source")
        return _with_source(model, input_ids, attention_mask, source, decoder_input_ids, start)
    if decoder_input_ids is not None:
        raise ValueError("decoder_input_ids is for encoder-decoders; put a decoder's forced start in input_ids")
    if source is not None:
        raise ValueError("source is for encoder-decoders, and this model is a decoder")

    prefix = None if prefix is None else checked_prefix(model, prefix)
    if prefix is not None and input_ids is None:
        input_ids = np.zeros((len(prefix.lengths), 0), np.int32)
    given = Tokens.parse("input_ids", input_ids, "attention_mask", attention_mask)
    inputs = Inputs(given.require_vocabulary("input_ids", model.vocab_size), prefix)
    inputs = inputs.replace(images=Images.parse(model, batch.images, given))
    if prefix is not None and len(prefix.lengths) not in (1, inputs.batch):
        raise ValueError(
            f"the prefix has {len(prefix.lengths)} rows for {inputs.batch} prompts: pass one row, or one each"
        )
    check_prompt_count(model, inputs.batch)
    if prefix is None:
        _check_own_prefixes(model, inputs.batch)
    if may_be_empty:
        return inputs
    if prefix is None:
        given.require_tokens("input_ids")
    elif (lengths := inputs.known_lengths) is not None and (empty := lengths <= np.asarray(prefix._fed)).any():
        raise ValueError(f"row {empty.argmax()} of input_ids has no real token, and its prefix has none to go on from")
    return inputs


def _check_own_prefixes(model: Model, batch: int) -> None:
    for _, lengths in model.own_prefixes:
        if len(lengths) not in (1, batch):
            raise ValueError(
                f"a prefix given to combine has {len(lengths)} rows, and {batch} prompts run together: pass one "
                "row, or one each. An engine takes one row"
            )


def _with_source(model: Model, input_ids: Any, mask: Any, features: Tree, decoder_input_ids: Any, start: Any) -> Inputs:
    source = None
    if features is None:
        source = Tokens.parse("input_ids", input_ids, "attention_mask", mask).require_tokens("input_ids")
        source.require_vocabulary("input_ids", model.source_vocab_size or model.vocab_size)
        check_positions(model, source.known_lengths, "the source")
        batch = len(source.ids)
    elif input_ids is not None:
        raise ValueError("with source, input_ids must be None; the forced start of the output is decoder_input_ids")
    else:
        features, batch = checked_rows("source", features)
    check_prompt_count(model, batch)

    start = whole_number("decoder_start_token_id", start, 0)
    check_in_vocabulary("decoder_start_token_id", start, model.vocab_size)
    prompt = Tokens.parse("decoder_input_ids", [start] if decoder_input_ids is None else decoder_input_ids)
    prompt.require_tokens("decoder_input_ids").require_vocabulary("decoder_input_ids", model.vocab_size)
    if len(prompt.ids) not in (1, batch):
        raise ValueError(f"decoder_input_ids has {len(prompt.ids)} rows for {batch} sources: pass one, or one each")
    if not is_traced(prompt):
        # Whisper takes earlier text before its start token.
        is_start = ((prompt.ids == start) & prompt.mask)[:, : 1 if features is None else None]
        if (wrong := ~is_start.any(axis=1)).any():
            must = "begin with" if features is None else "hold"
            raise ValueError(f"decoder_input_ids must {must} the start token {start}, got {prompt.ids[wrong, 0][0]}")
    return Inputs(jax.tree.map(lambda rows: rows.repeat(batch // len(rows), axis=0), prompt), None, source, features)


def checked_rows(name: str, source: Tree) -> tuple[Tree, int]:
    """A pytree that has one row per prompt, with arrays that JAX takes, and its number of rows."""
    source = jax.tree.map(lambda leaf: leaf.detach().cpu().numpy() if hasattr(leaf, "detach") else leaf, source)
    shapes: list[tuple[int, ...]] = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(source)]
    if len({shape[:1] for shape in shapes}) != 1 or not all(shape and shape[0] for shape in shapes):
        raise ValueError(f"{name} must be arrays that each have one row per prompt, got shapes {shapes[:8]}")
    return source, shapes[0][0]


def check_positions(model: Model, needed: Any, what: str) -> None:
    """Raises if a row needs more positions than the model's table has, and warns past its trained length."""
    if needed is None:
        return
    for member, lengths in model.own_prefixes:
        if not is_traced(lengths):
            check_positions(member, needed + np.asarray(lengths).max(), f"a prefix given to combine, {what}")
    row, most = np.unravel_index(np.argmax(needed), needed.shape)[0], np.max(needed)
    if model.max_positions is not None and most > model.max_positions:
        raise TooLongError(f"in row {row}, {what} would take {most} positions, and the model has {model.max_positions}")
    if model.trained_positions is not None and most > model.trained_positions:
        message = f"{what} may take {most} positions, past the {model.trained_positions} that the model was trained on"
        warn(message)


def check_rotation(model: Model, prefix: Prefix | None, lengths: np.ndarray | None, budgets: Tensor | int = 0) -> None:
    """Raises where a prefix's keys were rotated for a shorter text. `lengths` are those of the tokens given."""
    if model.rope_switch_length is None or prefix is None or lengths is None or is_traced(prefix.lengths):
        return
    lengths = lengths.reshape(len(lengths), -1).max(axis=1)
    if (passes := outgrows_rotation(model, np.asarray(prefix.lengths), lengths, budgets)).any():
        raise ValueError(
            f"row {passes.argmax()} may pass the {model.rope_switch_length} tokens at which this model changes its "
            "rotation, and its prefix has the old one; pass the whole text, with no prefix"
        )


def outgrows_rotation(model: Model, kept: Any, lengths: Any, budgets: Any = 0) -> Any:
    """For each row, whether keys that were rotated for `kept` tokens would be wrong before its end."""
    if (limit := model.rope_switch_length) is None:
        return lengths < 0
    if model.rope_is_dynamic:  # New tokens leave the earlier ones as they are in transformers too.
        return (lengths > kept) & (lengths > limit)
    return (kept <= limit) & (lengths + budgets > limit)


def checked_capacity(capacity: object, prefix: Prefix | None) -> int | None:
    """The call's capacity, else that of its prefix."""
    if capacity is not None:
        return whole_number("capacity", capacity, 1)
    return None if prefix is None else prefix._capacity


def check_capacity(capacity: int | None, needed: np.ndarray, what: str) -> None:
    if capacity is not None and needed.max() > capacity:
        raise ValueError(f"in row {needed.argmax()}, {what} would take {needed.max()} tokens; capacity is {capacity}")


def checked_negative(
    model: Model, ids: ArrayLike | None, mask: ArrayLike | None, batch: int, is_guided: bool
) -> Tokens | None:
    """The caller's negative prompts, checked, with a row for each prompt."""
    if ids is None:
        if mask is not None:
            raise ValueError("negative_prompt_attention_mask needs negative_prompt_ids")
        return None
    if not is_guided:
        raise ValueError("a negative prompt needs a guidance_scale other than 1 in the generation config")
    name = "negative_prompt_ids"
    negative = Tokens.parse(name, ids, "negative_prompt_attention_mask", mask)
    negative.require_tokens(name).require_vocabulary(name, model.vocab_size)
    if (rows := len(negative.ids)) not in (1, batch):
        raise ValueError(f"{name} has {rows} rows for {batch} prompts: pass one, or one each")
    return Tokens(negative.ids.repeat(batch // rows, axis=0), negative.mask.repeat(batch // rows, axis=0))

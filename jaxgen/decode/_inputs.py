"""A model's input: checked on the host, then read into the cache on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxgen._arguments import check_in_vocabulary, is_traced, whole_number
from jaxgen._mesh import with_automatic_axes
from jaxgen._model import Cache, Model
from jaxgen._pytree import PyTree
from jaxgen._warn import warn
from jaxgen.decode._tokens import Tokens
from jaxgen.strategies._prompts import Prompts
from jaxgen.transforms._context import UNLIMITED, first

_PREFILL_CHUNK = 512


class Inputs(PyTree):
    """The decoder's prompts and, for an encoder-decoder, the source."""

    prompt: Tokens
    source: Tokens | None = None


def checked_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a decode.Model, got {type(model).__name__}; "
            "see jaxgen.load_model and jaxgen.models.from_function"
        )
    if jax.tree_util.all_leaves([model]):
        raise TypeError(f"{type(model).__name__} must be a pytree, such as an nnx.Module or a registered dataclass")
    return with_automatic_axes(model)


def read_inputs(model: Model, input_ids: Any, attention_mask: Any, decoder_input_ids: Any, start: int | None) -> Inputs:
    """Checks everything that is known about the input, and pads it to its compile bucket."""
    given = Tokens.read("input_ids", input_ids, "attention_mask", attention_mask).require_tokens("input_ids")
    if not model.is_encoder_decoder:
        if decoder_input_ids is not None:
            raise ValueError("decoder_input_ids is for encoder-decoders; put a decoder's forced start in input_ids")
        return Inputs(given.require_vocabulary("input_ids", model.vocab_size).padded())

    source = given.require_vocabulary("input_ids", model.source_vocab_size or model.vocab_size).padded()
    check_positions(model, source.known_lengths, "the source")
    start = whole_number("decoder_start_token_id", start, 0)
    check_in_vocabulary("decoder_start_token_id", start, model.vocab_size)
    batch = len(source.ids)
    prompt = Tokens.read("decoder_input_ids", [start] if decoder_input_ids is None else decoder_input_ids)
    prompt.require_tokens("decoder_input_ids").require_vocabulary("decoder_input_ids", model.vocab_size)
    if len(prompt.ids) not in (1, batch):
        raise ValueError(f"decoder_input_ids has {len(prompt.ids)} rows for {batch} sources: pass one, or one each")
    if not is_traced(prompt) and (wrong := prompt.ids[:, 0] != start).any():
        raise ValueError(f"decoder_input_ids must begin with the start token {start}, got {prompt.ids[wrong, 0][0]}")
    prompt = jax.tree.map(lambda rows: rows.repeat(batch // len(rows), axis=0), prompt)
    return Inputs(prompt.padded(1 if prompt.ids.shape[1] == 1 else None), source)


def check_positions(model: Model, needed: Any, what: str) -> None:
    """Raises if a row needs more positions than the model's table has, and warns past its trained length."""
    if needed is None:
        return
    row, most = np.unravel_index(np.argmax(needed), needed.shape)[0], np.max(needed)
    if model.max_positions is not None and most > model.max_positions:
        raise ValueError(f"in row {row}, {what} would take {most} positions, and the model has {model.max_positions}")
    if model.trained_positions is not None and most > model.trained_positions:
        message = f"{what} may take {most} positions, past the {model.trained_positions} that the model was trained on"
        warn(message)


def prefill(model: Model, inputs: Inputs, *, read: bool = True) -> tuple[Prompts, Cache]:
    """Reads all of each prompt but its last token, which is the input of the first step. No logits are computed."""
    tokens, lengths, valid = inputs.prompt.packed(model.vocab_size)
    limit = UNLIMITED if model.max_positions is None else model.max_positions
    prompts = Prompts(tokens, lengths, jnp.full_like(lengths, UNLIMITED), valid & (lengths > 0) & (lengths <= limit))
    encoded = None
    if inputs.source is not None:
        source, count, valid = inputs.source.packed(model.source_vocab_size or model.vocab_size)
        mask = first(count, source.shape[1])
        prompts = prompts.replace(
            source=source, source_mask=mask, valid=prompts.valid & valid & (count > 0) & (count <= limit)
        )
        encoded = model.encode(source, mask)
    batch, width = tokens.shape
    cache = model.init_cache(batch, 0 if width == 1 else width, encoded)
    return prompts, _read_in_chunks(model, prompts, cache) if read and width > 1 else cache


def _read_in_chunks(model: Model, prompts: Prompts, cache: Cache) -> Cache:
    batch, width = prompts.tokens.shape
    chunks = -(-width // _PREFILL_CHUNK)
    size = -(-width // chunks)
    tokens = jnp.pad(prompts.tokens, ((0, 0), (0, chunks * size - width)))[:, None]

    def read(cache: Cache, start: Any) -> tuple[Cache, None]:
        chunk = jax.lax.dynamic_slice_in_dim(tokens, start, size, axis=2)
        count = prompts.lengths[:, None] - 1 - start
        return feed(model, chunk, jnp.full(batch, start), first(count, size), cache)[1], None

    return read(cache, 0)[0] if chunks == 1 else jax.lax.scan(read, cache, jnp.arange(chunks) * size)[0]


def feed(
    model: Model,
    tokens: Int[Array, "batch n new"],
    start: Int[Array, " batch"],
    mask: Bool[Array, "batch n new"],
    cache: Cache,
) -> tuple[Array, Cache]:
    """Calls the model on tokens that follow each other from position `start`."""
    positions = jnp.maximum(start, 0)[:, None, None] + jnp.arange(tokens.shape[2])
    return model(tokens, jnp.broadcast_to(positions, tokens.shape).astype(jnp.int32), mask, cache)


def last_prompt_token(prompts: Prompts) -> Int[Array, "batch 1"]:
    return jnp.take_along_axis(prompts.tokens, jnp.maximum(prompts.lengths - 1, 0)[:, None], axis=1)


def logits_of(model: Model, hidden: Array) -> Array:
    logits = model.logits(hidden)
    if logits.shape != (expected := (*hidden.shape[:-1], model.vocab_size)):
        raise ValueError(f"{type(model).__name__}.logits must return shape {expected}, got {logits.shape}")
    return logits.astype(jnp.float32)

"""`activations`: the values inside a model's blocks, for each token of some prompts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from numpy.typing import ArrayLike

from jaxgen._core.buckets import bucket, rung
from jaxgen._core.memory import require_memory
from jaxgen._core.mesh import replicated
from jaxgen._core.programs import Program, is_transformed
from jaxgen._core.pytree import expand_to, pad_rows
from jaxgen._core.types import Tree
from jaxgen._protocols.model import Model
from jaxgen._protocols.sites import Site, checked_site
from jaxgen._protocols.visit import Visit, found_at, visits_for
from jaxgen.decode._prefilling.embeddings import at_positions, given_vectors
from jaxgen.decode._prefilling.feed import chunk_of, images_in, new_cache, padded_prompts, positions_from, source_of
from jaxgen.decode._request.inputs import (
    Inputs,
    PromptArguments,
    check_positions,
    check_rotation,
    checked_inputs,
    checked_model,
)
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.shapes import Demand, choose_shapes


def activations(
    model: Model,
    input_ids: Any = None,
    sites: str | Iterable[str] = "block",
    *,
    layers: Sequence[int] | None = None,
    attention_mask: Any = None,
    prefix: Prefix | None = None,
    embeddings: ArrayLike | None = None,
    decoder_input_ids: ArrayLike | None = None,
    source: Tree = None,
    images: Any = None,
) -> dict[str, Array]:
    """Runs the model on some prompts, and returns values from inside its blocks. It is traceable and differentiable.

    | Site | For one token and block |
    |---|---|
    | `"input"`, `"block"` | `[width]`: the block's input, and its output. The last output is before the final norm. |
    | `"attention"`, `"feed_forward"` | `[width]`: what each adds to the residual stream. |
    | `"heads"` | `[heads, size]`, before the output projection. |
    | `"neurons"` | `[neurons]`, before the down projection. |
    | `"pattern"` | `[heads, keys]`: the attention weights. Key j is the row's j-th real token, a prefix's included. |

    An encoder-decoder also has `"cross_attention"`, `"cross_heads"` and `"cross_pattern"`, and its encoder's sites as
    `"encoder.block"` and so on.

    Args:
        model: From `jaxgen.load_model`, or any model that defines `call_sites` or `call_layers`.
        input_ids: The prompts or sources, as for `generate`.
        sites: One name, or several.
        layers: The indices of the blocks; by default all.
        attention_mask: 1 on the real tokens of `input_ids`, or the real vectors of `embeddings`.
        prefix: What comes before them, as for `generate`. Its own values are not returned.
        embeddings: In place of a decoder's `input_ids`, `[batch, length, width]` vectors, as for `prefill`.
        decoder_input_ids: For an encoder-decoder, its decoder's tokens, as for `generate`; by default the start token.
        source: For an encoder that does not read tokens, as for `generate`.
        images: As for `generate`.

    Returns:
        For each site, a float32 array `[batch, length, layers, ...]`. Position i is token i's own, and is 0 at padding.

    Raises:
        ValueError: A block lacks a site, or the values cannot fit in memory. Under the caller's `jit`, a row with a bad
            token is NaN.

    Example:
        ```python
        pattern = decode.activations(model, [[464, 3139, 286]], "pattern", layers=[0, 5])["pattern"]
        assert pattern.shape == (1, 3, 2, 12, 3)
        ```
    """
    model = checked_model(model)
    asked = _checked_sites(model, sites, layers)
    if embeddings is not None and model.is_encoder_decoder:
        raise ValueError("embeddings is for decoders, and this model is an encoder-decoder")
    input_ids, vectors = given_vectors(model, input_ids, embeddings)
    batch = PromptArguments(input_ids, attention_mask, prefix, source, decoder_input_ids, images=images)
    inputs = checked_inputs(model, batch, model.decoder_start_token_id, may_be_empty=True)
    if not inputs.prompt.ids.shape[1]:
        raise ValueError("there is nothing to read: pass input_ids or embeddings")
    check_positions(model, inputs.known_lengths, "input_ids")
    check_rotation(model, inputs.prefix, inputs.known_lengths)
    keys = {name: _key_count(site, inputs) for name, site in asked.items() if site.is_pattern}
    masks = {name: _mask_of(site, inputs) for name, site in asked.items()}
    _require_room(asked, keys, masks, inputs.batch)

    values, skipped, valid = _read(model, inputs, vectors, asked, keys)
    return {
        name: _in_callers_order(values.pop(name), masks[name], skipped, valid, keys=keys.get(name)) for name in asked
    }


def _checked_sites(model: Model, sites: object, layers: object) -> dict[str, Site]:
    names = list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    if not names:
        raise ValueError("sites must name at least one site, such as 'heads'")
    layers = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else layers
    return {str(name): checked_site(model, "activations", name, layers) for name in names}


def _key_count(site: Site, inputs: Inputs) -> int:
    return site.shapes[0][-1] or inputs.key_count(of_source=site.in_encoder or site.name == "cross_pattern")


def _mask_of(site: Site, inputs: Inputs) -> Array | None:
    """Where the caller's real tokens are. An encoder that reads no tokens has no padding."""
    tokens = inputs.source if site.in_encoder else inputs.prompt
    return None if tokens is None else tokens.mask


def _require_room(asked: Mapping[str, Site], keys: Mapping[str, int], masks: Mapping[str, Any], batch: int) -> None:
    size = 0
    for name, site in asked.items():
        length = keys.get(name, 1) if masks[name] is None else masks[name].shape[1]
        size += 4 * batch * length * math.prod(each or keys[name] for each in site.stacked_shape("activations"))
    require_memory(size, f"activations of {', '.join(asked)}, with {size / 2**30:,.1f} GiB of values,")


def _read(
    model: Model, inputs: Inputs, vectors: Array | None, asked: Mapping[str, Site], keys: Mapping[str, int]
) -> tuple[dict[str, list[Array]], Int[Array, " batch"], Bool[Array, " batch"]]:
    """Each site's value in each of its layers; how many tokens of a prefix each row starts with; and which are valid.

    This is not one program. Under `vmap` or `grad` too, a built-in model then compiles one block for all its layers.
    """
    # The tokens that a prefix's cache lacks go into the same pass. Its padding is small, since `vmap` multiplies it.
    unfed = 0 if inputs.prefix is None else inputs.prefix._most_unfed
    width = min(rounded(unfed + inputs.prompt.ids.shape[1]) for rounded in (rung, bucket))
    source = None if inputs.source is None else inputs.source.padded()
    inputs = inputs.replace(prompt=inputs.prompt.padded(width - unfed), source=source)
    shapes = choose_shapes(model, inputs, Demand("score", is_traced=True))
    prompts, fed = padded_prompts(model, inputs, shapes)
    own = inputs.prompt.with_rows(shapes.rows).mask
    skipped = prompts.lengths - own.sum(axis=1, dtype=np.int32) - fed

    encoder, decoder = (_visits(asked, keys, in_encoder) for in_encoder in (True, False))
    encoded = model.encode_sites(*source_of(inputs, prompts), encoder) if encoder else None
    if decoder:
        tokens, mask = chunk_of(prompts.tokens, fed, prompts.lengths, width)
        if vectors is not None:
            vectors, is_vector = at_positions(pad_rows(vectors, shapes.rows), own, skipped, width)
            tokens = jnp.where(is_vector[:, None, :, None], vectors[:, None], model.embeddings_for(tokens))
        if (images := images_in(model, inputs, prompts)) is not None:
            tokens = images.mixed(tokens, fed)
        cache = new_cache(model, inputs, shapes, prompts, prompts.lengths, encoded)
        # Under `vmap` or `grad`, a block's new cache cannot take over the memory of its old one.
        call = model.call_sites if is_transformed() else model.call_sites_compiled
        call(tokens, positions_from(model, fed, mask), mask, cache, decoder)
    values = {
        name: [found_at(encoder if site.in_encoder else decoder, site.name, layer) for layer in site.layers]
        for name, site in asked.items()
    }
    return values, skipped[: inputs.batch], prompts.valid[: inputs.batch]


def _visits(asked: Mapping[str, Site], keys: Mapping[str, int], in_encoder: bool) -> list[Visit]:
    """The visits of one stack; none if nothing is asked of it."""
    own = {name: site for name, site in asked.items() if site.in_encoder == in_encoder}
    rounded = {site.name: bucket(keys[name]) for name, site in own.items() if site.is_pattern}
    blocks = max((site.blocks for site in own.values()), default=0)
    return visits_for(blocks, {site.name: site.layers for site in own.values()}, rounded)


@Program
def _in_callers_order(
    values: list[Array], mask: Array | None, skipped: Array, valid: Array, *, keys: int | None
) -> Array:
    """Stacks the layers, and puts each token back where it stood among the caller's padding."""
    stacked = jnp.stack([value[: len(valid), 0, ..., :keys] for value in values], axis=2).astype(jnp.float32)
    stacked = jnp.where(expand_to(valid, stacked.ndim), stacked, jnp.nan)
    if mask is not None:
        placed = stacked[np.arange(len(mask))[:, None], skipped[:, None] + jnp.maximum(mask.cumsum(axis=1) - 1, 0)]
        stacked = jnp.where(expand_to(mask, stacked.ndim), placed, 0)
    return replicated(stacked)

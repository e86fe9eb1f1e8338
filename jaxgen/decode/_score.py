"""Teacher-forced scoring."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgen._arguments import is_traced, numpy_for
from jaxgen._mesh import replicated
from jaxgen._model import Model
from jaxgen._programs import Program, is_tracing
from jaxgen._pytree import expand_to, first, where_rows
from jaxgen._warn import warn
from jaxgen.decode import _sizes
from jaxgen.decode._inputs import Inputs, check_positions, checked_model, read_inputs
from jaxgen.decode._memory import require_memory
from jaxgen.decode._per_token import per_token
from jaxgen.decode._plan import Plan
from jaxgen.decode._planning import make_plan
from jaxgen.decode._prefix import Prefix
from jaxgen.decode._reader import fed_when_read, fork, padded_prompts, positions_from, read_prompts
from jaxgen.decode._results import perplexity, trim
from jaxgen.decode._scores import Scores
from jaxgen.decode._tokens import IGNORED_LABEL, Tokens
from jaxgen.strategies._prompts import Prompts
from jaxgen.transforms._base import Setup, TransformLike, is_identity
from jaxgen.transforms._context import UNLIMITED


def score(
    model: Model,
    input_ids: Any = None,
    targets: Any = None,
    *,
    attention_mask: Any = None,
    target_mask: Any = None,
    transform: "TransformLike | None" = None,
    decoder_input_ids: Any = None,
    top_logprobs: int | None = None,
    return_logits: Literal["raw", "processed"] | None = None,
    prefix: Prefix | None = None,
    source: Any = None,
    score_mask: Any = None,
    eos_token_id: int | Iterable[int] | None = None,
    generation_config: Any = None,
) -> Scores:
    """Scores given continuations of the prompts. It is traceable and differentiable.

    Args:
        model: From `jaxgen.load_model`, or any `Model`.
        input_ids: The prompts or sources, as for `generate`.
        targets: `[batch, length]`, `[batch, n, length]` or ragged lists; n candidates share one pass over their prompt.
            For an encoder-decoder they are labels, with no start token. -100 is padding. Without targets a decoder
            scores `input_ids` itself, whose first real token has no score unless a prefix comes before it.
        attention_mask: 1 on the real tokens of `input_ids`.
        target_mask: 1 on the real tokens of `targets`.
        transform: Applied as in `generate`, and then renormalised, to give `token_scores`.
        decoder_input_ids: For an encoder-decoder: a start of the output that is not scored, as for `generate`.
        top_logprobs: Also return this many of the likeliest tokens at each position.
        return_logits: Also return the whole distribution at each position, before or after the transform.
        prefix: What comes before `input_ids`, as for `generate`. Gradients flow through it to `prefill`.
        source: For an encoder that does not read tokens, as for `generate`.
        score_mask: 0 on targets that are read but not scored, such as a tool's output.
        eos_token_id: The end ids that the transforms see, as for `generate`.
        generation_config: As for `generate`. With a run's settings, `token_scores` are those of that run.

    Raises:
        ValueError: An argument has a bad value. Under the caller's `jit`, a row with a bad value scores NaN instead.
        TypeError: An argument has a bad type.

    Example:
        ```python
        scores = decode.score(model, [[464, 3139, 286, 4881, 318]], [[[6342], [3576]]])  # " Paris" or " London"
        print(scores.total_logprob)
        ```
    """
    model = checked_model(model)
    settings = {"transform": transform, "eos_token_id": eos_token_id, "generation_config": generation_config}
    plan = make_plan(model, top_logprobs=top_logprobs, return_logits=return_logits, **settings).replace(draft=None)
    given = {"prefix": prefix, "source": source, "decoder_input_ids": decoder_input_ids}
    inputs = read_inputs(
        model, input_ids, attention_mask=attention_mask, **given, start=plan.limits.decoder_start_token_id
    )
    batch, lengths = inputs.batch, inputs.known_lengths
    if targets is None:
        if model.is_encoder_decoder:
            raise ValueError("an encoder-decoder needs targets: input_ids is its source")
        if target_mask is not None:
            raise ValueError("target_mask needs targets; to mask input_ids, pass attention_mask")
        check_positions(model, lengths, "input_ids")
        inputs, scored = _split_first_token(inputs)
    else:
        scored = _read_targets(targets, target_mask, batch, model.vocab_size)
        if (counts := scored.known_lengths) is not None:
            # A target's last token is only predicted, so it takes no position.
            needed = counts + (0 if lengths is None else expand_to(lengths, counts.ndim) - 1)
            check_positions(model, needed, "the prompt and its target")
    wanted = scored.replace(mask=scored.mask & _read_score_mask(score_mask, scored))
    size = scored.ids.size * plan.recording.bytes_per_position(model.vocab_size)
    require_memory(size, f"return_logits or top_logprobs for {scored.ids.size:,} positions")
    ends = tuple(plan.eos_token_ids.tolist())
    plan.transform.check(Setup(model.vocab_size, ends, batch, None if targets is None else lengths))

    limits = plan.limits.new_tokens(batch)[0], np.int32(min(plan.limits.max_length or UNLIMITED, UNLIMITED))
    steps, (scored, wanted) = scored.ids.shape[-1], (scored.padded(), wanted.padded())
    slots, forks = scored.ids.shape[-1], scored.ids.ndim == 3 and scored.ids.shape[1] > 1
    traced = (lengths := inputs.known_lengths) is None or is_tracing() or is_traced(model, plan, inputs, scored, wanted)
    rows = batch
    if _sizes.takes_filler(model, plan):
        rows = _sizes.rows_on_mesh(model, batch if traced else _sizes.padded_rows(model, inputs, False))
    scored, wanted = scored.with_rows(rows), wanted.with_rows(rows)
    if traced or lengths is None:
        inputs = _sizes.bucketed(inputs)
        sizes = _sizes.traced_sizes(inputs, rows, 0 if forks else slots - 1, shares=batch > 1)
    else:
        needed, least = int(lengths.max()) + (0 if forks else slots - 1), _sizes.LEAST_SLOTS * 2
        sizes = _sizes.sizes_from_python(model, inputs, rows, needed, least, shares=batch > 1)
        if lengths.max() == 1 and inputs.prefix is None:
            sizes = dataclasses.replace(sizes, slots=needed)
    sizes, run = dataclasses.replace(sizes, forks=forks), _score_traced if traced else _score
    return trim(run(model, plan.for_device, inputs, scored, wanted.mask, limits, sizes=sizes), batch, steps)


def _split_first_token(inputs: Inputs) -> tuple[Inputs, Tokens]:
    """Makes targets of the tokens, but for a first one that nothing comes before: that is the prompt."""
    xp = numpy_for(inputs)
    ids, mask = inputs.prompt.ids, inputs.prompt.mask
    if not ids.shape[1]:
        raise ValueError("there is nothing to score: pass input_ids or targets")
    leads = mask & (numpy_for(mask).cumsum(mask, axis=1) == 1)
    if inputs.prefix is not None:
        leads &= (xp.asarray(inputs.prefix.lengths) == 0)[:, None]
    prompt = Tokens((ids * leads).sum(axis=1, keepdims=True), leads.any(axis=1, keepdims=True))
    return inputs.replace(prompt=prompt), Tokens(ids, mask & ~leads)


def _read_targets(targets: Any, mask: Any, batch: int, vocab_size: int) -> Tokens:
    read = Tokens.read("targets", targets, "target_mask", mask, ranks=(2, 3))
    if len(read.ids) != batch:
        raise ValueError(
            f"targets has {len(read.ids)} rows for {batch} prompts; for n candidates each, pass [batch, n, length]"
        )
    real = (read.ids != IGNORED_LABEL) & read.mask
    if not is_traced(real):
        between = (real.cumsum(axis=-1) > 0) & (real[..., ::-1].cumsum(axis=-1)[..., ::-1] > 0)
        if (between & read.mask & ~real).any():
            warn(
                f"targets holds {IGNORED_LABEL} between real tokens, which takes those places out of the context; "
                "to read tokens without scoring them, keep their ids and pass score_mask"
            )
    return read.replace(mask=real).require_vocabulary("targets", vocab_size)


def _read_score_mask(score_mask: Any, targets: Tokens) -> Any:
    if score_mask is None:
        return True
    marks = Tokens.read("score_mask", jax.tree.map(_as_integers, score_mask), ranks=(2, 3)).ids
    if marks.shape != targets.ids.shape:
        raise ValueError(f"score_mask must have the shape of the targets, {targets.ids.shape}; got {marks.shape}")
    if not is_traced(marks) and not np.isin(marks, (0, 1)).all():
        raise ValueError(f"score_mask must hold only 0 and 1, got {marks[~np.isin(marks, (0, 1))][0]}")
    return marks != 0


def _as_integers(marks: Any) -> Any:
    return numpy_for(marks).asarray(marks) + 0


def _score(
    model: Model, plan: Plan, inputs: Inputs, targets: Tokens, wanted: Array, limits: Any, *, sizes: _sizes.Sizes
) -> Scores:
    candidates = targets if targets.ids.ndim == 3 else jax.tree.map(lambda rows: rows[:, None], targets)
    tokens, lengths, valid = candidates.packed(model.vocab_size)
    _, width, slots = tokens.shape
    prompts, fed = padded_prompts(model, inputs, sizes)
    cache = read_prompts(model, inputs, sizes, prompts, fed, lengths.max(axis=1))
    fed = fed_when_read(prompts.lengths, fed)
    xp = numpy_for(fed)
    valid &= (prompts.valid & (prompts.lengths > fed))[:, None]
    if model.max_positions is not None:
        valid &= prompts.lengths[:, None] + lengths - 1 <= model.max_positions
    if sizes.forks:
        cache = fork(cache, width=width, slots=slots, reorders=False)
    last = xp.broadcast_to(prompts.last_token[..., None], (*lengths.shape, 1))
    before, mask = xp.concatenate([last, tokens[..., :-1]], axis=-1), first(lengths, slots)
    hidden, _ = model._read(before, positions_from(model, fed, mask), mask, cache, hidden=True)
    prompts = prompts.replace(budgets=xp.minimum(limits[0], limits[1] - prompts.lengths))
    # Without a transform, the prompts' width has no say in what is compiled.
    return _scores(
        model, plan, None if is_identity(plan.transform) else prompts, hidden, tokens, targets.mask, wanted, valid
    )


_score_traced = Program(_score)


@Program
def _scores(
    model: Model,
    plan: Plan,
    prompts: Prompts | None,
    hidden: Array,
    tokens: Array,
    real: Array,
    wanted: Array,
    valid: Array,
) -> Scores:
    fields = per_token(model, hidden, tokens, prompts, plan)
    # Back to where each token stood among the caller's padding.
    place = jnp.maximum(jnp.cumsum(real.reshape(tokens.shape), axis=-1) - 1, 0)
    fields = jax.tree.map(lambda field: jax.vmap(jax.vmap(lambda row, at: row[at]))(field, place), fields)
    for name in ("logprobs", "token_scores"):
        fields[name] = jnp.where(valid[..., None], fields[name], jnp.nan)
    mask = wanted.reshape(tokens.shape)
    fields = where_rows(mask, fields, jax.tree.map(jnp.zeros_like, fields))
    is_greedy = valid & ~fields.pop("is_beaten").any(axis=-1)
    total = jnp.where(valid, fields["logprobs"].sum(axis=-1), jnp.nan)
    average = perplexity(total, mask.sum(axis=-1))
    scores = Scores(**fields, mask=mask, total_logprob=total, perplexity=average, is_greedy=is_greedy)
    return replicated(scores if real.ndim == 3 else jax.tree.map(lambda field: field[:, 0], scores))

"""Teacher-forced scoring."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool
from numpy.typing import ArrayLike

from jaxgen._core.arguments import is_traced, numpy_for
from jaxgen._core.memory import require_memory
from jaxgen._core.mesh import replicated
from jaxgen._core.programs import Program
from jaxgen._core.pytree import expand_to, pad_rows, where_rows
from jaxgen._core.types import Tree
from jaxgen._core.warn import warn
from jaxgen._protocols.model import Model
from jaxgen.decode._decoding.results import perplexity, resized, with_key_counts
from jaxgen.decode._request.inputs import (
    Inputs,
    PromptArguments,
    check_positions,
    check_rotation,
    checked_inputs,
    checked_model,
)
from jaxgen.decode._request.keys import checked_keys, keys_per_prompt
from jaxgen.decode._request.plan import Plan, make_plan
from jaxgen.decode._request.prefix import Prefix
from jaxgen.decode._request.tokens import IGNORED_LABEL, Tokens
from jaxgen.decode._scoring.per_token import per_token
from jaxgen.decode._scoring.reference import Reference, checked_reference
from jaxgen.decode._scoring.results import Scores
from jaxgen.decode._scoring.teacher_forcing import TargetStates, teacher_force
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
    decoder_input_ids: ArrayLike | None = None,
    top_logprobs: int | None = None,
    return_logits: Literal["raw", "processed"] | None = None,
    prefix: Prefix | None = None,
    source: Tree = None,
    score_mask: Any = None,
    eos_token_id: int | Iterable[int] | None = None,
    generation_config: Any = None,
    entropy: bool = False,
    reference: Model | None = None,
    return_hidden: bool | Sequence[int] | None = None,
    sampled: bool = False,
    return_attention: bool | Sequence[int] | None = None,
    key: Array | None = None,
    images: Any = None,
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
        score_mask: Shaped like the targets, with 0 on those that are fed but not scored, such as a tool's output.
        eos_token_id: The end ids that the transforms see, as for `generate`.
        generation_config: As for `generate`. With a run's settings, `token_scores` are those of that run.
        entropy: Also return the entropy at each position, after the transform.
        reference: Another model of the same tokens. Also returns its log-probabilities, and the exact KL divergence
            of `model` from it at each position. No gradient reaches it.
        return_hidden: Also return hidden states, as for `generate`.
        sampled: The targets were sampled under this transform, so a truncation such as `top_p` keeps them even if
            rounding has moved its cut. Bans and constraints still give `-inf`.
        return_attention: Also return attention weights, as for `generate`.
        key: For a transform that uses `Context.key`. With a run's key, candidate n gets the keys of its sample n.
        images: Those of `input_ids`, as for `generate`. To leave their tokens unscored, pass `score_mask`.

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
    reference = None if reference is None else checked_reference(reference, model)
    for name, switch in (("entropy", entropy), ("sampled", sampled)):
        if not isinstance(switch, bool):
            raise TypeError(f"{name} must be True or False, got {switch!r}")
    settings = {"transform": transform, "eos_token_id": eos_token_id, "generation_config": generation_config}
    outputs = {"top_logprobs": top_logprobs, "return_logits": return_logits, "return_hidden": return_hidden}
    plan = make_plan(model, return_attention=return_attention, **outputs, **settings).replace(draft=None)
    if plan.guidance_scale is not None:
        raise ValueError("score does not take guidance_scale: set it to 1, or score a model from models.combine")
    given = PromptArguments(input_ids, attention_mask, prefix, source, decoder_input_ids, images=images)
    inputs = checked_inputs(model, given, plan.limits.decoder_start_token_id)
    batch, lengths = inputs.batch, inputs.known_lengths
    if targets is None:
        if model.is_encoder_decoder:
            raise ValueError("an encoder-decoder needs targets: input_ids is its source")
        if target_mask is not None:
            raise ValueError("target_mask needs targets; to mask input_ids, pass attention_mask")
        needed, what = lengths, "input_ids"
        inputs, scored = _split_first_token(inputs)
    else:
        scored, what = _parse_targets(targets, target_mask, batch, model.vocab_size), "the prompt and its target"
        if (needed := scored.known_lengths) is not None:
            # A target's last token is only predicted, so it takes no position.
            needed = needed + (0 if lengths is None else expand_to(lengths, needed.ndim) - 1)
    check_positions(model, needed, what)
    check_rotation(model, inputs.prefix, needed)
    if reference is not None:
        check_positions(reference, needed, f"for the reference, {what}")
    wanted = scored
    if score_mask is not None:
        name, ids = ("input_ids", input_ids) if targets is None else ("targets", targets)
        wanted = scored.replace(mask=scored.mask & Tokens.parse(name, ids, "score_mask", score_mask, (2, 3)).mask)
    key_counts = plan.layers.key_counts(inputs, scored.ids.shape[-1] - 1)
    plan, keys = plan.with_keys(key_counts), None if key is None else checked_keys(key, batch, plan.strategy)
    plan.layers.require_room(scored.ids.size, key_counts, copies=1)
    size = scored.ids.size * plan.recording.bytes_per_position(model.vocab_size)
    require_memory(size, f"return_logits or top_logprobs for {scored.ids.size:,} positions")
    ends = tuple(plan.eos_token_ids.tolist())
    plan.transform.check(Setup(model.vocab_size, ends, batch, None if targets is None else lengths))

    candidates = jax.tree.map(lambda x: x if x.ndim == 3 else x[:, None], scored.padded())
    forced, prompts = teacher_force(model, plan.layers, inputs, candidates, pads_rows=plan.takes_padding(model))
    rows = len(forced.valid)
    scores = _scores(
        model,
        plan.for_device,
        # Without a transform, the prompts' width has no say in what is compiled.
        None if is_identity(plan.transform) else _with_budgets(prompts, plan),
        forced,
        None if reference is None else Reference.of(reference, inputs, candidates, rows),
        candidates.with_rows(rows),
        wanted.padded().with_rows(rows).mask,
        keys if keys is None or keys.ndim == 1 else pad_rows(keys, rows),
        entropy=entropy,
        sampled=sampled,
    )
    return with_key_counts(resized(scores, batch, scored.ids.shape[-1]), key_counts)


def _split_first_token(inputs: Inputs) -> tuple[Inputs, Tokens]:
    """Makes targets of the tokens, but for a first one that nothing comes before: that is the prompt."""
    xp = numpy_for(inputs)
    ids, mask = inputs.prompt.ids, inputs.prompt.mask
    if not ids.shape[1]:
        raise ValueError("there is nothing to score: pass input_ids or targets")
    leads = mask & (numpy_for(mask).cumsum(mask, axis=1) == 1)
    if inputs.prefix is not None:
        leads &= (xp.asarray(inputs.prefix.lengths) <= xp.asarray(inputs.prefix._fed))[:, None]
    prompt = Tokens((ids * leads).sum(axis=1, keepdims=True), leads.any(axis=1, keepdims=True))
    return inputs.replace(prompt=prompt, images=None, scored_images=inputs.images), Tokens(ids, mask & ~leads)


def _parse_targets(targets: ArrayLike, mask: ArrayLike | None, batch: int, vocab_size: int) -> Tokens:
    given = Tokens.parse("targets", targets, "target_mask", mask, ranks=(2, 3))
    if len(given.ids) != batch:
        raise ValueError(
            f"targets has {len(given.ids)} rows for {batch} prompts; for n candidates each, pass [batch, n, length]"
        )
    real = (given.ids != IGNORED_LABEL) & given.mask
    if not is_traced(real):
        between = (real.cumsum(axis=-1) > 0) & (real[..., ::-1].cumsum(axis=-1)[..., ::-1] > 0)
        if (between & given.mask & ~real).any():
            warn(
                f"targets holds {IGNORED_LABEL} between real tokens, which takes those places out of the context; "
                "to feed tokens without scoring them, keep their ids and pass score_mask"
            )
    return given.replace(mask=real).require_vocabulary("targets", vocab_size)


def _with_budgets(prompts: Prompts, plan: Plan) -> Prompts:
    """With those that a generation config gives, by which a transform may force the last token."""
    room = min(plan.limits.max_length or UNLIMITED, UNLIMITED) - prompts.lengths
    return prompts.replace(budgets=numpy_for(room).minimum(plan.limits.new_tokens(1), room))


@Program
def _scores(
    model: Model,
    plan: Plan,
    prompts: Prompts | None,
    forced: TargetStates,
    reference: Reference | None,
    targets: Tokens,
    wanted: Bool[Array, "*rows slots"],
    keys: Array | None,
    *,
    entropy: bool,
    sampled: bool,
) -> Scores:
    tokens = targets.packed(model.vocab_size)[0]
    if prompts is not None and keys is not None:
        prompts = prompts.replace(keys=keys_per_prompt(keys, len(tokens)))
    fields = per_token(model, forced, tokens, prompts, plan, reference, entropy, sampled)
    valid = forced.valid if reference is None else forced.valid & reference.forced.valid
    for name in ("logprobs", "token_scores", "entropy", "reference_logprobs", "kl"):
        if name in fields:
            fields[name] = jnp.where(valid[..., None], fields[name], jnp.nan)
    # Back to where each token stood among the caller's padding.
    place = jnp.maximum(jnp.cumsum(targets.mask, axis=-1) - 1, 0)
    fields = jax.tree.map(lambda field: jax.vmap(jax.vmap(lambda row, at: row[at]))(field, place), fields)
    mask = wanted.reshape(tokens.shape)
    fields = where_rows(mask, fields, jax.tree.map(jnp.zeros_like, fields))
    is_greedy = valid & ~fields.pop("is_beaten").any(axis=-1)
    total = jnp.where(valid, fields["logprobs"].sum(axis=-1), jnp.nan)
    average = perplexity(total, mask.sum(axis=-1))
    scores = Scores(**fields, mask=mask, total_logprob=total, perplexity=average, is_greedy=is_greedy)
    return replicated(scores if wanted.ndim == 3 else jax.tree.map(lambda field: field[:, 0], scores))

"""Turns the fields of a generation config into a strategy and a chain, as transformers does."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax

from jaxgen import transforms as tx
from jaxgen._core.arguments import whole_number
from jaxgen._core.warn import warn
from jaxgen.config._fields import DEFAULTS
from jaxgen.strategies._base import Strategy
from jaxgen.strategies._beam import Beam
from jaxgen.strategies._diverse_beam import DiverseBeam
from jaxgen.strategies._greedy import Greedy, GreedyCopies
from jaxgen.strategies._sample import Sample
from jaxgen.transforms._forced import beside_forced
from jaxgen.transforms._truncation import PLess, Temperature, TopK, Truncation

_Fields = Mapping[str, Any]

_OFF = {"top_k": [0], "epsilon_cutoff": [0, 1], "eta_cutoff": [0, 1]}
"""The values that turn a rule off in transformers, where that is not just the default."""


def build_strategy(fields: _Fields) -> Strategy:
    beams = whole_number("num_beams", fields["num_beams"], 1)
    groups = whole_number("num_beam_groups", fields["num_beam_groups"], 1)
    results = whole_number("num_return_sequences", fields["num_return_sequences"], 1)
    ranking = results, fields["length_penalty"], fields["early_stopping"]
    if beams > 1 and groups > 1:
        if fields["do_sample"]:
            raise ValueError(f"num_beam_groups={groups} cannot be combined with do_sample=True")
        return DiverseBeam(beams, groups, fields["diversity_penalty"], *ranking)
    if beams > 1:
        return Beam(beams, *ranking, do_sample=fields["do_sample"])
    if fields["do_sample"]:
        return Sample(results)
    if results > 1:
        warn(
            f"num_return_sequences={results} with greedy search gives copies of one result; set do_sample or num_beams"
        )
        return GreedyCopies(results)
    return Greedy()


def build_chain(fields: _Fields, strategy: Strategy, own: tx.Transform, end_ids: int) -> tx.Transform:
    """The config's penalties, then the caller's own transform, then the config's temperature and truncation."""
    penalties = _penalties(fields)
    # A beam must be left one token to go on with, even if every end id is kept too.
    truncations = _truncations(max(2, end_ids + 1) if strategy.sums_logits else 1) if strategy.samples else {}
    last = {"renormalize_logits": lambda _: tx.renormalize()}
    own = beside_forced(own, first=fields["forced_bos_token_id"] is not None, last=bool(fields["forced_eos_token_id"]))
    return tx.chain(*_members(fields, penalties), own, *_members(fields, truncations), *_members(fields, last))


def warn_of_unused(given: _Fields, strategy: Strategy, chosen_by_config: bool) -> None:
    """One warning for all the settings that the caller changed from their defaults and that the strategy ignores."""
    unused = [] if strategy.samples else list(_truncations(1))
    if chosen_by_config and not isinstance(strategy, DiverseBeam):
        unused += ["num_beam_groups", "diversity_penalty"]
        unused += [] if isinstance(strategy, Beam) else ["length_penalty", "early_stopping"]
    if ignored := [f"{name}={given[name]!r}" for name in unused if given.get(name, DEFAULTS[name]) != DEFAULTS[name]]:
        advice = "check do_sample and num_beams" if chosen_by_config else "it does not sample"
        warn(f"{type(strategy).__name__} ignores {', '.join(ignored)}; {advice}")


def warn_of_unused_truncations(own: tx.Transform, strategy: Strategy) -> None:
    """For a strategy that the caller has left to the config."""

    def is_for_sampling(part: object) -> bool:
        return isinstance(part, Temperature | TopK | PLess | Truncation)

    parts = [part for part in jax.tree.leaves(own, is_leaf=is_for_sampling) if is_for_sampling(part)]
    if parts and isinstance(strategy, Greedy):
        names = ", ".join(dict.fromkeys(type(part).__name__ for part in parts))
        warn(f"greedy search takes the likeliest token whatever {names} does in the transform; set do_sample=True")


def _penalties(fields: _Fields) -> dict[str, Callable[[Any], tx.Transform]]:
    forces_first = fields["forced_bos_token_id"] is not None
    minimum = (
        {"min_length": tx.min_length} if fields["min_new_tokens"] is None else {"min_new_tokens": tx.min_new_tokens}
    )
    return {
        "sequence_bias": tx.sequence_bias,
        "encoder_repetition_penalty": tx.source_repetition_penalty,
        "repetition_penalty": tx.repetition_penalty,
        "presence_penalty": tx.presence_penalty,
        "frequency_penalty": tx.frequency_penalty,
        "dry": lambda arguments: tx.dry(**arguments),
        "no_repeat_ngram_size": tx.no_repeat_ngram,
        "encoder_no_repeat_ngram_size": tx.source_no_repeat_ngram,
        "bad_words_ids": tx.bad_words,
        **minimum,
        "forced_bos_token_id": tx.force_first,
        "forced_eos_token_id": tx.force_last,
        "remove_invalid_values": lambda _: tx.remove_invalid(),
        "exponential_decay_length_penalty": tx.exponential_length_decay,
        "suppress_tokens": tx.suppress_tokens,
        "begin_suppress_tokens": lambda ids: tx.suppress_at_start(ids).replace(after_forced_first=forces_first),
    }


def _truncations(keep: int) -> dict[str, Callable[[Any], tx.Transform]]:
    keeping: dict[str, Callable[..., tx.Transform]] = {
        "top_k": tx.top_k,
        "top_p": tx.top_p,
        "min_p": tx.min_p,
        "typical_p": tx.typical,
        "epsilon_cutoff": tx.epsilon,
        "eta_cutoff": tx.eta,
    }
    rules = {name: partial(rule, min_tokens_to_keep=keep) for name, rule in keeping.items()}
    # These two measure the whole distribution, so they come before any other cut.
    whole: dict[str, Any] = {
        "top_n_sigma": partial(tx.top_n_sigma, min_tokens_to_keep=keep),
        "p_less": lambda _: tx.p_less(keep),
    }
    return {"temperature": tx.temperature, **whole, "top_h": tx.top_h, **rules, "xtc": lambda given: tx.xtc(**given)}


def _members(fields: _Fields, makers: Mapping[str, Callable[[Any], tx.Transform]]) -> list[tx.Transform]:
    members = []
    for name, make in makers.items():
        if fields[name] not in _OFF.get(name, [DEFAULTS[name]]):
            try:
                members.append(make(fields[name]))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} in the generation config: {error}") from None
    return members

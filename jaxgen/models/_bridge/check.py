"""Compares a bridged model with the PyTorch model that it was recorded from."""

import inspect
from typing import Any

import jax
import numpy as np
import torch

from jaxgen._core.programs import Program
from jaxgen.models._bridge.model import BridgedModel
from jaxgen.models._bridge.recording import InFloat32, twin

_TOLERANCE = 3e-4
"""As a share of the largest logit."""

_SHORT, _LONG, _STEPS = 5, 12, 4
_LONGEST_WINDOW = 1024
"""To pass a longer one would take a large model minutes. Every window's mask has been compared with PyTorch's."""


def ordinary_tokens(model: Any) -> np.ndarray:
    """The ids that the config gives no role. A model may treat those, such as an image's, in a way of its own."""
    configs = model.config, model.config.get_text_config(decoder=True)
    fields = [value for config in configs for name, value in vars(config).items() if "token_i" in name]
    special = [each for each in jax.tree.leaves(fields) if isinstance(each, int)]
    return np.setdiff1d(np.arange(configs[1].vocab_size), special).astype(np.int32)


def check(bridged: BridgedModel, model: Any, windows: list[int]) -> None:
    """Feeds two padded prompts and then a few tokens through the cache. PyTorch reads each whole text at once.

    Both compute in float32, so the tolerance is as tight for half-precision weights.
    """
    long = max([_LONG, *(window + 2 for window in windows if window <= _LONGEST_WINDOW)])
    long = min(long, (bridged.max_positions or long + _STEPS) - _STEPS)
    if long < 2:
        raise NotImplementedError(f"it has only {bridged.max_positions} positions, too few to check it")
    lengths = np.array([long, min(_SHORT, long - 1)], np.int32)
    texts = np.random.default_rng(0).choice(ordinary_tokens(model), (2, long + _STEPS))
    with jax.default_matmul_precision("highest"):
        ours = _cached(bridged.replace(dtype="float32"), texts, lengths)
    reference = twin(model, "eager", "eager")
    theirs = np.stack([_whole(reference, text[: length + _STEPS]) for text, length in zip(texts, lengths, strict=True)])
    if np.isnan(theirs).any():
        raise NotImplementedError("its logits hold NaN in PyTorch")
    possible = theirs > np.finfo(np.float16).min  # A model may rule tokens out with a huge negative number.
    error, allowed = np.abs(ours[possible] - theirs[possible]).max(), _TOLERANCE * np.abs(theirs[possible]).max()
    if not error <= allowed or not np.allclose(ours[~possible], theirs[~possible], rtol=_TOLERANCE):
        raise NotImplementedError(f"its logits differ from PyTorch's by {error:.3g}, and {allowed:.3g} is allowed")


def _cached(model: Any, texts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The logits of each prompt's last token and of the steps."""
    rows, positions = np.arange(2), np.tile(np.arange(lengths.max(), dtype=np.int32), (2, 1, 1))
    cache, mask = _empty(model, slots=texts.shape[1]), positions < lengths[:, None, None]
    hidden, cache = model.call_compiled(texts[:, None, : lengths.max()], positions, mask, cache, hidden=True)
    states = [np.asarray(hidden)[rows, 0, lengths - 1]]
    for at in lengths + np.arange(_STEPS, dtype=np.int32)[:, None]:
        step = (x[:, None, None] for x in (texts[rows, at], at, np.ones(2, bool)))
        hidden, cache = model.call_compiled(*step, cache, hidden=True)
        states.append(np.asarray(hidden)[:, 0, 0])
    return np.asarray(_logits(model, np.stack(states, axis=1)))


def _whole(model: Any, text: np.ndarray) -> np.ndarray:
    last = {"logits_to_keep": _STEPS + 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    with torch.no_grad(), InFloat32():
        logits = model(input_ids=torch.tensor(text[None], device=model.device).long(), use_cache=False, **last).logits
    return logits[0, -_STEPS - 1 :].float().cpu().numpy()


@Program
def _empty(model: BridgedModel, *, slots: int) -> Any:
    return model.init_cache(2, slots)


_logits = Program(BridgedModel.logits)

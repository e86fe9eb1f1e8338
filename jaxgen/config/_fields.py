"""Every field of transformers' `GenerationConfig`, and what becomes of it."""

import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any


def _plain(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: object) -> float:
    if isinstance(value := _plain(value), bool) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise TypeError("a number")
    return float(value)


def _whole(value: object) -> int:
    if isinstance(value := _plain(value), float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError("a whole number")
    return value


def _flag(value: object) -> bool:
    if not isinstance(value := _plain(value), bool):
        raise TypeError("true or false")
    return value


def _early_stopping(value: object) -> bool | str:
    if not isinstance(value := _plain(value), bool) and value != "never":
        raise TypeError('true, false or "never"')
    return value


def _described(description: str, parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def described(value: object) -> Any:
        try:
            return parse(_plain(value))
        except (TypeError, ValueError):
            raise TypeError(description) from None

    return described


def _list(value: object) -> list[Any]:
    if not isinstance(value := _plain(value), list | tuple | set | range):
        raise TypeError
    return list(value)


def _id_list(value: object) -> list[int]:
    return [_whole(item) for item in _list(value)]


def _biases(value: object) -> list[list[Any]]:
    pairs = [(_key(ids), bias) for ids, bias in value.items()] if isinstance(value, Mapping) else _list(value)
    return [[_id_list(ids), _number(bias)] for ids, bias in pairs]


def _key(ids: object) -> Any:
    """`save_pretrained` writes the key `(4,)` as `"(4,)"`."""
    return json.loads(f"[{ids.strip('()[], ')}]") if isinstance(ids, str) else ids


def _decay(value: object) -> tuple[int, float]:
    start, factor = _list(value)
    return _whole(start), _number(factor)


def _strings(value: Any) -> list[str]:
    if not all(isinstance(item, str) for item in ([value] if isinstance(value, str) else _list(value))):
        raise TypeError
    return [value] if isinstance(value, str) else list(value)


def _or_off(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a rule that has no neutral value. `None` cannot turn it off, since that only leaves a field unset."""
    return lambda value: value if value is False else parse(value)


_ids = _described(
    "an id or a list of ids", lambda value: _id_list([value] if isinstance(value, numbers.Real) else value)
)


def _arguments(*names: str, least: int) -> Callable[[Any], dict[str, Any]]:
    """Parses a transform's arguments: the first alone, a list, or a dict by name."""

    def parse(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            listed = [value] if isinstance(value, numbers.Real) else _list(value)
            value = dict(zip(names[: len(listed)], listed, strict=True))
        if not set(names[:least]) <= value.keys() <= set(names):
            raise TypeError
        return {name: _list(item) if name == "breakers" else _plain(item) for name, item in value.items()}

    return _or_off(_described(f"[{', '.join(names)}], or an object with those keys", parse))


OWN: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "presence_penalty": (_number, 0.0),
    "frequency_penalty": (_number, 0.0),
    "dry": (_arguments("multiplier", "base", "allowed_length", "breakers", least=1), None),
    "top_n_sigma": (_or_off(_number), None),
    "p_less": (_flag, False),
    "xtc": (_arguments("probability", "threshold", least=2), None),
}
"""Fields that transformers lacks. Since it would not apply them, they count only in the caller's own config."""

SUPPORTED: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "max_new_tokens": (_whole, None),
    "max_length": (_whole, None),
    "min_new_tokens": (_whole, None),
    "min_length": (_whole, 0),
    "stop_strings": (_described("a string or a list of strings", _strings), []),
    "do_sample": (_flag, False),
    "num_beams": (_whole, 1),
    "num_return_sequences": (_whole, 1),
    "length_penalty": (_number, 1.0),
    "early_stopping": (_early_stopping, False),
    "num_beam_groups": (_whole, 1),
    "diversity_penalty": (_number, 0.0),
    "temperature": (_number, 1.0),
    "top_h": (_or_off(_number), None),
    "top_k": (_whole, 50),
    "top_p": (_number, 1.0),
    "min_p": (_number, 0.0),
    "typical_p": (_number, 1.0),
    "epsilon_cutoff": (_number, 0.0),
    "eta_cutoff": (_number, 0.0),
    "guidance_scale": (_or_off(_number), 1.0),
    "sequence_bias": (_described("a list of [[id, ...], bias]", _biases), []),
    "repetition_penalty": (_number, 1.0),
    "encoder_repetition_penalty": (_number, 1.0),
    "no_repeat_ngram_size": (_whole, 0),
    "encoder_no_repeat_ngram_size": (_whole, 0),
    "bad_words_ids": (_described("a list of lists of ids", lambda value: list(map(_id_list, _list(value)))), []),
    "forced_bos_token_id": (_or_off(_whole), None),
    "forced_eos_token_id": (_or_off(_ids), []),
    "remove_invalid_values": (_flag, False),
    "exponential_decay_length_penalty": (_or_off(_described("a pair [start, factor]", _decay)), None),
    "suppress_tokens": (_ids, []),
    "begin_suppress_tokens": (_ids, []),
    "renormalize_logits": (_flag, False),
    "output_scores": (_flag, False),
    "output_logits": (_flag, False),
    "output_hidden_states": (_flag, False),
    "output_attentions": (_flag, False),
    "bos_token_id": (_whole, None),
    "eos_token_id": (_ids, None),
    "pad_token_id": (_whole, None),
    "decoder_start_token_id": (_whole, None),
    "prompt_lookup_num_tokens": (_whole, None),
    "max_matching_ngram_size": (_whole, None),
    **OWN,
}
"""For each field: the parser, which raises a `TypeError` that says what is allowed, and transformers' default."""

IGNORED = frozenset(
    {
        "assistant_confidence_threshold",
        "assistant_early_exit",
        "assistant_lookbehind",
        "cache_config",
        "compile_config",
        "continuous_batching_config",
        "disable_compile",
        "low_memory",
        "max_cache_len",
        "num_assistant_tokens",
        "num_assistant_tokens_schedule",
        "prefill_chunk_size",
        "return_dict_in_generate",
        "return_legacy_cache",
        "speculation_type",
        "target_lookbehind",
        "transformers_version",
        "use_cache",
        "use_mtp",
    }
)
"""Fields that change how transformers computes, and not what. A name that starts with `_` is ignored too."""

WHISPER = frozenset(
    {"alignment_heads", "is_multilingual", "lang_to_id", "language", "max_initial_timestamp_index"}
    | {"no_timestamps_token_id", "prev_sot_token_id", "return_timestamps", "task", "task_to_id"}
)
"""What Whisper's checkpoints say about their tokens, from which a caller makes `decoder_input_ids`."""

WHISPER_PROMPT = ("language", "return_timestamps", "task")
"""The fields among them that would choose its tokens in transformers."""

REFUSED: dict[str, Callable[[Any], bool]] = {
    "assistant_ensemble_weight": lambda value: True,
    "cache_implementation": lambda value: value == "quantized",
    "constraints": bool,
    "dola_layers": bool,
    "force_words_ids": bool,
    "forced_decoder_ids": bool,
    "is_assistant": bool,
    "max_time": lambda value: True,
    "penalty_alpha": bool,
    "token_healing": bool,
    "watermarking_config": lambda value: True,
}
"""Features that jaxgen lacks, each with the test of whether a value turns it on."""

KNOWN = SUPPORTED.keys() | IGNORED | REFUSED.keys()
DEFAULTS = {name: default for name, (_, default) in SUPPORTED.items()}
LENGTHS = ("max_new_tokens", "max_length")
RIVALS = (LENGTHS, ("min_new_tokens", "min_length"))
"""Pairs of fields that say one thing in two ways, so that a config which sets either one replaces both."""

"""Runs prompts that share a task's `generation_kwargs` through the pipeline's machinery."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from jaxgen._core.warn import warn
from jaxgen._protocols.model import Model
from jaxgen.text._call import Call
from jaxgen.text._running import complete
from jaxgen.text._tokens.tokenizer import Tokenizer


def generate_texts(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Mapping[int, list[int]],
    settings: dict[str, Any],
    *,
    context: int,
    batch_size: int,
    think_end: str | int | None,
) -> Iterator[tuple[int, str]]:
    """Takes prompts by their index among the requests, and yields each index with its text."""
    config = dict(normalize_gen_kwargs(settings))
    stops = [stop for stop in handle_stop_sequences(config.pop("until"), tokenizer.wrapped.eos_token) if stop]
    new, total = config.pop("max_gen_toks"), config.get("max_length")
    if not config["do_sample"]:
        config.pop("temperature", None)

    room = context if model.is_encoder_decoder else context - new
    if room < 1:
        raise ValueError(f"max_gen_toks ({new}) leaves no room for a prompt in the model's max_length ({context})")
    if cut := sum(len(ids) > room for ids in prompts.values()):
        warn(f"{cut} of {len(prompts)} prompts are cut to their last {room} tokens")
    kept = {index: ids[-room:] for index, ids in prompts.items()}
    if total is None:
        config["max_new_tokens"] = new  # Each task brings its own budget. This keeps the checkpoint's length out.

    # The harness's --seed reaches a model only through NumPy's global generator.
    seed = np.random.randint(2**31)
    call = Call(model, tokenizer, config, stop=stops, seed=seed, batch_size=batch_size)
    tasks = [call.task_of_ids(index, ids, _budget(model, len(ids), new, total)) for index, ids in kept.items()]
    for index, (result, *_) in complete(call, tasks):
        if result.finish_reason == "error":
            warn(f"request {index} ended early, because no token was allowed or the logits held NaN")
        yield index, _answer(tokenizer, result.tokens, stops, think_end)


def _answer(tokenizer: Tokenizer, tokens: list[int], stops: list[str], think_end: str | int | None) -> str:
    """The text after any thoughts and before any stop string, as the `hf` model cuts it."""
    if not isinstance(think_end, int):
        return postprocess_generated_text(tokenizer.wrapped.decode(tokens, skip_special_tokens=True), stops, think_end)
    start = max((at + 1 for at, token in enumerate(tokens) if token == think_end), default=0)
    text = tokenizer.wrapped.decode(tokens[start:], skip_special_tokens=True)
    return postprocess_generated_text(text.lstrip(), stops, None)


def _budget(model: Model, length: int, new: int, total: int | None) -> int:
    """How many tokens the `hf` model lets a prompt have when it runs alone.

    It asks transformers for a `max_length` of the prompt's length plus `max_gen_toks`. For an encoder-decoder that
    limits the decoder's side alone, which so gets the source's length on top.
    """
    if total is None:
        total = min(length + new, model.max_positions or length + new)
    return total - (1 if model.is_encoder_decoder else length)

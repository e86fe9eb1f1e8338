"""Scores given text: a continuation of a prompt, or a whole text by a sliding window."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxgen import decode
from jaxgen._arguments import whole_number
from jaxgen._buckets import power_of_two
from jaxgen.text._detokenize import token_texts
from jaxgen.text._inputs import InputRules
from jaxgen.text._prompts import Rendered, require_unicode
from jaxgen.text._results import ScoredText
from jaxgen.text._schedule import progress_bar

_TOKENS_PER_BATCH = 8192


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One row of a call of `decode.score`."""

    input_ids: list[int]
    targets: list[int]

    @property
    def size(self) -> int:
        return len(self.input_ids) + len(self.targets)


@dataclasses.dataclass(frozen=True)
class Passage:
    """A text that is ready to score.

    Attributes:
        passes: Their targets, joined, are the tokens to score.
        token_texts: The text of each of those.
        lead: Text before them that is shown, but has no score.
    """

    passes: list[_Pass]
    token_texts: list[str]
    lead: str = ""


def continuation(rules: InputRules, prompt: Rendered, text: Any) -> Passage:
    """A text to score after a prompt, or as the output for a source."""
    if not isinstance(text, str):
        raise ValueError(f"its continuation must be a string, got {text!r:.60}")
    if not require_unicode(text) and not rules.model.is_encoder_decoder:
        raise ValueError("its continuation is empty, so there is nothing to score")
    if rules.model.is_encoder_decoder:
        input_ids, before = rules.input_ids(prompt), []
        targets = rules.tokenizer.wrapped(text_target=text, verbose=False)["input_ids"]
    else:
        input_ids, targets = _split(rules, prompt, text)
        rules.require_known(input_ids)
        before = input_ids
    if not targets:
        raise ValueError(f"its continuation {text!r} has no tokens to score")
    rules.require_known(targets)
    length = max(len(before), 1) + len(targets)
    # The last token is only predicted, so it takes no position.
    rules.require_room(length - 1, f"with its continuation it has {length} tokens")
    return Passage([_Pass(input_ids, targets)], token_texts(rules.tokenizer, targets, before))


def _split(rules: InputRules, prompt: Rendered, text: str) -> tuple[list[int], list[int]]:
    """Tokenises prompt and continuation as one text, and cuts it where it parts from the prompt's own tokens."""
    # Tokenizers join a space to the word after it. A template's last white space is not the continuation's, though.
    stem = prompt.text.rstrip() if prompt.is_continued else prompt.text
    alone, joint = (dataclasses.replace(prompt, text=t).encode(rules.tokenizer) for t in (stem, prompt.text + text))
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(alone, joint, strict=False)))
    why = "it merges with its continuation into one token" if alone else "it is empty"
    return joint[:shared] or rules.start(why), joint[shared:]


def windows(rules: InputRules, window: Any, stride: Any) -> tuple[int | None, int | None]:
    """The checked size of the window and of its steps. `None` where the model has no limit."""
    if rules.model.is_encoder_decoder:
        raise ValueError("an encoder-decoder scores a text only given its source: pass prompts and continuations")
    window = rules.context if window is None else whole_number("window", window, 2)
    if window is None:
        if stride is not None:
            raise ValueError("stride needs a window, and this model states no context: pass window too")
        return None, None
    rules.require_room(window, f"window is {window}")
    stride = window // 2 if stride is None else whole_number("stride", stride, 1)
    if stride > window:
        raise ValueError(f"stride ({stride}) must be at most the window ({window}), or tokens would be passed over")
    # Each window must begin with a token that the last one scored, for its own first token has no score.
    return window, min(stride, window - 1)


def whole_text(rules: InputRules, text: Rendered, window: int | None, stride: int | None) -> Passage:
    """A text whose tokens, but for the first, are each scored once, in the first window that holds them."""
    ids = text.encode(rules.tokenizer)
    if len(ids) < 2:
        raise ValueError(
            f"it has {'one token' if ids else 'no tokens'}, and a text's first token has no score; "
            "score it as the continuation of a prompt, which may be empty"
        )
    rules.require_known(ids)
    passes, start, scored = [], 0, 1
    while scored < len(ids):
        end = start + (window or len(ids))
        passes.append(_Pass(ids[start:scored], ids[scored:end]))
        start, scored = start + (stride or 0), end
    if ids[:1] == rules.tokenizer.prefix:
        return Passage(passes, token_texts(rules.tokenizer, ids[1:], ()))
    first, *rest = token_texts(rules.tokenizer, ids, ())
    return Passage(passes, rest, first)


def score(model: decode.Model, passages: Sequence[Passage], batch_size: int, progress: bool) -> list[ScoredText]:
    passes = [one for passage in passages for one in passage.passes]
    scores: dict[int, tuple[list[float], bool]] = {}
    with progress_bar(progress, sum(len(one.targets) for one in passes), "token") as bar:
        for places in _batches(passes, batch_size):
            batch = [passes[place] for place in places]
            result = jax.device_get(
                decode.score(model, [one.input_ids for one in batch], [one.targets for one in batch])
            )
            for row, (place, one) in enumerate(zip(places, batch, strict=True)):
                scores[place] = result.logprobs[row, : len(one.targets)].tolist(), bool(result.is_greedy[row])
            bar.update(int(result.mask.sum()))

    in_order = (scores[place] for place in range(len(passes)))
    return [_scored(passage, list(itertools.islice(in_order, len(passage.passes)))) for passage in passages]


def _batches(passes: Sequence[_Pass], batch_size: int) -> Iterator[list[int]]:
    """The places of passes of about the same size; fewer of them at a time where they are long."""
    order = sorted(range(len(passes)), key=lambda place: -passes[place].size)
    start = 0
    while start < len(order):
        rows = max(1, min(batch_size, _TOKENS_PER_BATCH // power_of_two(passes[order[start]].size)))
        yield order[start : start + rows]
        start += rows


def _scored(passage: Passage, scores: list[tuple[list[float], bool]]) -> ScoredText:
    return ScoredText(
        text=passage.lead + "".join(passage.token_texts),
        tokens=[token for one in passage.passes for token in one.targets],
        token_texts=passage.token_texts,
        logprobs=[logprob for logprobs, _ in scores for logprob in logprobs],
        is_greedy=all(is_greedy for _, is_greedy in scores),
    )

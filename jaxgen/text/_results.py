"""What a pipeline returns."""

import base64
import dataclasses
import datetime
import html
import io
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

Span = tuple[int, int]
Ending = Literal["stop", "length", "error", "pruned"]

ARRAYS = ("logits", "hidden", "attention", "cross_attention")
_TOP = ("top_tokens", "top_texts", "top_logprobs")
_PER_TOKEN = ("tokens", "token_texts", "logprobs", "token_scores", *ARRAYS, *_TOP)


class Result:
    def to_dict(self) -> dict[str, Any]:
        """The fields as values that JSON can hold. A number that is not finite becomes `None`."""
        return plain(vars(self))


@dataclasses.dataclass(frozen=True)
class GeneratedText(Result):
    """One result. In a notebook it shows its tokens, shaded by probability.

    Attributes:
        text: The new text, up to any stop string; with `include_prompt`, after the prompt.
        score: The sum of `token_scores`; for beams, the score that the search ranked it by.
        finished: Whether it ended by itself, with an end token or a stop string.
        finish_reason: `"stop"`; `"length"` if the budget ran out, or made a constraint end the text early; `"pruned"`
            by `prune_when`; or `"error"` if no token was allowed or the logits held NaN.
        tokens: The new ids, up to and including the one that ended the text.
        token_texts: Each token's part of `text`. It is empty for an end token and inside a stop string. A character
            that spans tokens belongs to the last of them.
        spans: Each token's `(start, end)` in `text`.
        logprobs: The model's own log-probability of each token.
        token_scores: Each token's score after transforms.
        total_logprob: The sum of `logprobs`.
        perplexity: `exp(-total_logprob / len(tokens))`; 1 with no tokens.
        logits: `[tokens, vocab]`, if the config sets `output_logits` (raw) or `output_scores` (processed).
        top_tokens: With `top_logprobs=k`, the model's k likeliest ids at each token's place.
        top_texts: The text that each of those would have had there.
        top_logprobs: Their log-probabilities, before any transform.
        cached_tokens: How many of the prompt's tokens were not prefilled for it, because a session had kept them or
            another prompt of the call starts with them.
        hidden: `[tokens, layers, width]`, if the config sets `output_hidden_states`.
        attention: `[tokens, layers, heads, keys]`, if the config sets `output_attentions`.
        cross_attention: The same for an encoder-decoder's attention to its source.
        message: For a chat, the answer as a message to append: `role`, `content`, and `reasoning_content` and
            `tool_calls` if it has some. If the chat's last message was continued, this is all of it, and replaces it.
        stop_string: The stop string that ended it, if one did.
        prompt_tokens: The ids that the model was given.
    """

    text: str
    score: float
    finished: bool = dataclasses.field(init=False)
    finish_reason: Ending
    tokens: list[int]
    token_texts: list[str]
    spans: list[Span] = dataclasses.field(init=False)
    logprobs: list[float]
    token_scores: list[float]
    total_logprob: float = dataclasses.field(init=False)
    perplexity: float = dataclasses.field(init=False)
    logits: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    top_tokens: list[list[int]] | None = dataclasses.field(default=None, repr=False)
    top_texts: list[list[str]] | None = dataclasses.field(default=None, repr=False)
    top_logprobs: list[list[float]] | None = dataclasses.field(default=None, repr=False)
    cached_tokens: int = dataclasses.field(default=0, compare=False)
    hidden: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    attention: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    cross_attention: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    message: dict[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    stop_string: str | None = dataclasses.field(default=None, compare=False)
    prompt_tokens: list[int] = dataclasses.field(default_factory=list, compare=False, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(_derived(self), finished=self.finish_reason == "stop")

    def truncate(self, min_probability: float) -> "GeneratedText":
        """Cuts the result before the first token whose probability is under `min_probability`.

        A result that was cut has the `finish_reason` `"length"` and no `message`, and its `score` is the sum of the
        `token_scores` left.
        """
        if not 0 <= min_probability <= 1:
            raise ValueError(f"min_probability must be a probability, from 0 to 1; got {min_probability!r}")
        kept = next((at for at, logprob in enumerate(self.logprobs) if math.exp(logprob) < min_probability), None)
        if kept is None:
            return self
        cut = {name: field[:kept] for name in _PER_TOKEN if (field := getattr(self, name)) is not None}
        text, score = self.text[: self.spans[kept][0]], math.fsum(self.token_scores[:kept])
        return dataclasses.replace(
            self, text=text, score=score, finish_reason="length", message=None, stop_string=None, **cut
        )

    def _repr_html_(self) -> str:
        return shaded(_lead(self), self.token_texts, self.logprobs)


@dataclasses.dataclass(frozen=True)
class ScoredText(Result):
    """A given text and its scores. In a notebook it shows its tokens, shaded by probability.

    Attributes:
        text: What was scored, as its tokens spell it. A text with no prompt begins with a token that has no score.
        tokens: The ids that were scored.
        token_texts: Each one's part of `text`.
        spans: Each one's `(start, end)` in `text`.
        logprobs: The model's log-probability of each.
        total_logprob: Their sum.
        perplexity: `exp(-total_logprob / len(tokens))`.
        is_greedy: Whether every token is the model's likeliest.
        top_tokens: As in `GeneratedText`.
        top_texts: As in `GeneratedText`.
        top_logprobs: As in `GeneratedText`.
        ranks: With `top_logprobs`, each token's place among the model's likeliest, from 1.
    """

    text: str
    tokens: list[int]
    token_texts: list[str]
    spans: list[Span] = dataclasses.field(init=False)
    logprobs: list[float]
    total_logprob: float = dataclasses.field(init=False)
    perplexity: float = dataclasses.field(init=False)
    is_greedy: bool
    top_tokens: list[list[int]] | None = dataclasses.field(default=None, repr=False)
    top_texts: list[list[str]] | None = dataclasses.field(default=None, repr=False)
    top_logprobs: list[list[float]] | None = dataclasses.field(default=None, repr=False)
    ranks: list[int] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(_derived(self))

    def _repr_html_(self) -> str:
        return shaded(_lead(self), self.token_texts, self.logprobs)


@dataclasses.dataclass(frozen=True)
class TextChunk(Result):
    """The next part of one result of a stream. A result's chunks, joined, give its text and its tokens.

    Attributes:
        text: The new text. Only a result's last chunk may have none.
        prompt_index: Which prompt it is for.
        sequence_index: Which of that prompt's results it belongs to.
        tokens: The ids that make the text; none for the prompt under `include_prompt`.
        token_texts: Each one's part of `text`.
        logprobs: The model's own log-probability of each.
        finish_reason: As in `GeneratedText` in a result's last chunk, and `None` before it.
        top_tokens: As in `GeneratedText`.
        top_texts: As in `GeneratedText`.
        top_logprobs: As in `GeneratedText`.
        delta: For a chat, what it adds to the result's `message`: more `content`, more `reasoning_content`, and whole
            `tool_calls`. It has only the keys that gain something.
    """

    text: str
    prompt_index: int
    sequence_index: int
    tokens: list[int]
    token_texts: list[str]
    logprobs: list[float]
    finish_reason: Ending | None = None
    top_tokens: list[list[int]] | None = dataclasses.field(default=None, repr=False)
    top_texts: list[list[str]] | None = dataclasses.field(default=None, repr=False)
    top_logprobs: list[list[float]] | None = dataclasses.field(default=None, repr=False)
    delta: dict[str, Any] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class PipelineOutput(Result):
    """The results of one call. In a notebook it shows each prompt with its results.

    Attributes:
        created: When the call ended, in UTC.
        prompts: The prompts, in the caller's order.
        generations: For each prompt its results; under beam search, best first.
    """

    created: datetime.datetime
    prompts: list[Any]
    generations: list[list[GeneratedText]]

    def _repr_html_(self) -> str:
        pairs = list(zip(self.prompts, self.generations, strict=True))
        parts = [
            _PROMPT.format(_BLOCK.format(html.escape(_shown(prompt))))
            + "".join(_RESULT.format(_caption(result), result._repr_html_()) for result in results)
            for prompt, results in pairs[:_MOST_SHOWN]
        ]
        more = f"<p>and {len(pairs) - _MOST_SHOWN:,} more prompts</p>" if len(pairs) > _MOST_SHOWN else ""
        return "".join(parts) + more


@dataclasses.dataclass(frozen=True)
class Segment(Result):
    """A stretch of speech.

    Attributes:
        start: In seconds from the start of the sound.
        end: Likewise.
        text: What was said.
        tokens: The model's ids, its timestamps included.
        logprobs: The model's own log-probability of each.
        finish_reason: `"stop"`; or, as for `GeneratedText`, why the rest of its 30 seconds has not been transcribed.
    """

    start: float
    end: float
    text: str
    tokens: list[int] = dataclasses.field(repr=False)
    logprobs: list[float] = dataclasses.field(repr=False)
    finish_reason: Ending = "stop"


@dataclasses.dataclass(frozen=True)
class Transcription(Result):
    """What was said in one sound.

    Attributes:
        text: All of it.
        language: The code that was given or detected, such as `"en"`.
        segments: Its parts, with their times.
    """

    text: str
    language: str
    segments: list[Segment]


def _caption(result: GeneratedText) -> str:
    return f"{len(result.tokens)} tokens, score {result.score:.2f}, {result.finish_reason}"


def _shown(prompt: Any) -> str:
    """A prompt as plain text. Of a long one, the middle is left out."""
    if isinstance(prompt, Mapping):
        prompt = prompt.get("messages", prompt.get("prompt"))
    prompt = getattr(prompt, "messages", prompt)
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        prompt = "\n".join(f"{message['role']}: {_content(message)}" for message in prompt)
    text = str(prompt)
    return text if len(text) <= 2 * _SHOWN_END else f"{text[:_SHOWN_END]} [\u2026] {text[-_SHOWN_END:]}"


def _content(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "[image]") for part in content)
    return text + "".join(f" [{call.get('function', call).get('name')}]" for call in message.get("tool_calls") or ())


def _lead(result: GeneratedText | ScoredText) -> str:
    """The start of the text, which no scored token spells."""
    return result.text.removesuffix("".join(result.token_texts))


def _derived(result: GeneratedText | ScoredText) -> dict[str, Any]:
    edges = itertools.accumulate(map(len, result.token_texts), initial=len(_lead(result)))
    total = math.fsum(result.logprobs)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(-total / max(len(result.tokens), 1)))
    return {"spans": list(itertools.pairwise(edges)), "total_logprob": total, "perplexity": perplexity}


def plain(value: Any) -> Any:
    match value:
        case Result():
            return value.to_dict()
        case float():
            return value if math.isfinite(value) else None
        case str():
            return value
        case np.ndarray():
            return np.where(np.isfinite(value), value, np.array(None)).tolist()
        case datetime.datetime():
            return value.isoformat()
        case Mapping():
            return {name: plain(item) for name, item in value.items()}
        case Sequence():
            return list(map(plain, value))
        case os.PathLike():
            return os.fspath(value)
        case _ if hasattr(value, "getbands"):  # A PIL image.
            value.convert("RGBA" if value.has_transparency_data else "RGB").save(file := io.BytesIO(), "PNG")
            return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return value


# Notebooks typeset whatever stands between dollar signs, unless an element has one of these classes.
_BLOCK = '<div class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap; font-family: monospace">{}</div>'
# The colours are the page's own or translucent, so they suit a light theme and a dark one.
_PROMPT = '<div style="margin-top: 1em; padding: 0.3em 0.5em; background: rgba(128, 128, 128, 0.15)">{}</div>'
_RESULT = '<div style="margin: 0.4em 0 0 1.5em"><small style="opacity: 0.7">{}</small>{}</div>'
_MOST_SHOWN, _SHOWN_END = 50, 500
_TOKEN = '<span title="p = {probability:.3g}" style="background: rgba(255, 110, 0, {doubt:.2f})">{text}</span>'


def shaded(lead: str, token_texts: Sequence[str], logprobs: Sequence[float]) -> str:
    """The less likely a token, the darker its background. Its probability shows under the pointer."""
    tokens = (
        _TOKEN.format(probability=probability, doubt=0.6 * (1 - probability), text=html.escape(text))
        for text, probability in zip(token_texts, map(math.exp, logprobs), strict=True)
    )
    return _BLOCK.format(html.escape(lead) + "".join(tokens))

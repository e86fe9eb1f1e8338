"""Log-probabilities in each of the three forms that clients read."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxgen.server._echo import Echo
from jaxgen.text import GeneratedText, ScoredText, TextChunk

Scored = GeneratedText | ScoredText | TextChunk

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI's API writes.


class _Token(NamedTuple):
    id: int
    text: str
    logprob: float


def for_chat(part: Scored, count: int, pieces: Mapping[int, bytes]) -> dict[str, Any]:
    """`pieces` has each token's own bytes, which differ from its text's where a character spans tokens."""

    def entry(token: _Token) -> dict[str, Any]:
        is_partial = "\ufffd" in token.text + pieces.get(token.id, b"").decode(errors="replace")
        own = pieces[token.id] if is_partial and token.id in pieces else token.text.encode()
        return {"token": token.text, "logprob": token.logprob, "bytes": list(own)}

    content = [{**entry(token), "top_logprobs": list(map(entry, top))} for token, top in _places(part, count)]
    return {"content": content, "refusal": None}


def for_completion(part: Scored | None, count: int, offset: int) -> dict[str, list[Any]]:
    """`offset` is where the part starts in the choice's text."""
    places = [] if part is None else list(_places(part, count))
    texts = [token.text for token, _ in places]
    return {
        "tokens": texts,
        "token_logprobs": [token.logprob for token, _ in places],
        "top_logprobs": [_by_text(token, top) for token, top in places],
        "text_offset": list(itertools.accumulate(map(len, texts), initial=offset))[:-1],
    }


def for_echo(echo: Echo, count: int) -> dict[str, list[Any]]:
    """Nothing predicts a prompt's first token, so it has nulls."""
    first = {"tokens": echo.first_text, "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
    return {name: [first[name], *rest] for name, rest in for_completion(echo.rest, count, len(echo.first_text)).items()}


def for_prompt(echo: Echo, count: int) -> list[dict[int, Any] | None]:
    """vLLM's `prompt_logprobs`."""

    def entries(place: tuple[_Token, list[_Token]], rank: int) -> dict[int, Any]:
        ranked = [(rank, place[0]), *enumerate(place[1], 1)]
        return {one.id: {"logprob": one.logprob, "rank": rank, "decoded_token": one.text} for rank, one in ranked}

    return [None, *(() if echo.rest is None else map(entries, _places(echo.rest, count), echo.rest.ranks or ()))]


def _places(part: Scored, count: int) -> Iterator[tuple[_Token, list[_Token]]]:
    """Each token and the likeliest in its place. Where it is one of them, clients compare the two for equality."""
    for at, token in enumerate(map(_token, part.tokens, part.token_texts, part.logprobs)):
        fields: Any = [
            field[at][:count] if field else () for field in (part.top_tokens, part.top_texts, part.top_logprobs)
        ]
        yield token, [token if other.id == token.id else other for other in map(_token, *fields)]


def _token(id: int, text: str, logprob: float) -> _Token:
    return _Token(id, text, logprob if math.isfinite(logprob) else _IMPOSSIBLE)


def _by_text(token: _Token, top: list[_Token]) -> dict[str, float]:
    """The token itself is always there. Parts of characters all have one text, so ids tell them apart."""
    entries: dict[str, float] = {}
    for other in top:
        is_taken = other is not token and (other.text == token.text or other.text in entries)
        entries[f"token_id:{other.id}" if is_taken else other.text] = other.logprob
    return entries | {token.text: token.logprob}

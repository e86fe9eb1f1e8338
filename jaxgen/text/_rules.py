"""Turns the arguments that are given as text into transforms."""

from collections.abc import Iterable

from jaxgen import transforms as tx
from jaxgen._core.vocabulary import vocabulary_of
from jaxgen.text._tokens.tokenizer import Tokenizer


def string_list(name: str, value: str | Iterable[str]) -> list[str]:
    """One string or several, none of them empty."""
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in values):
        raise TypeError(f"{name} must be a string or a list of strings, got {value!r}")
    if "" in values:
        raise ValueError(f"{name} holds an empty string, which would match everywhere")
    return values


def ban(tokenizer: Tokenizer, bad_words: str | Iterable[str] | None) -> list[tx.Transform]:
    """Bans each word as the tokenizer spells it, both after a space and with none."""
    spellings: dict[tuple[int, ...], None] = {}
    for word in [] if bad_words is None else string_list("bad_words", bad_words):
        for text in (word, f" {word}") if word == word.lstrip() else (word,):
            if not (ids := tokenizer.encode(text)):
                raise ValueError(f"bad_words holds {word!r}, for which the tokenizer has no tokens")
            spellings[tuple(ids)] = None
    return [tx.bad_words(spellings)] if spellings else []


def breaker_ids(tokenizer: Tokenizer, breakers: Iterable[int | str]) -> list[int]:
    """`dry`'s breakers. A string stands for every token that holds it."""
    ids = {one for one in breakers if not isinstance(one, str)}
    for text in string_list("dry's breakers", [one for one in breakers if isinstance(one, str)]):
        pieces = vocabulary_of(tokenizer.wrapped).pieces.items()
        found = [token for token, piece in pieces if text.encode() in piece]
        found += [token for token, special in tokenizer.special.items() if special == text]
        if not found:
            raise ValueError(f"dry's breakers hold {text!r}, which is part of no single token")
        ids.update(found)
    return sorted(ids)

"""Loads a transformers tokenizer, and finds out once how it behaves."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def load_tokenizer(name: str | os.PathLike[str], revision: str | None) -> Any:
    from transformers import AutoTokenizer

    source = str(folder) if (folder := Path(name).expanduser()).is_dir() else str(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        reason = " ".join(str(error).split())
        raise ValueError(f"the tokenizer of {name} could not be loaded: {reason}") from error
    # For a checkpoint with no tokenizer files, transformers makes a tokenizer that has next to no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"the checkpoint {name} has no tokenizer; load one, and use Pipeline(model, tokenizer)")
    return tokenizer


class Tokenizer:
    """A transformers tokenizer, with its habits made explicit.

    Attributes:
        prefix: The special ids that it puts before a text.
        suffix: Those that it puts after.
        special: The text of each special id.
        known: Every id that it has. A model's vocabulary is often larger.
        tidies: Whether its `decode` takes out the space before punctuation.
    """

    def __init__(self, wrapped: Any) -> None:
        if not (hasattr(wrapped, "added_tokens_decoder") and callable(wrapped)):
            raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(wrapped).__name__}")
        self.wrapped = wrapped
        self.known = frozenset(wrapped.get_vocab().values())
        self.special = dict(zip(wrapped.all_special_ids, wrapped.all_special_tokens, strict=True))
        self.special |= {id: token.content for id, token in wrapped.added_tokens_decoder.items() if token.special}

        probe = self.decode(sorted(self.known - self.special.keys())[-8:])
        bare, whole = self.encode(probe), wrapped(probe)["input_ids"]
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        self.prefix: list[int] = whole[:start]
        self.suffix: list[int] = whole[start + len(bare) :]
        self.tidies = bool(wrapped.clean_up_tokenization_spaces) and (
            wrapped.decode(spaced := self.encode("a . b")) != self.decode(spaced)
        )

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone."""
        return self.wrapped(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_from_start(self, text: str) -> list[int]:
        """The ids of the text after the prefix, which a text that was made by a chat template may have already."""
        ids = self.encode(text)
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, with nothing skipped or tidied."""
        return self.wrapped.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

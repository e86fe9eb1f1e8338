"""The language tokens of mBART, mBART-50, M2M100 and NLLB."""

import difflib

from jaxgen.text._tokens.tokenizer import Tokenizer


class Languages:
    """The languages of one call. The wrapped tokenizer's own settings stay as they are, since threads share it.

    Attributes:
        settings: The fields of a generation config that make the model write in the target language.
    """

    def __init__(self, tokenizer: Tokenizer, src_lang: str | None, tgt_lang: str | None) -> None:
        wrapped = tokenizer.wrapped
        self._tokenizer, self._codes = tokenizer, _codes(tokenizer)
        tokenizer.special |= {id: wrapped.convert_ids_to_tokens(id) for id in _built_in_codes(tokenizer).values()}
        self._source = None if src_lang is None else self._id("src_lang", src_lang)
        self._target = None if tgt_lang is None else self._id("tgt_lang", tgt_lang)
        # The first mBART models start from the language, where the later ones write it after their start token.
        self._starts = type(wrapped).__name__.removesuffix("Fast") == "MBartTokenizer"
        field = "decoder_start_token_id" if self._starts else "forced_bos_token_id"
        self.settings = {} if self._target is None else {field: self._target}

    def source(self, text: str) -> list[int]:
        """The ids of an encoder's input."""
        ids = self._tokenizer.encode(text)
        prefix, suffix = (self._marked(end, self._source) for end in (self._tokenizer.prefix, self._tokenizer.suffix))
        return (ids if ids[: len(prefix)] == prefix else prefix + ids) + suffix

    def target(self, text: str) -> tuple[int | None, list[int]]:
        """The token that the decoder starts from, if it is not the model's own, and the ids that it then writes."""
        wrapped = self._tokenizer.wrapped
        if not self._codes:
            return None, wrapped(text_target=text, verbose=False)["input_ids"]
        if (language := self._codes.get(wrapped.tgt_lang) if self._target is None else self._target) is None:
            raise ValueError("this model needs to know the language of its output: pass tgt_lang")
        ids = [*self._tokenizer.encode(text), wrapped.eos_token_id]
        return (language, ids) if self._starts else (None, [language, *ids])

    def _marked(self, ids: list[int], language: int | None) -> list[int]:
        """The tokenizer's prefix or suffix, with `language` in place of its own language token."""
        return [language if language is not None and id in self._codes.values() else id for id in ids]

    def _id(self, name: str, code: str) -> int:
        if not self._codes:
            raise ValueError(f"{name} is for tokenizers with language tokens: those of mBART, M2M100 and NLLB")
        if not isinstance(code, str) or code not in self._codes:
            starting = [known for known in self._codes if known.lower().startswith(str(code).lower()[:2])]
            near = difflib.get_close_matches(str(code), starting or list(self._codes), 5, cutoff=0)
            raise ValueError(f"{name} is {code!r}, which the tokenizer lacks; the nearest codes are {', '.join(near)}")
        return self._codes[code]


def _built_in_codes(tokenizer: Tokenizer) -> dict[str, int]:
    return getattr(tokenizer.wrapped, "lang_code_to_id", {})


def _codes(tokenizer: Tokenizer) -> dict[str, int]:
    """The id of each language. As in transformers, any token that was added to the vocabulary can be one."""
    wrapped = tokenizer.wrapped
    if not hasattr(wrapped, "set_src_lang_special_tokens"):
        return {}
    built_in = _built_in_codes(tokenizer)
    taken = {getattr(wrapped, f"{role}_token_id") for role in ("bos", "eos", "mask", "pad", "unk")}
    taken.update(built_in.values())
    added = {text: id for id, text in tokenizer.special.items()} | wrapped.get_added_vocab()
    return {text: id for text, id in added.items() if id not in taken} | built_in

"""The incremental detokeniser and the stop scanner, against decoding and searching the whole text."""

import copy
import functools

import numpy as np
import pytest
from support.text.spelling import ids, tokenizer

from jaxgen.text._tokens.detokenize import Detokenizer
from jaxgen.text._tokens.tokenizer import Tokenizer
from jaxgen.text._tokens.transcript import Transcript

BROKEN = "\N{REPLACEMENT CHARACTER}"
TEXTS = [
    "plain words, and more",
    "a 😀👩‍👩‍👧 b",
    "汉字没有空格龘靐齉" * 6,
    "é\n\n  tab\tx ",
    "I do n't , it 's ' so ' .",
]


@functools.cache
def wrapped(name):
    return Tokenizer(tokenizer(name))


def pieces_of(name, tokens, after=()):
    """Also checks that a piece never changes once it is settled."""
    detokenizer, settled = Detokenizer(wrapped(name), after), []
    for token in tokens:
        detokenizer.push(token)
        settled += detokenizer.pieces[len(settled) : detokenizer.settled]
    detokenizer.close()
    assert detokenizer.pieces[: len(settled)] == settled
    assert len(detokenizer.pieces) == len(tokens)
    return detokenizer.pieces


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "t5", "small"])
@pytest.mark.parametrize("text", TEXTS)
def test_pieces_spell_what_the_tokenizer_decodes(name, text):
    tokens = ids(name, text)
    joined = "".join(pieces_of(name, tokens))
    assert joined == tokenizer(name).decode(tokens, skip_special_tokens=True)
    assert BROKEN not in joined


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "small"])
def test_a_continuation_goes_on_from_its_prompt_at_any_cut(name):
    tokens, decode = ids(name, "the cat 汉字龘 😀😀 sat  on é"), tokenizer(name).decode
    cuts = [cut for cut in range(len(tokens)) if BROKEN not in decode(tokens[:cut])]
    assert len(cuts) > 8
    for cut in cuts:
        assert decode(tokens[:cut]) + "".join(pieces_of(name, tokens[cut:], tokens[:cut])) == decode(tokens)


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_any_bytes_decode_as_the_tokenizer_has_them(name):
    tok, rng = tokenizer(name), np.random.default_rng(0)
    broken = [token for token in range(0, len(tok) - 1) if token < 30_000 and BROKEN in tok.decode([token])]
    pool = [*broken, *ids(name, "a b"), *[tok.eos_token_id] * 9, *[len(tok) + 5] * 9]
    for length in [*range(1, 12)] * 30 + [200] * 20:
        tokens = rng.choice(pool, length).tolist()
        assert "".join(pieces_of(name, tokens)) == tok.decode(tokens, skip_special_tokens=True), tokens


def test_spaces_are_tidied_as_the_tokenizer_tidies_them():
    tok, rng = tokenizer("t5"), np.random.default_rng(0)
    pool = tok.convert_tokens_to_ids(
        ["▁", "▁", "'", "'", "n", "t", "s", "m", "v", "e", "re", ".", "?", "▁the", "<pad>"]
    )
    tidied = 0
    for _ in range(1500):
        tokens = rng.choice(pool, 9).tolist()
        expected = tok.decode(tokens, skip_special_tokens=True)
        assert "".join(pieces_of("t5", tokens)) == expected, tokens
        tidied += expected != tok.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert tidied > 100, "too few of the cases test anything"


def test_each_token_keeps_its_own_text():
    assert pieces_of("t5", ids("t5", "It is a cat .")) == ["It", " is", " ", "a", " cat", "", "."]
    assert pieces_of("gpt2", ids("gpt2", "a 😀 b")) == ["a", " ", "😀", " b"]


def test_a_text_that_ends_inside_a_character_ends_as_the_tokenizer_decodes_it():
    assert pieces_of("gpt2", [*ids("gpt2", "a 😀")[:-1], 50256]) == ["a", f" {BROKEN}", ""]


@pytest.mark.parametrize(
    "unit", [ids("gpt2", " word"), ids("gpt2", "😀")[-1:], [50256]], ids=["words", "bytes", "special"]
)
def test_the_work_is_linear_in_the_output(unit):
    def tokens_decoded(count):
        counting, sizes = copy.copy(wrapped("gpt2")), []
        counting.decode = lambda tokens: sizes.append(len(tokens) + 1) or wrapped("gpt2").decode(tokens)
        detokenizer = Detokenizer(counting, ids("gpt2", "a long prompt ") * count)
        for token in unit * count:
            detokenizer.push(token)
        return sum(sizes)

    assert tokens_decoded(2000) <= 11 * tokens_decoded(200)


def test_stop_strings_against_a_search_of_each_prefix():
    tok, rng = tokenizer("gpt2"), np.random.default_rng(0)
    pool = tok.convert_tokens_to_ids(["a", "b", "ab", "ba", "aa", "aba", "Ġa", "Ġ"])
    stopped = 0
    for _ in range(600):
        tokens = rng.choice(pool, 8).tolist()
        stops = ["".join(rng.choice(list("aab "), rng.integers(1, 6))) for _ in range(rng.integers(1, 3))]
        prefixes = [tok.decode(tokens[:count]) for count in range(9)]
        count = next((n for n, text in enumerate(prefixes) if any(stop in text for stop in stops)), None)
        text = prefixes[count or 8]
        expected = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]

        transcript = Transcript(Detokenizer(wrapped("gpt2")), stops, ())
        for token in tokens:
            transcript.extend([token], [0.0])
            assert expected.startswith("".join(transcript.texts))
        transcript.close()
        assert ("".join(transcript.texts), transcript.tokens) == (expected, tokens[:count])
        assert (transcript.stopped, len(transcript.texts)) == (count is not None, count or 8)
        stopped += transcript.stopped
    assert 200 < stopped < 550

"""The bytes of each token, against the tokenizer's own decoding."""

import re
from pathlib import Path

import jax
import mistral_common
import pytest
import tokenizers
import transformers
from support.text import families
from support.text.constrained import accepted, babbler, tokenizer, toy_tokenizer, wrap
from tokenizers import decoders

from jaxgen import constraints, decode
from jaxgen._core.vocabulary import vocabulary_of
from jaxgen.models import from_function


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "t5", "fallback"])
def test_every_token_reads_as_the_tokenizer_decodes_it(name):
    words, vocabulary = tokenizer(name), vocabulary_of(tokenizer(name))
    ids, before = sorted(vocabulary.pieces), words.convert_tokens_to_ids("s")
    decode_batch = words.backend_tokenizer.decode_batch
    assert [vocabulary.openings[i].decode(errors="replace") for i in ids] == decode_batch([[i] for i in ids])
    assert ["s" + vocabulary.pieces[i].decode(errors="replace") for i in ids] == decode_batch(
        [[before, i] for i in ids]
    )
    assert set(decode_batch([[before, i] for i in range(len(words)) if i not in vocabulary.pieces])) == {"s"}


def test_sentencepiece_drops_the_space_of_the_first_token_alone():
    words, constraint = tokenizer("fallback"), constraints.regex(tokenizer("fallback"), "yes no| no")
    spellings = [["▁yes", "▁no"], ["y", "e", "s", "▁no"], ["▁", "▁no"], ["▁▁", "no"], ["▁no"], ["▁", "▁yes", "▁no"]]
    targets = [[words.convert_tokens_to_ids([*tokens, "</s>"]) for tokens in spellings]]
    scores = decode.score(babbler("fallback"), [1], targets, transform=constraint).token_scores[0].sum(axis=-1)
    assert [score > -1e9 for score in scores.tolist()] == [True, True, True, True, False, False]


def test_the_name_of_a_special_token_is_not_that_token():
    constraint = constraints.regex(tokenizer("smollm2"), ".*")
    assert accepted(constraint, ["a<|im_start|>", "a<|im_|>"], "smollm2") == ["a<|im_|>"]


def test_tokens_added_later_are_seen():
    words = toy_tokenizer("a")
    constraints.choice(words, ["a"])
    words.add_tokens(["b c"])
    words.add_tokens(["d"], special_tokens=True)
    assert vocabulary_of(words).pieces == {1: b"a", 2: b"b c"}


@pytest.mark.parametrize("decoder", [decoders.WordPiece(), decoders.BPEDecoder(), None])
def test_a_tokenizer_that_writes_between_tokens_is_refused(decoder):
    words = wrap(tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])), decoder)
    with pytest.raises(ValueError, match="need a byte-level BPE or SentencePiece tokenizer"):
        constraints.choice(words, ["a"])


def test_a_name_is_not_a_tokenizer():
    with pytest.raises(TypeError, match="must be a transformers tokenizer, got str"):
        constraints.choice("gpt2", ["a"])


def drawn(words, constraint, vocab_size):
    """What the tokenizer decodes from samples of a model that has no preferences."""
    model = from_function(_indifferent, jax.numpy.zeros(vocab_size), eos_token_id=words.eos_token_id)
    options = {"strategy": decode.Sample(64 if vocab_size < 1000 else 4), "key": jax.random.key(0)}
    out = decode.generate(model, [3], max_new_tokens=12, transform=constraint, **options)
    return words.batch_decode(out.tolist()[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _indifferent(logits, tokens):
    return jax.numpy.broadcast_to(logits, (*tokens.shape, len(logits)))


@pytest.mark.parametrize("family", [*families.DECODERS, *families.ENCODER_DECODERS, *families.TRANSLATORS])
def test_each_family_decodes_its_samples_to_a_match(family):
    words = families.tokenizer(family)
    has_bytes = family in ("bytes", "bart", "llama", "gemma")
    pattern = " ?(Haus|saß)( +[a-z2]{1,3})? ?" + "|[猫😀\n]{2}" * has_bytes
    texts = drawn(words, constraints.regex(words, pattern), families.VOCAB)
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []
    assert len(set(texts)) > 8


def test_marian_cannot_write_the_spaces_that_it_strips():
    with pytest.raises(ValueError, match="cannot spell any text that matches"):
        constraints.regex(families.tokenizer("marian-separate"), " ja|nein ")


def test_mistrals_own_tokenizer():
    words = transformers.MistralCommonBackend(Path(mistral_common.__file__).parent / "data" / "tekken_240718.json")
    texts = drawn(words, constraints.regex(words, "[一-龥]{2} é"), len(words))
    assert [bool(re.fullmatch("[一-龥]{2} é", text)) for text in texts] == [True] * 4

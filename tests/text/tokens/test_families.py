"""Each family of tokenizers, against the tokenizer's own encoding and decoding."""

import copy
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import mistral_common
import numpy as np
import pytest
import transformers
from support import toys
from support.text import families
from support.text.families import DECODERS, ENCODER_DECODERS, TRANSLATORS, VOCAB
from support.text.spelling import as_joined, joined

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.text._tokens.detokenize import Detokenizer
from jaxgen.text._tokens.languages import Languages
from jaxgen.text._tokens.tokenizer import Tokenizer

FAMILIES = DECODERS + ENCODER_DECODERS
BROKEN = "\N{REPLACEMENT CHARACTER}"
CHAT = [{"role": "user", "content": "Say more"}]


class Script(tx.Transform):
    """Makes the model write these tokens, whatever it thinks of them."""

    tokens: jax.Array

    def __call__(self, logits, context):
        return jnp.where(jnp.arange(VOCAB) == self.tokens[context.num_generated][..., None], logits, -jnp.inf)


def writing(pipe, tokens):
    """The arguments under which the pipeline writes the tokens and then ends."""
    padded = [*tokens, *[pipe.tokenizer.eos_token_id] * 32][:32]
    return {"transform": Script(np.array(padded)), "max_new_tokens": 32}


def output_ids(tok):
    return sorted(tok.decoder if isinstance(tok, transformers.MarianTokenizer) else tok.get_vocab().values())


def random_tokens(family, rng, length):
    """Any tokens, with many lone spaces and special tokens. Byte-fallback tokens come as whole characters."""
    tok = families.tokenizer(family)
    pieces = {id: tok.convert_ids_to_tokens(id) for id in output_ids(tok) if id != tok.eos_token_id}
    units = [[id] for id, piece in pieces.items() if not piece.startswith("<0x")]
    units += [[id] for id, piece in pieces.items() if piece in ("▁", "Ġ")] * (len(units) // 4)
    units += [[id] for id in tok.all_special_ids if id in pieces] * 4
    if "<0x0A>" in pieces.values():
        units += [tok.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in c.encode()]) for c in "\n😀龘é"] * 8
    return [id for at in rng.choice(len(units), length) for id in units[at]]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("family", [*FAMILIES, *TRANSLATORS])
def test_random_tokens_decode_as_the_tokenizer_has_them(family, skip):
    tok, rng = families.tokenizer(family), np.random.default_rng(0)
    wrapped = Tokenizer(tok)
    for length in [*range(1, 9)] * 20 + [80] * 3:
        tokens, detokenizer = random_tokens(family, rng, length), Detokenizer(wrapped, skip_special=skip)
        for token in tokens:
            detokenizer.push(token)
        detokenizer.close()
        expected = tok.decode(tokens, skip_special_tokens=skip)
        assert "".join(detokenizer.pieces) == expected, tok.convert_ids_to_tokens(tokens)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_stray_byte_does_not_spoil_the_characters_before_it(family):
    pipe = families.pipeline(family)
    tokens = pipe.tokenizer.convert_tokens_to_ids(["<0xC3>", "<0xA9>", "<0xC3>"])
    assert pipe.tokenizer.decode(tokens) == BROKEN * 3
    assert pipe("the", **writing(pipe, tokens)).generations[0][0].text == f"é{BROKEN}"


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_streams_and_stop_strings_give_the_tokenizers_text(family):
    pipe, rng = families.pipeline(family), np.random.default_rng(1)
    tok, stopped = pipe.tokenizer, 0
    before = tok("the river")["input_ids"] if family in DECODERS else []
    for _ in range(6):
        tokens = random_tokens(family, rng, 7)
        text = tok.decode(before + tokens, skip_special_tokens=True).removeprefix("the river" if before else "")
        for stop in ([], [text[len(text) // 2 :][:2]]):
            call = {"stop": stop, **writing(pipe, tokens)}
            out = pipe("the river", **call)
            assert out.generations[0][0].text == (text.partition(stop[0])[0] if stop else text)
            assert joined(pipe.stream("the river", **call)) == as_joined(out)
            stopped += len(out.generations[0][0].tokens) <= len(tokens)
    assert stopped == 6


@pytest.mark.parametrize("family", ["marian", "marian-separate"])
def test_marian_keeps_spaces_that_are_tokens_of_their_own(family):
    pipe = families.pipeline(family)
    ids = {piece: id for id, piece in pipe.tokenizer.decoder.items()}
    call = writing(pipe, [ids[letter] for letter in "▁das▁Haus▁ist▁2020▁"])
    assert "".join(chunk.text for chunk in pipe.stream("the house", **call)) == "das Haus ist 2020"


def with_template(pipe, template):
    tok = copy.deepcopy(pipe.tokenizer)
    tok.chat_template = template
    return jaxgen.Pipeline(pipe.model, tok, pipe.generation_config)


@pytest.mark.parametrize(("family", "is_chat"), [(f, False) for f in FAMILIES] + [(f, True) for f in DECODERS])
def test_scoring_what_was_written_gives_the_reported_logprobs(family, is_chat):
    pipe, rng = families.pipeline(family), np.random.default_rng(2)
    pipe = with_template(pipe, families.SPACED) if is_chat else pipe
    tok, prompt = pipe.tokenizer, CHAT if is_chat else "the river"
    for _ in range(5):
        text = " ".join(rng.choice(" ".join(families.GERMAN).split(), 3))
        if is_chat:
            whole = tok.apply_chat_template([*CHAT, {"role": "assistant", "content": text}])["input_ids"]
            tokens = whole[len(tok.apply_chat_template(CHAT)["input_ids"]) : -1]
        elif family in DECODERS:
            tokens = tok(f"{prompt} {text}")["input_ids"][len(tok(prompt)["input_ids"]) :]
        else:
            tokens = tok(text_target=text)["input_ids"]
        [[written]] = pipe(prompt, **writing(pipe, tokens)).generations
        [scored] = pipe.score(prompt, written.text)
        assert (written.text.strip(), scored.tokens) == (text, tokens)
        assert scored.logprobs == pytest.approx(written.logprobs[: len(tokens)], abs=1e-4)
        if is_chat:
            assert scored.text == written.text
            assert pipe.score(prompt, text)[0].tokens == tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_constrained_text_matches(family):
    pipe, pattern = families.pipeline(family), "(ja|nein) (das )?Haus [20]{2}"
    out = pipe("the river", regex=pattern, do_sample=True, num_return_sequences=8, seed=0, max_new_tokens=32)
    for result in out.generations[0]:
        assert re.fullmatch(pattern, result.text)
        assert result.text == pipe.tokenizer.decode(result.tokens, skip_special_tokens=True)


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}])
def test_forced_special_tokens_and_a_constraint_make_room_for_each_other(search):
    pipe = families.pipeline("bart", {"forced_bos_token_id": 0, "forced_eos_token_id": 2, **search})
    [[result]] = pipe("the river", choices=["yes", "no"], max_new_tokens=8).generations
    assert (result.tokens[0], result.tokens[-1], result.text in ("yes", "no")) == (0, 2, True)
    [[result]] = pipe("the river", regex="[xq]{4,}", max_new_tokens=6).generations
    assert (result.tokens[0], len(result.text), result.tokens[-1], result.finish_reason) == (
        0,
        4,
        2,
        "stop" if search else "length",
    )
    with pytest.raises(ValueError, match=r"at least 4 new tokens.*and 2 more for the tokens that the config forces"):
        pipe("the river", regex="[xq]{4,}", max_new_tokens=5)


def test_a_forced_token_can_be_turned_off():
    pipe = families.pipeline("bart", {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "max_new_tokens": 32})
    free = families.pipeline("bart")("the river", max_new_tokens=32)
    assert as_joined(pipe("the river", forced_bos_token_id=False, forced_eos_token_id=False)) == as_joined(free)
    assert as_joined(pipe("the river")) != as_joined(free)


def test_a_decoders_prompt_is_never_closed():
    pipe, closing = families.pipeline("llama", {"max_new_tokens": 32}), families.new_tokenizer("llama")
    closing.add_eos_token = True
    assert closing("the river is")["input_ids"][-1] == closing.eos_token_id
    out = jaxgen.Pipeline(pipe.model, closing, pipe.generation_config)("the river is")
    assert out.generations == pipe("the river is").generations


@pytest.mark.parametrize("stride", [3, 8])
def test_every_window_has_the_start_token(stride):
    pipe, text = families.pipeline("llama"), " ".join(families.ENGLISH)
    start, *ids = pipe.tokenizer(text)["input_ids"]
    # A window holds the start token and 7 of the text's. Each of those is scored in the first window that holds it.
    firsts = [max(0, -(-(at - 6) // min(stride, 7))) * min(stride, 7) for at in range(len(ids))]
    contexts = [[start, *ids[first:at]] for at, first in enumerate(firsts)]
    expected = decode.score(pipe.model, contexts, [[token] for token in ids]).total_logprob
    [scored] = pipe.score(text, window=8, stride=stride)
    assert (scored.text, scored.tokens) == (text, ids)
    assert scored.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_tokens_that_are_added_later_are_known():
    pipe = families.pipeline("llama")
    pipe = jaxgen.Pipeline(pipe.model, copy.deepcopy(pipe.tokenizer), pipe.generation_config)
    pipe.tokenizer.add_tokens(["<tool>"], special_tokens=True)
    call = writing(pipe, [len(pipe.tokenizer) - 1])
    assert [pipe("a", skip_special_tokens=skip, **call).generations[0][0].token_texts[0] for skip in (True, False)] == [
        "", "<tool>",
    ]  # fmt: skip


@pytest.mark.parametrize("family", TRANSLATORS)
def test_language_tokens_are_those_of_the_tokenizer(family):
    (source, target), pipe = TRANSLATORS[family], families.pipeline(family)
    theirs, untouched = families.new_tokenizer(family), pipe.tokenizer("a")["input_ids"]
    theirs.src_lang, theirs.tgt_lang = source, target
    ids, labels = (theirs("das Haus", text_target="the house")[name] for name in ("input_ids", "labels"))
    language = labels[-1 if family == "mbart" else 0]
    config = {"decoder_start_token_id" if family == "mbart" else "forced_bos_token_id": language}
    languages = {"src_lang": source, "tgt_lang": target}

    [[result]] = pipe("das Haus", max_new_tokens=32, **languages).generations
    expected = decode.generate(pipe.model, ids, max_new_tokens=32, generation_config=pipe.generation_config | config)
    assert [[result.tokens]] == expected.tolist()
    assert theirs.convert_ids_to_tokens(language) not in result.text

    started = toys.transformer("t5", vocab_size=VOCAB, num_layers=1, decoder_start_token_id=language)
    model, labels = (started, labels[:-1]) if family == "mbart" else (pipe.model, labels)
    [scored] = pipe.score("das Haus", "the house", **languages)
    assert scored.tokens == labels
    assert scored.logprobs == pytest.approx(decode.score(model, [ids], [labels]).logprobs[0].tolist(), abs=1e-4)
    assert pipe.tokenizer("a")["input_ids"] == untouched != theirs("a")["input_ids"]

    with pytest.raises(ValueError, match=f"tgt_lang is '{target[:2]}x'.*nearest codes are.*{target}"):
        pipe("a", tgt_lang=f"{target[:2]}x")


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", ["mbart50", "mbart", "nllb"])
def test_an_added_language_code(family, special):
    tok, known = families.new_tokenizer(family), TRANSLATORS[family][0]
    tok.add_tokens(["tlh_XX"], special_tokens=special)

    def theirs(source):
        tok.src_lang = source
        return tok("das Haus")["input_ids"]

    expected = {source: theirs(source) for source in (known, "tlh_XX")}
    assert expected[known] != expected["tlh_XX"]
    for own, asked in ((known, "tlh_XX"), ("tlh_XX", known)):
        tok.src_lang = own
        assert Languages(Tokenizer(tok), asked, None).source("das Haus") == expected[asked]
    assert list(Languages(Tokenizer(tok), None, "tlh_XX").settings.values()) == [tok.convert_tokens_to_ids("tlh_XX")]


def test_a_language_needs_a_tokenizer_that_has_them():
    with pytest.raises(ValueError, match="src_lang is for tokenizers with language tokens"):
        families.pipeline("marian")("a", src_lang="en")


def test_mistrals_own_tokenizer():
    tok = transformers.MistralCommonBackend(Path(mistral_common.__file__).parent / "data" / "tekken_240718.json")
    pipe = jaxgen.Pipeline(toys.transformer(vocab_size=len(tok) + 8, num_hidden_layers=1), tok, {"max_new_tokens": 6})
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi [/INST] 😀"}]}]
    for prompt, ids in (("Hi 😀", tok("Hi 😀")), (chat, tok.apply_chat_template(chat))):
        [[result]] = (out := pipe(prompt)).generations
        assert [[result.tokens]] == decode.generate(pipe.model, ids["input_ids"], max_new_tokens=6).tolist()
        assert result.text == tok.decode(result.tokens, skip_special_tokens=True)
        assert joined(pipe.stream(prompt)) == as_joined(out)
    assert pipe.score(chat, "Hello there")[0].tokens == tok.encode("Hello there", add_special_tokens=False)
    assert not Tokenizer(tok).has(len(tok) + 3)

"""What only encoder-decoders do: forced starts, labels, and a source."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.oracle import TINY, generate_alone, inputs, load_pair, random_reference, tiny
from support.toys import VOCAB, padded

import jaxgen
from jaxgen import decode

SOURCES = [[5], [7, 8, 9, 10], [4, 11, 4, 12, 13, 14, 2, 15, 16], [20, 21, 22, 6, 5, 4]]
LABELS = [[9, 8, 7, 6, 5, 3], [3], [17, 17, 4, 3], [12, 1, 3]]


@pytest.mark.parametrize(("name", "beams"), [("t5", 1), ("bart", 3)])
def test_forced_starts_of_different_lengths(name, beams):
    ours, theirs = tiny(name).ours, tiny(name).theirs
    starts = [[ours.decoder_start_token_id, *forced] for forced in ([], [6], [7, 19, 8], [10, 10])]
    strategy = decode.Beam(beams) if beams > 1 else decode.Greedy()
    out = decode.generate(ours, SOURCES, decoder_input_ids=starts, strategy=strategy, max_new_tokens=8)
    for index, (source, start) in enumerate(zip(SOURCES, starts, strict=True)):
        (expected,) = generate_alone(theirs, source, start, num_beams=beams, max_new_tokens=8)
        assert out.tolist()[index] == [expected.tokens]
        np.testing.assert_allclose(out.scores[index, 0], expected.score, atol=1e-4)


def test_whisper_takes_earlier_text_before_the_start_token_in_some_rows():
    ours, theirs, start = tiny("whisper").ours, tiny("whisper").theirs, tiny("whisper").ours.decoder_start_token_id
    sounds, starts = inputs(theirs, SOURCES[:2]), [[20, 9, 11, start, 6], [start, 6]]
    out = decode.generate(ours, **sounds, decoder_input_ids=starts, max_new_tokens=6)
    for index, (source, forced) in enumerate(zip(SOURCES, starts, strict=False)):
        (expected,) = generate_alone(theirs, source, forced, max_new_tokens=6)
        assert out.tolist()[index] == [expected.tokens]
        np.testing.assert_allclose(out.scores[index, 0], expected.score, atol=1e-4)
    with pytest.raises(ValueError, match=f"must hold the start token {start}"):
        decode.generate(ours, **sounds, decoder_input_ids=[[20, 9], [start]], max_new_tokens=6)
    with pytest.raises(ValueError, match="must begin with the start token 0"):
        decode.generate(tiny("t5").ours, [[5]], decoder_input_ids=[9, 0], max_new_tokens=6)


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_mean_negative_log_probability_is_the_loss(name):
    sources, labels = padded(SOURCES, "right"), padded(LABELS, "right", filler=-100)["input_ids"]
    scores = decode.score(tiny(name).ours, **sources, targets=labels)
    tensors = {key: torch.tensor(value) for key, value in {**sources, "labels": labels}.items()}
    np.testing.assert_array_equal(scores.mask, labels != -100)
    loss = -scores.total_logprob.sum() / scores.mask.sum()
    np.testing.assert_allclose(loss, tiny(name).theirs(**tensors).loss.item(), rtol=1e-5)


def test_a_transform_sees_the_source_without_its_padding():
    def copy_the_source(logits, context):
        at = context.num_generated
        real, token = (jnp.take_along_axis(rows, at, axis=1) for rows in (context.source_mask, context.source))
        wanted = jnp.where(real, token, context.eos_token_ids[0])
        return jnp.where(jnp.arange(VOCAB) == wanted[..., None], 0.0, -jnp.inf)

    inputs = padded(SOURCES, "left", filler=23)
    out = decode.generate(tiny("bart").ours, **inputs, transform=copy_the_source, max_new_tokens=12)
    assert out.tolist() == [[[*source, 3]] for source in SOURCES]


def test_a_source_may_fill_the_position_table_and_no_more():
    ours, theirs = tiny("bart").ours, tiny("bart").theirs
    source = np.random.default_rng(0).integers(4, VOCAB, 61).tolist()
    loss = theirs(torch.tensor([source[:60]]), labels=torch.tensor(LABELS[:1])).loss.item()
    np.testing.assert_allclose(-decode.score(ours, source[:60], LABELS[:1]).logprobs.mean(), loss, rtol=1e-5)
    with pytest.raises(ValueError, match="row 1, the source would take 61 positions, and the model has 60"):
        decode.generate(ours, [[5], source], max_new_tokens=2)


def test_each_side_of_marian_has_its_own_vocabulary(tmp_path):
    separate = {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 30}
    random_reference("marian", {**TINY["marian"][1], **separate}).save_pretrained(tmp_path)
    pair = load_pair(tmp_path)
    out = decode.generate(pair.ours, SOURCES, strategy=decode.Beam(3), max_new_tokens=8)
    expected = [generate_alone(pair.theirs, source, num_beams=3, max_new_tokens=8)[0].tokens for source in SOURCES]
    assert [results[0] for results in out.tolist()] == expected
    assert max(map(max, expected)) >= VOCAB
    with pytest.raises(ValueError, match=f"is {VOCAB}; the model's ids are 0 to {VOCAB - 1}"):
        decode.generate(pair.ours, [VOCAB], max_new_tokens=2)


def test_t5_in_bfloat16_has_finite_scores_near_those_of_float32():
    half = jaxgen.load_model(tiny("t5").folder, dtype="bfloat16")
    out = decode.generate(half, **padded(SOURCES, width=16), strategy=decode.Beam(3), max_new_tokens=8)
    assert out.scores.dtype == jnp.float32
    assert np.isfinite(out.scores).all()
    assert (out.finish_reason != decode.FinishReason.ERROR).all()
    exact = decode.score(tiny("t5").ours, SOURCES, out.tokens[:, 0], target_mask=out.mask[:, 0])
    assert np.abs(exact.logprobs - out.logprobs[:, 0]).mean() < 0.1

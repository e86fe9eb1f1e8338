"""Text, scores and perplexity against transformers on PyTorch."""

import math

import numpy as np
import pytest
import torch
from support import oracle
from support.text.spelling import as_joined, checkpoint, ids, joined, pipeline, reciting, tokenizer

import jaxgen
from jaxgen.text import PromptError

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 😀"}]
LONG = " ".join(f"On day {day} the cat sat on mat number {day * day}." for day in range(10))


def assert_as_transformers(out, theirs, tok, rows, **settings):
    for results, row in zip(out.generations, rows, strict=True):
        for result, reference in zip(results, oracle.generate_alone(theirs, row, **settings), strict=True):
            assert result.tokens == reference.tokens
            assert result.text == tok.decode(reference.tokens, skip_special_tokens=True)
            assert [result.text[start:end] for start, end in result.spans] == result.token_texts
            assert result.score == pytest.approx(reference.score, abs=1e-3)
            assert result.logprobs == pytest.approx(reference.logprobs, abs=1e-4)
            assert result.perplexity == pytest.approx(math.exp(-reference.logprobs.mean()), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "prompts", "settings"),
    [
        ("gpt2", ["Hello", "The cat sat on the 汉字"], {"max_length": 14, "repetition_penalty": 1.5}),
        ("smollm2", [CHAT, "Plain text"], {"max_new_tokens": 8}),
        ("t5", ["translate: a cat", "b"], {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 2}),
    ],
)
def test_generated_text(name, prompts, settings):
    tok, pipe = tokenizer(name), pipeline(name)
    rows = [
        (tok(prompt) if isinstance(prompt, str) else tok.apply_chat_template(prompt, add_generation_prompt=True))
        for prompt in prompts
    ]
    out = pipe(prompts, **settings)
    assert_as_transformers(out, checkpoint(name).theirs, tok, [row["input_ids"] for row in rows], **settings)
    assert joined(pipe.stream(prompts, **settings)) == as_joined(out)


def test_many_sources_through_a_refilling_batch_with_another_start_token():
    prompts, settings = ["a cat", "b", "the long one", "c"], {"max_new_tokens": 4, "decoder_start_token_id": 9}
    out = pipeline("t5")(prompts, batch_size=2, **settings)
    assert_as_transformers(
        out, checkpoint("t5").theirs, tokenizer("t5"), tokenizer("t5")(prompts).input_ids, **settings
    )


@torch.no_grad()
def logprobs_of(theirs, row, count):
    """Of the last `count` tokens of the row."""
    logprobs = theirs(torch.tensor([row])).logits[0, :-1].log_softmax(-1)
    return logprobs[torch.arange(len(row) - 1), row[1:]][-count:].tolist()


def test_a_continuation_is_split_off_the_joint_tokenisation():
    cases = [
        ("The capital of France is", " Paris", "The capital of France is", " Paris"),
        ("The capital of France is ", "Paris", "The capital of France is", " Paris"),
        ("Question:\n", "An answer", "Question:", "\nAn answer"),
        ("Say hel", "lo there", "Say", " hello there"),
        ("hel", "lo", "<|endoftext|>", "hello"),
        ("", "A cat 😀", "<|endoftext|>", "A cat 😀"),
    ]
    prompts, continuations, *_ = zip(*cases, strict=True)
    for result, (_, _, before, scored) in zip(pipeline("gpt2").score(prompts, continuations), cases, strict=True):
        assert (result.text, result.tokens) == (scored, ids("gpt2", scored))
        expected = logprobs_of(checkpoint("gpt2").theirs, ids("gpt2", before) + result.tokens, len(result.tokens))
        assert result.logprobs == pytest.approx(expected, abs=1e-4)
        assert result.total_logprob == pytest.approx(sum(expected), abs=1e-3)
        assert result.perplexity == pytest.approx(math.exp(-np.mean(expected)), rel=1e-3)


def test_answers_to_one_chat_are_scored_without_its_template():
    prompt = tokenizer("smollm2").apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for result, text in zip(pipeline("smollm2").score(CHAT, ["Hello!", "No"]), ["Hello!", "No"], strict=True):
        assert result.text == text
        expected = logprobs_of(checkpoint("smollm2").theirs, prompt + ids("smollm2", text), len(result.tokens))
        assert result.logprobs == pytest.approx(expected, abs=1e-4)


def test_an_encoder_decoder_scores_its_labels():
    tok, sources = tokenizer("t5"), ["translate: a cat", "b"]
    for result, source in zip(pipeline("t5").score(sources, "Eine Katze"), sources, strict=True):
        batch = tok(source, text_target="Eine Katze", return_tensors="pt")
        assert (result.text, result.tokens) == ("Eine Katze</s>", batch["labels"][0].tolist())
        assert math.log(result.perplexity) == pytest.approx(checkpoint("t5").theirs(**batch).loss.item(), abs=1e-4)


def test_is_greedy_and_a_tokenizer_that_adds_its_own_tokens():
    results = reciting("small", {"a": " the cat"}).score("a", [" the cat", " the mat"])
    assert [(result.token_texts, result.is_greedy) for result in results] == [
        ([" the", " cat"], True),
        ([" the", " mat"], False),
    ]


@pytest.mark.parametrize(("window", "stride"), [(None, None), (None, 47), (48, 48), (16, 5)])
def test_perplexity_by_a_sliding_window(window, stride):
    row, theirs = ids("gpt2", LONG), checkpoint("gpt2").theirs
    size = window or 48
    step = min(stride or size // 2, size - 1)
    assert len(row) > 2 * size
    # Each token by itself, in the first window that holds it.
    starts = [max(0, math.ceil((at + 1 - size) / step)) * step for at in range(len(row))]
    expected = [logprobs_of(theirs, row[starts[at] : at + 1], 1)[0] for at in range(1, len(row))]
    pipe = pipeline("gpt2")
    [result] = pipe.score(LONG, window=window, stride=stride)
    assert (result.text, result.tokens) == (LONG, row[1:])
    assert result.logprobs == pytest.approx(expected, abs=1e-4)
    assert pipe.perplexity(LONG, stride, window=window) == pytest.approx(math.exp(-np.mean(expected)), rel=1e-4)


def test_after_a_start_token_all_of_a_text_is_scored():
    [result] = pipeline("small").score("the cat")
    assert (result.text, result.token_texts) == ("the cat", ["the", " cat"])
    assert result.logprobs == pytest.approx(logprobs_of(checkpoint("small").theirs, [1, *result.tokens], 2), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "message"),
    [
        ("gpt2", (["a", "b"], ["c"]), {}, ValueError, "1 continuations for 2 prompts"),
        ("gpt2", (["a", "b "], ["c", ""]), {}, PromptError, "prompt 1: its continuation is empty"),
        ("gpt2", (["a"], [None]), {}, PromptError, "its continuation must be a string"),
        ("gpt2", ("a", LONG), {}, PromptError, r"it has \d+ tokens, and the model has 48 positions"),
        ("gpt2", (["a b", "a"],), {}, PromptError, "prompt 1: it has one token"),
        ("gpt2", (LONG,), {"stride": 49}, ValueError, r"stride \(49\) must be at most the window \(48\)"),
        ("gpt2", (LONG,), {"stride": 0}, ValueError, "stride must be at least 1"),
        ("gpt2", (LONG,), {"window": 49}, ValueError, "window is 49, and the model has 48"),
        ("gpt2", ("a", "b"), {"stride": 4}, ValueError, "window and stride are for texts by themselves"),
        ("t5", ("a b",), {}, ValueError, "an encoder-decoder scores a text only given its source"),
    ],
)
def test_what_cannot_be_scored_is_named(name, arguments, options, error, message):
    with pytest.raises(error, match=message):
        pipeline(name).score(*arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt", "settings"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Write three emoji."}], {}),
        ("google-t5/t5-small", "translate English to German: The house is wonderful.", {"num_beams": 4}),
    ],
)
def test_real_checkpoints(name, prompt, settings):
    pipe, settings = jaxgen.Pipeline.from_pretrained(name), {"max_new_tokens": 24, **settings}
    tok = pipe.tokenizer
    row = tok(prompt) if isinstance(prompt, str) else tok.apply_chat_template(prompt, add_generation_prompt=True)
    out = pipe(prompt, **settings)
    assert_as_transformers(out, oracle.load_pair(name).theirs, tok, [row["input_ids"]], **settings)
    assert joined(pipe.stream(prompt, **settings)) == as_joined(out)

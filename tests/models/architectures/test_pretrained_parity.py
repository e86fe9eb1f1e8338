"""Published checkpoints, token for token against transformers."""

import numpy as np
import pytest
import transformers
from support.oracle import assert_matches, assert_same_logits, generate_alone, load_pair

import jaxgen
from jaxgen import decode

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, FLAN, BART = "google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"
PYTHIA = "EleutherAI/pythia-70m"

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
PROMPTS = {
    GPT2: ["The quick brown fox jumps over the", "Hello"],
    PYTHIA: ["The capital of France is", "Hello"],
    SMOL: [CHAT.format("What is 2 + 2?"), "Once upon a time"],
    T5: ["translate English to German: The house is wonderful.", "translate English to French: Thank you."],
    FLAN: ["The bridge is made of steel. What is the bridge made of?", "Translate to German: How old are you?"],
}
EXPECTED = {T5: "Das Haus ist wunderbar.", FLAN: "steel"}

ARTICLE = (
    "The town of Eastmere opened a new footbridge over the river on Saturday, two years after floods swept away the"
    " old one. The steel bridge is ninety metres long and cost four million pounds, half of which came from the county."
    " Since the floods, children on the south bank have had to take a bus for six miles to reach a school that they can"
    " see from their homes. Engineers raised the deck by two metres so that high water can pass beneath it. Shops on"
    " the north bank lost a third of their trade while the crossing was closed, and several of them shut for good. The"
    " council plans to add a cycle path next spring."
)


@pytest.fixture(scope="module", params=PROMPTS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def pair(name):
    return load_pair(name)


@pytest.fixture(scope="module")
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def test_logits(name, pair, tokenizer):
    prompts = tokenizer(PROMPTS[name]).input_ids
    targets = tokenizer([" lazy dog.", " and so on, until the end"]).input_ids
    assert_same_logits(pair.ours, pair.theirs, prompts, targets, atol=1e-3)


@pytest.mark.parametrize("beams", [1, 3], ids=["greedy", "beam"])
def test_tokens_and_scores(name, pair, tokenizer, beams):
    prompts = tokenizer(PROMPTS[name]).input_ids
    search = {"num_beams": beams, "num_return_sequences": beams}
    out = decode.generate(pair.ours, prompts, strategy=decode.Beam(**search) if beams > 1 else None, max_new_tokens=10)
    assert_matches(out, pair.theirs, prompts, atol=1e-3, max_new_tokens=10, **search)
    if name in EXPECTED:
        assert tokenizer.decode(out.tolist()[0][0], skip_special_tokens=True) == EXPECTED[name]


def test_t5_translates_in_bfloat16():
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = jaxgen.load_model(T5, dtype="bfloat16")
    out = decode.generate(model, **tokenizer(PROMPTS[T5], padding=True), max_new_tokens=10)
    assert np.isfinite(out.token_scores).all()
    assert tokenizer.decode(out.tolist()[0][0], skip_special_tokens=True) == EXPECTED[T5]


@pytest.mark.slow
class TestBart:
    @pytest.fixture(scope="class")
    @staticmethod
    def bart():
        return load_pair(BART), transformers.AutoTokenizer.from_pretrained(BART)

    def test_its_own_config_writes_the_same_summary(self, bart):
        pair, tokenizer = bart
        source = tokenizer(ARTICLE).input_ids
        out = decode.generate(pair.ours, source, generation_config=pair.ours.generation_config)
        (expected,) = generate_alone(pair.theirs, source)
        assert out.tolist() == [[expected.tokens]]
        np.testing.assert_allclose(out.scores[0, 0], expected.score, atol=1e-4)
        assert "bridge" in tokenizer.decode(expected.tokens)

    def test_plain_greedy(self, bart):
        pair, tokenizer = bart
        source = tokenizer(ARTICLE).input_ids
        out = decode.generate(pair.ours, source, max_new_tokens=24)
        plain = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0}
        unforced = {"forced_bos_token_id": None, "forced_eos_token_id": None}
        assert_matches(out, pair.theirs, [source], atol=1e-3, max_new_tokens=24, **plain, **unforced)

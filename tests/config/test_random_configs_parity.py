"""Seeded random configs, on a padded batch, against what transformers does with each row alone."""

import copy

import jax
import numpy as np
import pytest
import torch
import transformers
from support import oracle, toys

from jaxgen import decode

CONFIGS, IN_CI = 200, 12
KINDS = ["gpt2", "t5", "llama", "t5"]


def random_config(rng, beams, samples):
    def real(low, high):
        return round(float(rng.uniform(low, high)), 3)

    def whole(low, high):
        return int(rng.integers(low, high + 1))

    def ids(most):
        # Ids under 5 are left for the forced and end tokens, since transformers refuses to force a suppressed token.
        return rng.integers(5, toys.VOCAB, whole(1, most)).tolist()

    def some(options, share):
        return {name: value for name, value in options.items() if rng.random() < share}

    config = {"max_new_tokens": whole(3, 14)} if rng.random() < 0.7 else {"max_length": whole(11, 17)}
    config |= some({"eos_token_id": [toys.EOS, *set(ids(2))]}, 0.5)
    rules = {
        "sequence_bias": [[ids(2), real(-3, 3)] for _ in range(8)],
        "encoder_repetition_penalty": real(0.6, 1.8),
        "repetition_penalty": real(0.7, 2),
        "no_repeat_ngram_size": whole(1, 3),
        "encoder_no_repeat_ngram_size": whole(1, 3),
        "bad_words_ids": [[toys.EOS], ids(1), *([*ids(1), *ids(2)] for _ in range(40))],
        "min_length": whole(2, 14),
        "min_new_tokens": whole(0, 8),
        "forced_bos_token_id": whole(1, 2),
        "forced_eos_token_id": whole(3, 4),
        "remove_invalid_values": True,
        "exponential_decay_length_penalty": (whole(0, 5), real(1.05, 1.6)),
        "suppress_tokens": ids(4),
        "begin_suppress_tokens": ids(8),
        "renormalize_logits": True,
    }
    config |= some(rules, 0.3)
    if "exponential_decay_length_penalty" in config:
        # Together these two raise a banned end token to +inf, on which transformers fails.
        config.pop("remove_invalid_values", None)
    if beams:
        width = whole(2, 4)
        ranking = {"length_penalty": real(-1, 2.5), "early_stopping": [True, False, "never"][whole(0, 2)]}
        config |= {"num_beams": width, "num_return_sequences": whole(1, width), **some(ranking, 0.7)}
    if samples:
        truncations = {
            "temperature": real(0.5, 2),
            "top_h": real(0.4, 0.95),
            "top_k": whole(0, 12),
            "top_p": real(0.3, 0.99),
            "min_p": real(0.01, 0.4),
            "typical_p": real(0.3, 0.99),
            "epsilon_cutoff": real(0.005, 0.1),
            "eta_cutoff": real(0.005, 0.3),
        }
        config = {"num_return_sequences": 2, **config, "do_sample": True, **some(truncations, 0.4)}
    return config


@torch.no_grad()
def teacher_forced(theirs, prompt, tokens, config):
    """transformers' processed logits before each of `tokens`, from the processors that its `generate` builds."""

    def forced(model, input_ids, logits_processor, **unused):
        sequence = torch.cat([input_ids[:1], torch.tensor([tokens])], dim=1)
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([prompt]), decoder_input_ids=sequence).logits
        else:
            logits = model(sequence).logits
        logits = (logits.log_softmax(-1) if "num_beams" in config else logits).float()
        lengths = range(input_ids.shape[1], sequence.shape[1])
        rows = len(input_ids)
        steps = [logits_processor(sequence[:, :n].repeat(rows, 1), logits[:, n - 1].repeat(rows, 1)) for n in lengths]
        return torch.stack(steps)[:, 0]

    ids = torch.tensor([prompt])
    # In float32, the oracle's own rounding on the tiny T5 can pass the tolerance.
    exact = copy.deepcopy(theirs).double()
    return exact.generate(ids, attention_mask=torch.ones_like(ids), custom_generate=forced, **config)


def as_bans(logits):
    """`remove_invalid_values` makes bans tie near -3e38. We keep a tie whole and transformers splits it, at p = 0."""
    return np.where(logits < -1e38, -np.inf, logits)


def assert_same_distributions(out, theirs, prompt, config):
    for n, tokens in enumerate(out.tolist()[0]):
        if n and not tokens:  # Truncation can leave fewer continuations than beams.
            assert (out.finish_reason[0, n], out.scores[0, n]) == (decode.FinishReason.ERROR, -np.inf)
            assert "num_beams" in config
            continue
        expected = teacher_forced(theirs, prompt, tokens, config)
        ours = out.logits[0, n, : len(tokens)]
        np.testing.assert_allclose(as_bans(ours), as_bans(expected.numpy()), rtol=1e-4, atol=1e-4, equal_nan=False)
        chosen = (expected if "num_beams" in config else expected.log_softmax(-1))[range(len(tokens)), tokens]
        np.testing.assert_allclose(out.token_scores[0, n, : len(tokens)], chosen, rtol=1e-4, atol=1e-4)
        assert chosen.isfinite().all()


@pytest.mark.filterwarnings("ignore:force_first", "ignore:Unfeasible length")
@pytest.mark.parametrize(
    "seed", [seed if seed < IN_CI else pytest.param(seed, marks=pytest.mark.slow) for seed in range(CONFIGS)]
)
def test_a_random_config_gives_what_transformers_gives(seed):
    rng, pair = np.random.default_rng(seed), oracle.tiny(KINDS[seed % 4])
    config = random_config(rng, beams=seed // 4 % 2 == 1, samples=seed // 8 % 3 == 1)
    prompts = [rng.integers(4, toys.VOCAB, length).tolist() for length in (1, rng.integers(2, 6), 9)]
    out = decode.generate(
        pair.ours,
        **toys.padded(prompts, rng.choice(["left", "right"]), filler=rng.integers(toys.VOCAB)),
        generation_config=transformers.GenerationConfig(**config) if seed % 3 else config,
        key=jax.random.key(seed),
        return_logits="processed",
    )
    if not config.get("do_sample"):
        oracle.assert_matches(out, pair.theirs, prompts, **config)
    for index, prompt in enumerate(prompts):
        assert_same_distributions(toys.row(out, index), pair.theirs, prompt, config)

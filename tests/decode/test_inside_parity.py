"""Hidden states, interventions, embeddings, guidance and combinations, against transformers."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import oracle
from support.toys import padded

from jaxgen import decode, models

PROMPTS = [[5, 6, 7, 8, 9], [10], [11, 12, 13]]
VECTOR = np.random.default_rng(0).normal(0, 0.5, 32).astype(np.float32)
BEAMS = {"num_beams": 3, "num_return_sequences": 2}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "opt", "mistral", "bart")]


@torch.no_grad()
def states_alone(theirs, prompt, target):
    """`[token, layer, width]`: the states from which each token of the target is predicted."""
    if theirs.config.is_encoder_decoder:
        out = theirs(torch.tensor([prompt]), labels=torch.tensor([target]), output_hidden_states=True)
        return torch.stack(out.decoder_hidden_states, dim=2)[0].numpy()
    out = theirs(torch.tensor([prompt + target]), output_hidden_states=True)
    return torch.stack(out.hidden_states, dim=2)[0, len(prompt) - 1 : -1].numpy()


@pytest.mark.parametrize("name", ["llama", pytest.param("t5", marks=pytest.mark.slow), *SLOW])
def test_hidden_states_along_each_beam(name):
    pair = oracle.tiny(name)
    out = decode.generate(
        pair.ours, PROMPTS, max_new_tokens=6, generation_config=BEAMS | {"output_hidden_states": True}
    )
    assert out.hidden.shape == (3, 2, 6, 3, 32)
    for prompt, results, hidden in zip(PROMPTS, out.tolist(), np.asarray(out.hidden), strict=True):
        for tokens, states in zip(results, hidden, strict=True):
            expected = states_alone(pair.theirs, prompt, tokens)
            np.testing.assert_allclose(states[: len(tokens)], expected, rtol=1e-4, atol=1e-4)
            assert not states[len(tokens) :].any()
    scored = decode.score(pair.ours, PROMPTS, out.tokens, target_mask=out.mask, return_hidden=[-1, 1])
    np.testing.assert_allclose(scored.hidden, np.asarray(out.hidden)[..., [2, 1], :], rtol=1e-4, atol=1e-4)


def test_row_i_of_a_whole_sequence_predicts_token_i():
    pair, ids = oracle.tiny("llama"), PROMPTS[0]
    hidden = np.asarray(decode.score(pair.ours, [ids], return_hidden=True).hidden)[0]
    np.testing.assert_allclose(hidden[1:], states_alone(pair.theirs, ids[:1], ids[1:]), rtol=1e-4, atol=1e-4)
    assert not hidden[0].any()


def steer(vector, hidden, layer, positions):
    return hidden * (1 + 0.5 * layer) + vector * (positions[..., None] % 2)


@contextlib.contextmanager
def steering_hooks(blocks):
    def hook(layer):
        return lambda _, __, out: steer(torch.tensor(VECTOR), out, layer, torch.arange(out.shape[1]))

    with contextlib.ExitStack() as stack:
        for layer, block in enumerate(blocks):
            stack.enter_context(block.register_forward_hook(hook(layer)))
        yield


def test_an_intervention_equals_a_forward_hook():
    pair = oracle.tiny("llama")
    steered = models.intervene(pair.ours, jax.tree_util.Partial(steer, VECTOR))
    out = decode.generate(steered, PROMPTS, max_new_tokens=6)
    with steering_hooks(pair.theirs.model.layers):
        oracle.assert_matches(out, pair.theirs, PROMPTS, max_new_tokens=6, use_cache=False)
        oracle.assert_same_logits(steered, pair.theirs, PROMPTS, [[4, 5], [6, 7, 8], [9]])
    (plain,) = oracle.generate_alone(pair.theirs, PROMPTS[0], max_new_tokens=6)
    assert abs(out.scores[0, 0] - plain.score) > 0.1


@pytest.mark.parametrize("name", ["gpt2", *SLOW[1:3]])
def test_the_embeddings_of_tokens_give_their_result(name):
    pair, starts = oracle.tiny(name), padded([[5, 6, 7, 8], [9], [10, 11]])
    vectors = pair.theirs.get_input_embeddings()(torch.tensor(starts["input_ids"]))
    before = decode.prefill(pair.ours, [14, 15])
    soft = decode.prefill(pair.ours, embeddings=vectors, attention_mask=starts["attention_mask"], prefix=before)
    out = decode.generate(pair.ours, [[4], [12, 13], [4]], prefix=soft, max_new_tokens=6)
    joined = [[14, 15, 5, 6, 7, 8, 4], [14, 15, 9, 12, 13], [14, 15, 10, 11, 4]]
    oracle.assert_matches(out, pair.theirs, joined, max_new_tokens=6)


@pytest.mark.parametrize("negatives", [None, [[4], [7, 8, 9, 10, 11, 12, 13], [15, 16]]])
def test_guidance_gives_the_tokens_and_scores_of_transformers(negatives):
    pair, config = oracle.tiny("llama"), {"guidance_scale": 2.5, "repetition_penalty": 1.3, "max_new_tokens": 8}
    out = decode.generate(pair.ours, PROMPTS, generation_config=config, negative_prompt_ids=negatives)
    for index, prompt in enumerate(PROMPTS):
        negative = None if negatives is None else torch.tensor([negatives[index]])
        one = jax.tree.map(lambda field, index=index: np.asarray(field)[index : index + 1], out)
        oracle.assert_matches(one, pair.theirs, [prompt], negative_prompt_ids=negative, **config)


def logprobs_alone(theirs, prompt, tokens):
    return np.asarray(jax.nn.log_softmax(jnp.asarray(oracle.logits_alone(theirs, prompt, tokens))))


def test_guidance_follows_each_beam():
    """transformers does not reorder its negative cache, so the formula is the oracle."""
    pair, negative = oracle.tiny("llama"), [7, 8, 9, 10]
    config = BEAMS | {"guidance_scale": 2.0, "max_new_tokens": 6}
    out = decode.generate(pair.ours, PROMPTS, generation_config=config, negative_prompt_ids=negative)
    for prompt, results, scores in zip(PROMPTS, out.tolist(), np.asarray(out.token_scores), strict=True):
        for tokens, ours in zip(results, scores, strict=True):
            expected = 2 * logprobs_alone(pair.theirs, prompt, tokens) - logprobs_alone(pair.theirs, negative, tokens)
            np.testing.assert_allclose(ours[: len(tokens)], expected[np.arange(len(tokens)), tokens], atol=1e-4)


def test_a_combination_of_two_architectures_equals_the_formula():
    one, other, starts = oracle.tiny("gpt2"), oracle.tiny("mistral"), [[4, 5, 6, 7, 8, 9], [], [20]]
    prefixes = None, decode.prefill(other.ours, starts)
    combined = models.combine(lambda a, b: 1.5 * a - 0.5 * b, one.ours, other.ours, prefixes=prefixes)
    out = decode.generate(combined, PROMPTS, max_new_tokens=6, generation_config=BEAMS, return_logits="raw")
    scored = decode.score(combined, PROMPTS, out.tokens, target_mask=out.mask)
    np.testing.assert_allclose(scored.logprobs, out.logprobs, atol=1e-4)
    for prompt, start, results, logits in zip(PROMPTS, starts, out.tolist(), np.asarray(out.logits), strict=True):
        for tokens, ours in zip(results, logits, strict=True):
            a, b = logprobs_alone(one.theirs, prompt, tokens), logprobs_alone(other.theirs, start + prompt, tokens)
            np.testing.assert_allclose(ours[: len(tokens)], 1.5 * a - 0.5 * b, atol=2e-4)

"""Every architecture under every feature. The quick run has each feature once, for the layers that it tries hardest."""

import functools
import re

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from support.oracle import LEARNED_BUFFERS, TINY, architectures, inputs, load_pair, their_inputs, tiny
from support.oracles.searches import STRATEGIES
from support.toys import assert_same

from jaxgen import decode, load_model, save_model
from jaxgen.testing import check_model

PROMPTS = [[5, 6, 7, 8, 9, 5, 6, 12, 5], [9, 1, 2, 8], [4, 4, 4, 4, 4, 4]]
TARGETS = [[10, 11, 12], [13, 14, 15, 16, 17], [18]]
ENDING = {"max_new_tokens": 8}
DECODERS = [name for name, (_, settings) in TINY.items() if "decoder_start_token_id" not in settings]


def given(name, rows=PROMPTS):
    return inputs(tiny(name).theirs, rows)


@pytest.mark.parametrize("strategy", STRATEGIES)
@architectures()
def test_each_strategy_reports_the_log_probabilities_that_score_gives(name, strategy):
    ours = tiny(name).ours
    out = decode.generate(ours, **given(name), strategy=STRATEGIES[strategy], key=jax.random.key(0), **ENDING)
    scores = decode.score(ours, **given(name), targets=out.tokens[:, -1], target_mask=out.mask[:, -1])
    np.testing.assert_allclose(out.logprobs[:, -1], scores.logprobs, atol=1e-4)


@architectures("qwen3_5", among=DECODERS)
def test_a_prefix_gives_the_result_of_the_joined_prompt(name):
    run = functools.partial(decode.generate, tiny(name).ours, strategy=decode.Beam(2), **ENDING)
    prefix = decode.prefill(tiny(name).ours, [start := [7, 8, 9, 10, 11, 12, 13]])
    assert_same(run(PROMPTS, prefix=prefix), run([start + prompt for prompt in PROMPTS]))


@architectures("gemma3", "qwen3_5", among=DECODERS)
def test_whole_sequences_and_candidates_are_scored_as_in_pytorch(name):
    ours, ids = tiny(name).ours, np.array([PROMPTS[0] + TARGETS[1], PROMPTS[0] + TARGETS[1][::-1]])
    logprobs = tiny(name).theirs(rows := torch.tensor(ids)).logits.detach().log_softmax(-1)
    expected = logprobs[:, :-1].gather(-1, rows[:, 1:, None])[..., 0].numpy()
    np.testing.assert_allclose(decode.score(ours, ids).logprobs[:, 1:], expected, atol=1e-4)
    np.testing.assert_allclose(
        decode.score(ours, ids[:1, :9], ids[None, :, 9:]).logprobs[0], expected[:, 8:], atol=1e-4
    )


@architectures("gpt_oss")
def test_generate_many_gives_the_results_of_one_batch(name):
    ours, rows = tiny(name).ours, given(name)
    results = dict(decode.generate_many(ours, rows.get("input_ids"), source=rows.get("source"), batch_size=2, **ENDING))
    assert [results[index].tolist()[0] for index in range(3)] == decode.generate(ours, **rows, **ENDING).tolist()


@architectures("deepseek_v3")
def test_the_cache_works_in_every_way_that_decoding_uses_it(name):
    check_model(tiny(name).ours)


@architectures(among=["gpt_oss", "deepseek_v3", "gemma4"])
def test_a_draft_changes_no_token(name):
    run = functools.partial(decode.generate, tiny(name).ours, PROMPTS, max_new_tokens=12, eos_token_id=())
    assert run(draft=decode.PromptLookup(3)).tolist() == run().tolist()


@architectures("qwen3_5")
def test_the_gradient_of_score_is_pytorchs(name, tmp_path):
    pair = load_pair(tiny(name).folder)
    rows, theirs = given(name), pair.theirs
    gradient = jax.jit(jax.grad(lambda model: decode.score(model, **rows, targets=TARGETS).total_logprob.sum()))
    save_model(gradient(pair.ours), tmp_path / "ours")

    for prompt, target in zip(PROMPTS, TARGETS, strict=True):
        if theirs.config.is_encoder_decoder:
            fed = torch.tensor([[theirs.config.decoder_start_token_id, *target[:-1]]])
            logits = theirs(**their_inputs(theirs, prompt), decoder_input_ids=fed).logits[0]
        else:
            logits = theirs(torch.tensor([prompt + target]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        logits.log_softmax(-1)[range(len(target)), target].sum().backward()
    for weight in theirs.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    theirs.save_pretrained(tmp_path / "theirs")

    ours, expected = (safetensors.torch.load_file(tmp_path / side / "model.safetensors") for side in ("ours", "theirs"))
    expected = {
        key.replace("backbone.", "model."): x for key, x in expected.items() if not key.endswith(LEARNED_BUFFERS)
    }
    for table in [key.removesuffix(".shard_0.weight") for key in expected if key.endswith(".shard_0.weight")]:
        count = sum(key.startswith(f"{table}.shard_") for key in expected)
        expected[f"{table}.weight"] = torch.cat([expected.pop(f"{table}.shard_{n}.weight") for n in range(count)])
    # Whisper's fixed positions have no gradient for us, and the output bias of BART's family is no parameter for them.
    for key in expected.keys() - {"final_logits_bias", "model.encoder.embed_positions.weight" * (name == "whisper")}:
        torch.testing.assert_close(ours[key], expected[key], rtol=1e-3, atol=1e-3, msg=lambda text, key=key: key + text)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@architectures()
def test_half_precision_stays_near_float32(name, dtype):
    out = decode.generate(load_model(tiny(name).folder, dtype=dtype), **given(name), **ENDING)
    exact = decode.score(tiny(name).ours, **given(name), targets=out.tokens[:, 0], target_mask=out.mask[:, 0])
    assert (out.finish_reason != decode.FinishReason.ERROR).all()
    assert 0 < np.abs(exact.logprobs - out.logprobs[:, 0]).mean() < 0.1


@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.slow)])
@architectures("mixtral")
def test_a_mesh_gives_the_results_of_one_device(name, quantize):
    load = functools.partial(load_model, tiny(name).folder, quantize=quantize)
    run = functools.partial(decode.generate, **given(name), strategy=decode.Beam(2), **ENDING)
    many = load(mesh=jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4]))
    assert_same(run(many), run(load()), atol=1e-3)
    replicated = r"_connection|indexer|ngrams(?!.table)"  # Qwen4's narrow layers, which are not worth an exchange.
    leaves = jax.tree.leaves_with_path(many.decoder.blocks)
    blocks = [weight for path, weight in leaves if not re.search(replicated, jax.tree_util.keystr(path))]
    assert sum(weight.addressable_shards[0].data.size for weight in blocks) < 0.6 * sum(
        weight.size for weight in blocks
    )


@architectures("gpt_oss", among=["mixtral", "gpt_oss", "deepseek_v3", "gemma4_moe", "nemotron_h"])
def test_experts_that_are_split_between_devices_give_the_results_of_one(name):
    run = functools.partial(decode.generate, **given(name), **ENDING)
    many = load_model(tiny(name).folder, mesh=jax.make_mesh((2, 2, 2), ("data", "expert", "model")))
    assert_same(run(many), run(tiny(name).ours), atol=1e-3)
    stacked = [weight for weight in jax.tree.leaves(many) if weight.ndim == 3]
    assert {weight.size // weight.addressable_shards[0].data.size for weight in stacked} == {4}

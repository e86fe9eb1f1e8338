"""Run by `make test-tunix`, in an environment that has Tunix."""

import runpy
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from support.text import families
from tunix.rl import common
from tunix.rl.rollout import base_rollout

import jaxgen

RECIPE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tunix_grpo.py"))
PROMPTS, PAD = ["the cat sat on the mat", "yes"], 1


def test_tunix_gets_the_log_probabilities_that_each_row_has_alone():
    pipe, config = families.pipeline("bytes"), base_rollout.RolloutConfig(5, temperature=1.0, max_prompt_length=16)
    rollout = RECIPE["Rollout"](RECIPE["Actor"](pipe.model), config, pipe.tokenizer, PAD, 0)
    out = rollout.generate(PROMPTS, config)
    prompts, answers = out.left_padded_prompt_tokens, np.stack(out.tokens)
    answers[1, 3:] = PAD
    theirs = common.compute_per_token_logps(*nnx.split(rollout.model()), prompts, answers, PAD, rollout.eos_id())
    ours = rollout.get_per_token_logps(prompts, answers)
    for row, (text, length) in enumerate(zip(PROMPTS, (5, 3), strict=True)):
        alone = jaxgen.decode.score(pipe.model, pipe.tokenizer.encode(text), answers[row, :length]).logprobs[0]
        np.testing.assert_allclose([theirs[row, :length], ours[row, :length]], [alone, alone], atol=1e-4)


def test_the_learner_raises_the_reward():
    pipe, means = families.pipeline("bytes"), []

    def letters(prompts, completions, **_):
        rewards = [sum(map(str.isalpha, text)) for text in completions]
        means.append(np.mean(rewards))
        return rewards

    policy = jaxgen.Pipeline(jaxgen.models.add_lora(pipe.model, 8, key=jax.random.key(0)), pipe.tokenizer)
    sizes = {"steps": 40, "width": 16, "max_new_tokens": 3, "pad": PAD}
    trained = RECIPE["train"](policy, PROMPTS, letters, optax.adam(0.02), **sizes)
    assert len(means) == 40
    assert np.mean(means[-5:]) > 2 * np.mean(means[:5])
    later = jaxgen.Pipeline(trained, pipe.tokenizer)(PROMPTS * 8, do_sample=True, top_k=0, seed=0, max_new_tokens=3)
    assert np.mean(letters(None, [result.text for (result,) in later.generations])) > 2 * np.mean(means[:5])

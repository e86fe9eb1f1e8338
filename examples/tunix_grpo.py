"""Trains a jaxgen model with Tunix's GRPO learner. jaxgen is both the actor and the rollout."""

import argparse
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx


class Actor(nnx.Module):
    """A model as Tunix calls it: padded tokens and a causal mask in, and the logits after each token out."""

    def __init__(self, model):
        self.model = model

    def __call__(self, tokens, positions, cache, attention_mask):
        # The last row of the mask marks the real tokens. In `score`, position i predicts token i, and not the next.
        scores = decode.score(self.model, tokens, attention_mask=attention_mask[:, -1], return_logits="raw")
        return jnp.roll(scores.logits, -1, axis=1), None


class Rollout(base_rollout.BaseRollout):
    """Samples from the actor itself, so there are no weights to copy."""

    def __init__(self, rollout_actor, rollout_config, own_tokenizer, pad, seed, **_):
        self.actor, self.config, self.tokenizer, self.pad = rollout_actor, rollout_config, own_tokenizer, pad
        self.seeds = itertools.count(seed)

    def generate(self, prompts, rollout_config, **_):
        config, pipe = rollout_config, jaxgen.Pipeline(self.actor.model, self.tokenizer)
        sampling = {"temperature": config.temperature, "top_k": config.top_k or 0, "top_p": config.top_p or 1.0}
        ending = {"max_new_tokens": config.max_tokens_to_generate, "suppress_tokens": [self.pad]}
        out = pipe(prompts, do_sample=True, seed=next(self.seeds), **sampling, **ending)
        results = [result for (result,) in out.generations]
        if (longest := max(len(result.prompt_tokens) for result in results)) > config.max_prompt_length:
            raise ValueError(f"a prompt has {longest} tokens, and max_prompt_length is {config.max_prompt_length}")
        padded = [[self.pad] * (config.max_prompt_length - len(r.prompt_tokens)) + r.prompt_tokens for r in results]
        return base_rollout.RolloutOutput(
            text=[result.text for result in results],
            logits=None,
            tokens=[np.array(result.tokens) for result in results],
            left_padded_prompt_tokens=np.array(padded),
            logprobs=None,
        )

    def get_per_token_logps(self, prompt_tokens, completion_tokens):
        masks = {"attention_mask": prompt_tokens != self.pad, "target_mask": completion_tokens != self.pad}
        transform = tx.temperature(self.config.temperature)
        return decode.score(
            self.actor.model, prompt_tokens, completion_tokens, **masks, transform=transform
        ).token_scores

    def update_params(self, params, filter_types=None):
        nnx.update(self.actor, params)

    def pad_id(self):
        return self.pad

    def eos_id(self):
        return self.tokenizer.eos_token_id

    def model(self):
        return self.actor


def train(pipe, prompts, reward, optimizer, *, steps, width, max_new_tokens, pad, seed=0):
    """Returns the trained model. Tunix takes the id `pad` for padding wherever it stands, so no text may hold it."""
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=functools.partial(Rollout, own_tokenizer=pipe.tokenizer, pad=pad, seed=seed),
        rollout_config=base_rollout.RolloutConfig(max_tokens_to_generate=max_new_tokens, max_prompt_length=16),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optimizer, max_steps=steps, eval_every_n_steps=steps, data_sharding_axis=("data",)
        ),
    )
    cluster = rl_cluster.RLCluster(actor=Actor(pipe.model), tokenizer=pipe.tokenizer, cluster_config=config)
    learner = grpo_learner.GRPOLearner(cluster, grpo_learner.GRPOConfig(num_generations=width, beta=0.0), reward)
    learner.train([{"prompts": np.array(prompts)} for _ in range(steps)])
    return cluster.rollout.model().model


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompts", nargs="+", default=["The new law will", "Scientists"])
    parser.add_argument("--width", type=int, default=4, help="samples of each prompt")
    parser.add_argument("--max-new-tokens", type=int, default=6)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=0.005)
    parser.add_argument("--pad", type=int, default=0, help="an id that no text holds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", help="a folder for the adapter")
    args = parser.parse_args(argv)

    def long_words(prompts, completions, **_):
        rewards = [sum(map(str.isalpha, text)) / args.max_new_tokens for text in completions]
        print(f"reward {np.mean(rewards):.2f}  {completions[0]!r}", flush=True)
        return rewards

    base = jaxgen.Pipeline.from_pretrained(args.model)
    pipe = jaxgen.Pipeline(jaxgen.models.add_lora(base.model, 4, key=jax.random.key(args.seed)), base.tokenizer)
    sizes = {name: getattr(args, name) for name in ("steps", "width", "max_new_tokens", "pad", "seed")}
    trained = train(pipe, args.prompts, long_words, optax.adam(args.learning_rate), **sizes)
    if args.output:
        jaxgen.models.save_adapter(trained, args.output)


if __name__ == "__main__":
    main()

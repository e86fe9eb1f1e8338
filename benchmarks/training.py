"""What post-training costs. Each function returns rows of a table."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxgen
from benchmarks.features import DISTILGPT2, compilations, speedup
from benchmarks.report import Row
from benchmarks.workloads import CONFIGS, SMOLLM2, random_ids
from jaxgen import decode
from jaxgen.models._checkpoints.blueprint import blueprint

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 2, 64, 8, 32
RANK, LEARNING_RATE, KL_WEIGHT = 8, 1e-4, 0.04


def working_space(config: dict[str, Any], rows: int, tokens: int, *, entropy_and_kl: bool) -> int:
    """The bytes that XLA sets aside for the gradient of all the weights, beside its arguments and results."""
    model = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, np.float32), blueprint(config))

    def loss(model: decode.Model, reference: decode.Model, ids: jax.Array) -> jax.Array:
        if not entropy_and_kl:
            return decode.score(model, ids).logprobs.sum()
        scores: Any = decode.score(model, ids, entropy=True, reference=reference)
        return (scores.logprobs + scores.entropy + scores.kl).sum()

    compiled = jax.jit(jax.grad(loss)).lower(model, model, jax.ShapeDtypeStruct((rows, tokens), np.int32)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def gradient() -> list[Row]:
    cases = (512, False), (512, True), (1024, True)
    plain, full, longer = (working_space(CONFIGS[SMOLLM2], 16, size, entropy_and_kl=both) for size, both in cases)
    return [
        Row("Working space of the gradient of `score`; 16 x 512 tokens, SmolLM2-135M", plain / 1e9, " GB"),
        Row("The same with entropy and KL", full / 1e9, " GB"),
        Row("That for 16 x 1024 tokens, over that for 16 x 512", longer / full),
    ]


def _our_step(prompts: np.ndarray) -> Callable[[], Any]:
    model, optimizer = jaxgen.load_model(DISTILGPT2), optax.adam(LEARNING_RATE)
    graph, factors, frozen = nnx.split(jaxgen.models.add_lora(model, RANK, key=jax.random.key(0)), nnx.LoRAParam, ...)
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "eos_token_id": (), "strategy": decode.Sample(SAMPLES)}

    @jax.jit
    def update(factors: Any, state: Any, frozen: Any, reference: Any, prompts: Any, seed: int) -> Any:
        tokens = decode.generate(nnx.merge(graph, factors, frozen), prompts, key=jax.random.key(seed), **options).tokens
        advantages = jax.nn.standardize(jnp.mean(tokens % 2, axis=-1), axis=1)[..., None]

        def loss(factors: Any) -> jax.Array:
            scores: Any = decode.score(nnx.merge(graph, factors, frozen), prompts, tokens, reference=reference)
            return (KL_WEIGHT * scores.kl - advantages * scores.logprobs).mean()

        changes, state = optimizer.update(jax.grad(loss)(factors), state)
        return optax.apply_updates(factors, changes), state

    held, seeds = [factors, optimizer.init(factors)], itertools.count()

    def step() -> Any:
        held[:] = update(*held, frozen, model, prompts, next(seeds))
        return held

    return step


def _their_step(prompts: np.ndarray) -> Callable[[], Any]:
    import peft
    import torch
    import transformers

    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2), config).eval()
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    ids = torch.tensor(prompts).long()
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLES, "eos_token_id": None, "pad_token_id": 0}

    def logprobs(rows: Any) -> Any:
        return model(rows[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits.log_softmax(-1)

    def step() -> None:
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **options)
        tokens = rows[:, PROMPT_TOKENS:]
        rewards = (tokens % 2).float().mean(-1).view(PROMPTS, SAMPLES)
        spread = (rewards.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / spread).view(-1, 1)
        with torch.no_grad(), model.disable_adapter():
            reference = logprobs(rows)
        own = logprobs(rows)
        kl = (own.exp() * (own - reference)).sum(-1)
        optimizer.zero_grad()
        (KL_WEIGHT * kl - advantages * own.gather(-1, tokens[..., None])[..., 0]).mean().backward()
        optimizer.step()

    return step


def grpo() -> list[Row]:
    """Both sides sample, take the exact KL to the base model, and make one Adam step on factors of every projection."""
    prompts = random_ids(PROMPTS, PROMPT_TOKENS)
    ours, theirs = _our_step(prompts), _their_step(prompts)
    shape = f"{PROMPTS} x {SAMPLES} samples of {NEW_TOKENS} tokens after {PROMPT_TOKENS}, distilgpt2"
    return [
        Row(f"A GRPO step with LoRA against transformers and PEFT; {shape}", speedup(theirs, ours, 3)),
        Row("Compilations in a later step", compilations(ours), ""),
    ]

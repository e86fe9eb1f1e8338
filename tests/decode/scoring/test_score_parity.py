"""Entropy, KL and their gradients, against PyTorch on whole logits."""

import jax
import numpy as np
import torch
from support.oracle import TINY, architectures, inputs, load_pair, random_reference, their_inputs, tiny

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode._scoring import per_token

PROMPTS, TARGETS = [[5, 6, 7, 8], [9]], [[10, 11, 4, 12, 13, 9], [14, 15, 6]]
SCORED = [[1, 1, 0, 0, 1, 1], [1, 0, 1]]
BANNED, TEMPERATURE = [1, 2], 0.7
WEIGHTS = {"entropy": 1.0, "kl": 2.0, "reference_logprobs": 1.0, "logprobs": 0.5}


def logits_of(theirs, prompt, target):
    if theirs.config.is_encoder_decoder:
        fed = torch.tensor([[theirs.config.decoder_start_token_id, *target[:-1]]])
        return theirs(**their_inputs(theirs, prompt), decoder_input_ids=fed).logits[0]
    return theirs(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]


def their_fields(theirs, reference, prompt, target):
    logits, other = logits_of(theirs, prompt, target), logits_of(reference, prompt, target).detach()
    allowed = logits[:, [token for token in range(logits.shape[1]) if token not in BANNED]]
    own, other, sampled = (torch.distributions.Categorical(logits=x) for x in (logits, other, allowed / TEMPERATURE))
    return {
        "entropy": sampled.entropy(),
        "kl": torch.distributions.kl_divergence(own, other),
        "reference_logprobs": other.log_prob(torch.tensor(target)),
        "logprobs": own.log_prob(torch.tensor(target)),
    }


@architectures("llama", among=("llama", "t5", "qwen3_5"))
def test_entropy_kl_and_their_gradients(name, tmp_path, monkeypatch):
    monkeypatch.setattr(per_token, "_LOGITS_PER_CHUNK", 200)  # Four positions at a time.
    random_reference(*TINY[name], seed=1).save_pretrained(tmp_path / "reference")
    pair, reference = load_pair(tiny(name).folder), load_pair(tmp_path / "reference")

    def loss(model, reference):
        transform = tx.chain(tx.suppress_tokens(BANNED), tx.temperature(TEMPERATURE))
        options = {"score_mask": SCORED, "transform": transform, "entropy": True, "reference": reference}
        scores = decode.score(model, **inputs(pair.theirs, PROMPTS), targets=TARGETS, **options)
        return sum(weight * getattr(scores, field).sum() for field, weight in WEIGHTS.items()), scores

    gradient, scores = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(pair.ours, reference.ours))
    for row, (prompt, target, scored) in enumerate(zip(PROMPTS, TARGETS, SCORED, strict=True)):
        for field, values in their_fields(pair.theirs, reference.theirs, prompt, target).items():
            values = values * torch.tensor(scored)
            np.testing.assert_allclose(getattr(scores, field)[row, : len(target)], values.detach(), atol=1e-4)
            if values.requires_grad:
                (WEIGHTS[field] * values.sum()).backward(retain_graph=True)

    # As a checkpoint, our gradient gets the names and the layout of theirs.
    jaxgen.save_model(gradient, tmp_path / "gradient")
    ours = dict(type(pair.theirs).from_pretrained(tmp_path / "gradient").named_parameters())
    for parameter, weight in pair.theirs.named_parameters():
        np.testing.assert_allclose(ours[parameter].detach(), weight.grad, rtol=1e-3, atol=1e-3, err_msg=parameter)

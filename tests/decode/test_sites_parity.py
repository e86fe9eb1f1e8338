"""Every site of every architecture, against a hook on transformers' module."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import oracle
from support.oracles import hooks

from benchmarks.tiny import TINY
from jaxgen import decode, models
from jaxgen.models._architectures import ARCHITECTURES

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12, 13], [14, 15, 16, 17, 18]]
OUTPUT = [7, 8, 9]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def test_every_architecture_is_among_the_cases():
    assert {model_type for model_type, _ in TINY.values()} == ARCHITECTURES.keys()


def values_alone(pair, prompt, more=()):
    """transformers' values for a prompt that `more` tokens follow, on the decoder's side."""
    if not pair.ours.is_encoder_decoder:
        inputs = {"input_ids": torch.tensor([[*prompt, *more]])}
    else:
        fed = torch.tensor([[pair.ours.decoder_start_token_id, *more]])
        inputs = oracle.their_inputs(pair.theirs, prompt) | {"decoder_input_ids": fed}
    return hooks.values_alone(pair.theirs, hooks.sites_of(pair.ours), **inputs)


def assert_same_value(ours, theirs, site):
    """A pattern of ours goes on with zeros for the keys that its row lacks."""
    if "pattern" in site:
        theirs = np.pad(theirs, ((0, 0), (0, 0), (0, ours.shape[-1] - theirs.shape[-1])))
    np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, err_msg=site, **CLOSE)


@oracle.architectures("gemma3", "qwen3_5", "t5")
def test_each_site_equals_a_hook(name):
    pair = oracle.tiny(name)
    model, inputs = pair.ours, oracle.inputs(pair.theirs, PROMPTS, side="left")
    more = OUTPUT * model.is_encoder_decoder
    if more:
        inputs["decoder_input_ids"] = [model.decoder_start_token_id, *more]
    expected, sites = [values_alone(pair, prompt, more) for prompt in PROMPTS], hooks.sites_of(model)
    assert {"input", "block"} < sites.keys()
    for layer in range(max(map(max, sites.values())) + 1):
        asked = [site for site, layers in sites.items() if layer in layers]
        for site, values in decode.activations(model, sites=asked, layers=[layer], **inputs).items():
            declared = (model.encoder_site_shapes if "." in site else model.site_shapes)[layer][site.split(".")[-1]]
            assert values.shape[2:] == (1, *(size or values.shape[-1] for size in declared)), site
            for ours, theirs in zip(np.asarray(values), expected, strict=True):
                padding = len(ours) - len(theirs[site][layer])
                assert not ours[:padding].any()
                assert_same_value(ours[padding:, 0], theirs[site][layer], site)


@pytest.mark.parametrize("name", ["nemotron_h", "deepseek_v3", "gpt_oss"])
def test_a_site_that_a_block_lacks_is_an_error(name):
    model = oracle.tiny(name).ours
    having = hooks.sites_of(model)
    for site in ("attention", "feed_forward", "heads", "neurons", "pattern", "cross_heads"):
        for layer in set(range(len(model.site_shapes))) - set(having.get(site, ())):
            reason = f"block {layer} has no such site" if site in having else "this model's are"
            with pytest.raises(ValueError, match=f"'{site}'.*{reason}"):
                decode.activations(model, PROMPTS, site, layers=[layer])
            with pytest.raises(ValueError, match=f"'{site}'.*{reason}"):
                models.intervene(model, change, site, layers=[layer])


def changed(xp, strength, value, layer, positions):
    """A change that differs by feature, layer and position. `value` is `[..., tokens, features]`."""
    wave = xp.cos(xp.arange(value.shape[-1]) + layer)
    return value * (1 + 0.5 * strength * wave) + 0.3 * strength * wave * (positions[..., None] % 2)


def change(strength, value, layer, positions):
    return changed(jnp, strength, value.reshape(*positions.shape, -1), layer, positions).reshape(value.shape)


def their_change(site, layer, value):
    return changed(torch, 1.0, value, layer, torch.arange(len(value)))


@oracle.architectures("gemma3", "t5")
def test_generation_under_each_site_equals_that_under_a_hook(name):
    pair, settings = oracle.tiny(name), {"max_new_tokens": 5}
    sites = hooks.sites_of(pair.ours)
    sites = {site: layers for site, layers in sites.items() if not site.endswith(("input", "pattern"))}
    (plain,) = oracle.generate_alone(pair.theirs, PROMPTS[0], **settings)
    # The hook must get every token. For the last logits alone, Gemma 4 gives its last blocks only the last token.
    whole_passes = {"use_cache": False} | ({} if pair.ours.is_encoder_decoder else {"logits_to_keep": 0})
    for chosen in sites:
        model = pair.ours
        for site, layers in sites.items():  # The others have a strength of 0, so that all share one compilation.
            model = models.intervene(model, jax.tree_util.Partial(change, float(site == chosen)), site, layers=layers)
        out = decode.generate(model, **oracle.inputs(pair.theirs, PROMPTS), **settings)
        with hooks.hooked(pair.theirs, {chosen: sites[chosen]}, their_change):
            oracle.assert_matches(out, pair.theirs, PROMPTS, **whole_passes, **settings)
        assert abs(out.scores[0, 0] - plain.score) > 1e-3, chosen


@oracle.architectures("t5")
def test_attention_along_each_beam(name):
    pair = oracle.tiny(name)
    layers, inputs = hooks.sites_of(pair.ours).get("pattern"), oracle.inputs(pair.theirs, PROMPTS)
    if layers is None:
        with pytest.raises(ValueError, match="return_attention asks for the site 'pattern'"):
            decode.generate(pair.ours, **inputs, max_new_tokens=6, return_attention=True)
        return
    config = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 6, "output_attentions": True}
    asked = None if len(layers) == len(pair.ours.site_shapes) else layers
    out = decode.generate(pair.ours, **inputs, generation_config=config, return_attention=asked)
    fields = {"pattern": "attention"} | ({"cross_pattern": "cross_attention"} if pair.ours.is_encoder_decoder else {})
    assert out.attention.shape[-1] == (1 if pair.ours.is_encoder_decoder else 7) + 5
    for b, (prompt, results) in enumerate(zip(PROMPTS, out.tolist(), strict=True)):
        for n, tokens in enumerate(results):
            expected = values_alone(pair, prompt, tokens[:-1])
            for site, field in fields.items():
                ours = np.asarray(getattr(out, field))[b, n]
                assert not ours[len(tokens) :].any()
                for at, layer in enumerate(layers):
                    assert_same_value(ours[: len(tokens), at], expected[site][layer][-len(tokens) :], site)
    scored = decode.score(pair.ours, **inputs, targets=out.tokens, target_mask=out.mask, return_attention=layers)
    for field in fields.values():
        np.testing.assert_allclose(getattr(scored, field), getattr(out, field), **CLOSE)


@torch.no_grad()
def test_a_state_can_be_the_next_input():
    pair, prompt = oracle.tiny("llama"), PROMPTS[0]
    vectors = pair.theirs.get_input_embeddings()(torch.tensor([prompt]))
    prefix, state = decode.prefill(pair.ours, prompt[:-1]), vectors[:, -1:].numpy()
    for _ in range(3):
        given = {"embeddings": state, "prefix": prefix}
        seen, prefix = (
            decode.activations(pair.ours, sites=["block", "pattern"], **given),
            decode.prefill(pair.ours, **given),
        )
        state = seen["block"][:, :, -1]
        expected = hooks.values_alone(pair.theirs, {"block": [1], "pattern": [0, 1]}, inputs_embeds=vectors)
        np.testing.assert_allclose(seen["pattern"][0, :, 1], expected["pattern"][1][-1:], **CLOSE)
        vectors = torch.cat([vectors, torch.tensor(expected["block"][1][None, -1:])], dim=1)
        np.testing.assert_allclose(state, vectors[:, -1:], rtol=1e-4, atol=1e-3)

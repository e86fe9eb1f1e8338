"""Each site of a block, as a hook on the module of transformers that computes it."""

import contextlib
import re

import torch

_OUT = r"(self_attn|linear_attn|mixer|attn|attention|SelfAttention)\.(o_proj|out_proj|c_proj|dense|o)"
_CROSS_OUT = r"encoder_attn\.out_proj|EncDecAttention\.o"
MODULES = {
    "heads": [_OUT],
    "attention": [_OUT],
    "cross_heads": [_CROSS_OUT],
    "cross_attention": [_CROSS_OUT],
    "neurons": [r"(mlp|mixer)\.(down_proj|c_proj|dense_4h_to_h)|fc2|DenseReluDense\.wo"],
    "feed_forward": ["post_feedforward_layernorm", "mlp|mixer|fc2|DenseReluDense"],
}
"""For each site, the ends of the names that its module may have in a block. The first pattern that matches counts."""

_INPUTS = {"input", "heads", "cross_heads", "neurons"}  # These are their module's input, and the others its output.


def sites_of(ours):
    """Each site that our model declares, with the blocks that have it."""
    stacks = {"": ours.site_shapes, "encoder.": ours.encoder_site_shapes or ()}
    return {
        start + site: [at for at, own in enumerate(blocks) if site in own]
        for start, blocks in stacks.items()
        for block in blocks
        for site in block
    }


def _module(theirs, site, layer):
    stack = theirs.get_encoder() if site.startswith("encoder.") else theirs.get_decoder()
    block = next(part for part in stack.modules() if isinstance(part, torch.nn.ModuleList))[layer]
    if (site := site.removeprefix("encoder.")) in ("input", "block"):
        return block
    if site == "attention" and hasattr(block, "post_feedforward_layernorm"):  # Elsewhere this name is the MLP's norm.
        return block.post_attention_layernorm
    named = list(block.named_modules())
    return next(part for end in MODULES[site] for name, part in named if re.search(rf"(^|\.)({end})$", name))


@contextlib.contextmanager
def hooked(theirs, sites, function):
    """For a batch of one, `function(site, layer, value)` replaces the `[tokens, features]` value of each site."""

    def hook(site, layer):
        def replaced(given):
            value = given[0] if isinstance(given, tuple) else given
            scale = getattr(theirs.config, "residual_multiplier", 1) if site in ("attention", "feed_forward") else 1
            value = function(site, layer, scale * value.reshape(-1, value.shape[-1])).reshape(value.shape) / scale
            return (value, *given[1:]) if isinstance(given, tuple) else value

        if site.removeprefix("encoder.") in _INPUTS:
            return _module(theirs, site, layer).register_forward_pre_hook(lambda _, inputs: replaced(inputs))
        return _module(theirs, site, layer).register_forward_hook(lambda _, __, output: replaced(output))

    with contextlib.ExitStack() as stack:
        for site, layers in sites.items():
            for layer in layers:
                stack.enter_context(hook(site, layer))
        yield


@torch.no_grad()
def values_alone(theirs, sites, **inputs):
    """For each site of `sites_of`, a dict from each layer to its `[tokens, ...]` value in a batch of one."""
    found = {site: {} for site in sites}

    def keep(site, layer, value):
        found[site][layer] = value.clone().numpy()
        return value

    with hooked(theirs, {site: layers for site, layers in sites.items() if "pattern" not in site}, keep):
        out = theirs(**inputs, output_attentions=True, use_cache=False)
    own = "decoder_attentions" if theirs.config.is_encoder_decoder else "attentions"
    for site, field in {
        "pattern": own,
        "cross_pattern": "cross_attentions",
        "encoder.pattern": "encoder_attentions",
    }.items():
        if site in sites:
            weights = [each[0].transpose(0, 1).numpy() for each in out[field] if each is not None]
            found[site] = dict(zip(sites[site], weights, strict=True))
    return found

"""What the compiler makes of the loop."""

import copy
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import toys
from support.compiled.abstract import abstract_weight
from support.compiled.hlo import Program
from support.compiled.pages import pass_arguments, traced_pass
from support.oracles.searches import STRATEGIES
from support.paged import kernel_in_use

from benchmarks.tiny import TINY
from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._formats.saved import NAMES
from jaxgen.models._kernels.paged import hopper, tpu

KEY = jax.random.key(0)
IDS = np.ones((2, 5), np.int32)

TRANSFORMS = {
    "after": [[1, 2], tx.min_new_tokens(2)],
    "allow_tokens": [[1, 2, 3]],
    "bad_words": [[[1, 2], [4]]],
    "dry": [0.8],
    "epsilon": [0.01],
    "p_less": [],
    "top_n_sigma": [1.0],
    "whisper_timestamps": [4000, 3000],
    "xtc": [0.5, 0.1],
    "eta": [0.01],
    "exponential_length_decay": [(1, 1.1)],
    "force_first": [1],
    "force_last": [3],
    "frequency_penalty": [0.1],
    "min_length": [2],
    "min_new_tokens": [2],
    "min_p": [0.1],
    "no_repeat_ngram": [2],
    "presence_penalty": [0.1],
    "remove_invalid": [],
    "renormalize": [],
    "repetition_penalty": [1.1],
    "sequence_bias": [{(1, 2): 1.0}],
    "source_no_repeat_ngram": [2],
    "source_repetition_penalty": [1.1],
    "suppress_at_start": [[1]],
    "suppress_tokens": [[2]],
    "temperature": [0.7],
    "thinking_budget": [2, [5, 6]],
    "top_h": [0.5],
    "top_k": [5],
    "top_p": [0.9],
    "typical": [0.9],
}


def callbacks(model, **options):
    leaves, structure = jax.tree.flatten(model)

    def run(leaves, ids, key):
        return jax.tree.leaves(decode.generate(structure.unflatten(leaves), ids, max_new_tokens=4, key=key, **options))

    module = jax.export.export(jax.jit(run), platforms=["cuda", "tpu"])(leaves, IDS, KEY).mlir_module()
    assert "stablehlo.while" in module
    return re.findall(r"custom_call @\S*callback|stablehlo\.(?:send|recv|outfeed)", module)


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_lowers_for_gpu_and_tpu_with_no_callback(name):
    assert not callbacks(toys.transformer(dtype="bfloat16"), strategy=STRATEGIES[name])


def test_every_transform_lowers_for_gpu_and_tpu_with_no_callback():
    assert set(TRANSFORMS) == set(tx.__all__) - {"Context", "Setup", "Transform", "chain"}
    chain = tx.chain(*(getattr(tx, name)(*arguments) for name, arguments in TRANSFORMS.items()))
    model = toys.transformer("t5", vocab_size=5000)
    assert not callbacks(model, strategy=decode.Sample(), transform=chain, draft=decode.PromptLookup())


@pytest.mark.parametrize(
    ("name", "quantized"), [("gpt_oss", "mxfp4"), ("deepseek_v3", "fp8"), ("nemotron_h", "nf4"), ("gemma4", "int4")]
)
def test_each_kind_of_layer_and_format_lowers_for_gpu_and_tpu_with_no_callback(name, quantized):
    (kind,), (model_type, settings) = (kind for kind in NAMES if NAMES[kind] == quantized), TINY[name]
    weights = blueprint({"model_type": model_type, "vocab_size": toys.VOCAB, **settings})
    assert not callbacks(jax.tree.map(lambda stored: abstract_weight(stored, kind), weights))


def test_a_callback_would_be_noticed():
    def on_the_host(logits, context):
        return jax.pure_callback(np.abs, logits, logits)

    with pytest.raises(Exception, match="callback"):
        callbacks(toys.trigram(toys.trigram_table(4)), transform=on_the_host)


def program(model, batch=1, **options):
    run = jax.jit(functools.partial(decode.generate, max_new_tokens=96, key=KEY, **options))
    return run.lower(model, jnp.ones((batch, 16), jnp.int32)).compile().as_text()


@pytest.mark.parametrize(
    "options", [{}, {"strategy": decode.Sample(3)}, {"draft": decode.PromptLookup(3)}], ids=["one", "samples", "draft"]
)
def test_a_step_does_not_copy_the_cache(options):
    one_layer = 4 * 2 * 96 * 64
    text = program(toys.transformer(head_dim=64), **options)
    assert not Program(text).moves("f32", one_layer, {"copy"})


def test_a_copy_of_the_cache_would_be_noticed():
    """A step that must keep the old cache until it has read the new one."""

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Copying(decode.Model):
        inner: decode.Model
        vocab_size = toys.VOCAB

        def init_cache(self, batch, slots, encoded=None):
            return self.inner.init_cache(batch, slots)

        def __call__(self, tokens, positions, mask, cache):
            hidden, new = self.inner(tokens, positions, mask, cache)
            return hidden + self.inner(hidden.argmax(axis=-1), positions, mask, cache)[0], new

        def logits(self, hidden):
            return self.inner.logits(hidden)

    assert Program(program(Copying(toys.transformer(head_dim=64)))).moves("f32", 4 * 2 * 96 * 64, {"copy"})


def test_no_step_sorts_the_vocabulary():
    chain = tx.chain(tx.top_k(50), tx.top_p(0.9), tx.typical(0.9), tx.min_p(0.1, 2), tx.top_h(0.5))
    text = program(toys.transformer(vocab_size=5000), strategy=decode.Beam(2), transform=chain, top_logprobs=3)
    assert not Program(text).moves("f32", 4 * 5000, {"sort"})


@pytest.mark.parametrize("cache_dtype", [None, "int8"])
def test_the_passes_of_the_engine_lower_for_gpu_and_tpu(cache_dtype):
    model = copy.copy(toys.transformer(dtype="bfloat16"))
    model.cache_dtype = cache_dtype
    for text in lowered_passes(model, "cuda", "tpu"):
        assert not re.findall(r"custom_call|stablehlo\.if\b", text)
    assert not callbacks(model, strategy=decode.Beam(2))


@pytest.mark.parametrize(("kernel", "call"), [(tpu, "tpu_custom_call"), (hopper, "mosaic_gpu")])
def test_the_passes_lower_with_a_kernel(kernel, call):
    model = toys.transformer(dtype="bfloat16", head_dim=128)
    chip = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu"))
    with kernel_in_use(kernel, is_checked=False), jax.sharding.use_abstract_mesh(chip):
        for text in lowered_passes(model, kernel.PLATFORM):
            assert call in text and "stablehlo.while" not in text


def lowered_passes(model, *platforms):
    """A step of decoding, and a chunk of a prefill."""
    for new in (1, 128):
        sizes = {"rows": 4, "pages": 8, "page_size": 128, "width": 4, "new": new}
        arguments = jax.eval_shape(functools.partial(pass_arguments, **sizes), model)
        yield traced_pass(model, arguments, 128).lower(lowering_platforms=platforms).as_text()

"""The Hopper kernel in Pallas's interpreter, with race detection. That needs jax 0.12, so the wheel's lane runs it."""

import functools
import warnings

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params
from support import toys
from support.paged import in_numpy, kernel_on_the_cpu, random_step
from support.requests import result_of, run

from jaxgen import decode
from jaxgen.decode._engine import footprint, prefill
from jaxgen.models._kernels.paged import hopper, plain
from jaxgen.models._kernels.paged.choice import Case


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    options = params.InterpretGPUParams(detect_races=True)
    monkeypatch.setattr(hopper.plgpu, "kernel", functools.partial(hopper.plgpu.kernel, interpret=options))
    monkeypatch.setattr(hopper, "_MOST_SPLITS", 2)  # The interpreter takes its time over each block of threads.
    yield
    assert not gpu_callbacks.get_races().races_found


@pytest.mark.parametrize(
    ("case", "lengths", "has_sinks"),
    [
        (Case("bfloat16", 4, 2, 64, 128, 1), [0, 3, 130, 700], False),
        (Case("float16", 2, 1, 128, 64, 40, window=100, soft_cap=4.0), [400, 0, 5], True),
    ],
)
def test_it_equals_the_plain_form(case, lengths, has_sinks):
    pool, step = random_step(hopper, case, lengths, has_sinks=has_sinks)
    assert hopper.serves(pool, step) and np.isnan(np.asarray(pool.keys, "f4")).any()
    ours, expected = (jax.jit(form.attend)(pool, step)[1] for form in (hopper, plain))
    rounding = 8 * float(jax.numpy.finfo(case.dtype).eps)
    np.testing.assert_allclose(ours[step.mask], expected[step.mask], atol=rounding / 2)
    np.testing.assert_allclose(ours[step.mask], in_numpy(pool, step), atol=rounding)
    assert np.isfinite(ours[lengths.index(0)]).all()


def test_an_engine_gives_the_tokens_of_generate(monkeypatch):
    for module in (footprint, prefill):
        monkeypatch.setattr(module, "page_size", lambda: 64)
    monkeypatch.setattr(hopper, "_MOST_SPLITS", 1)
    sizes = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = jax.tree.map(lambda weight: weight.astype("float16"), toys.transformer(**sizes))
    options = {"strategy": decode.Sample(3), "key": jax.random.key(0), "max_new_tokens": 3, "eos_token_id": ()}
    asked = {"input_ids": np.arange(200) % 19 + 4, **options}
    calls, weighed = [], hopper.weighed
    monkeypatch.setattr(hopper, "weighed", lambda *given: calls.append(given[1].queries.shape) or weighed(*given))
    with kernel_on_the_cpu(hopper), warnings.catch_warnings(action="error", category=UserWarning):
        (result,) = map(result_of, run(decode.Engine(model, batch_size=1), [asked]))
    expected = decode.generate(model, **asked)
    assert result.tolist() == expected.tolist() and {shape[2] for shape in calls} >= {1, 4}  # Rows, and tiles of them.
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=0.02)

"""What each work-around of the CPU compiler gains, against the plain form of the same computation.

Those that save memory, or that serve an accelerator, are held by `tests/models/kernels/test_workarounds.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.features import speedup
from benchmarks.report import Row
from benchmarks.workloads import CONFIGS, SMOLLM2
from jaxgen import decode
from jaxgen._core import programs
from jaxgen.decode import ByRow
from jaxgen.models._checkpoints.random import random_model
from jaxgen.models._formats import packed, quantized
from jaxgen.models._formats.int4 import to_int4
from jaxgen.models._formats.int8 import to_int8
from jaxgen.models._kernels import attention, matmul, segments
from jaxgen.models._kernels.delta_rule import HeadInputs, delta_rule
from jaxgen.models._kernels.segments import Pattern, Segment, plain
from jaxgen.models._layers import rotary
from jaxgen.models._lora import by_row


def workarounds() -> list[Row]:
    random = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return [*_of_products(random), *_of_layers(random), *_of_compiling()]


def _of_products(random: Callable[..., np.ndarray]) -> Iterator[Row]:
    weight = random((4096, 1024))
    bfloat16, int8 = weight.astype("bfloat16"), to_int8(weight).replace(dtype=np.float32)

    def product(rows: int, weight: Any, **plain: Any) -> float:
        return _gain(quantized.project, _project_with(**plain), random((rows, 1024)), weight)

    def layers(project: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda x, weights: functools.reduce(project, weights, x)

    small = [random((768, 768)) / 28 for _ in range(48)]
    yield Row(
        "One row times small weights, in quarters against whole",
        _gain(layers(quantized.project), layers(_project_with(_LEAST_THREADED_SIZE=0)), random((1, 768)), small),
    )
    yield Row(
        "8 rows, with the weight on the left against the right", product(8, weight, _few_rows_on_cpu=matmul._plain)
    )
    yield Row("5 rows, padded to 8 against as they are", product(5, weight, _padded_rows=lambda rows: rows))
    widened, native = (_project_with(multiplies_bfloat16=lambda has=has: has) for has in (False, True))
    yield Row(
        "128 rows times bfloat16, in float32 against bfloat16", _gain(widened, native, random((128, 1024)), bfloat16)
    )
    yield Row("One row times int8, in integers against floats", product(1, int8, _FEW_NARROW_ROWS=0))
    row, int4 = random((1, 1024)), to_int4(weight).replace(dtype=np.float32)
    yield Row(
        "One row times int4, as it is decoded against after",
        _gain(quantized.project, packed._decoded_product, row, int4),
    )
    yield Row("The same by groups against by words", _gain(quantized.project, _project_by_words, row, int4))
    yield Row(
        "16 rows times int4, decoded from a word for each code against from shared words",
        _gain(packed._widened, _widened_by_words, random((16, 1024)), int4),
    )


def _of_compiling() -> Iterator[Row]:
    model = random_model(CONFIGS[SMOLLM2] | {"num_hidden_layers": 1, "vocab_size": 64})

    def first_call(*patches: Any) -> None:
        with contextlib.ExitStack() as stack:
            for patch in (mock.patch.object(programs, "_COMPILED", programs._Kept()), *patches):
                stack.enter_context(patch)
            jax.clear_caches()
            list(decode.generate_many(model, [[1] * 20], batch_size=1, max_new_tokens=2))

    plain_forms = {
        "with the quick options against XLA's own": mock.patch.object(programs, "compiler_options", lambda size: {}),
        "tracing a CPU's forms against all": mock.patch.object(programs, "for_these_devices", contextlib.nullcontext),
    }
    for name, patch in plain_forms.items():
        yield Row(f"A first call of the engine, {name}", speedup(functools.partial(first_call, patch), first_call))


def _of_layers(random: Callable[..., np.ndarray]) -> Iterator[Row]:
    state, token = random((8, 16, 128, 128)), HeadInputs(*(random((8, 16, 1, n)) for n in (128, 128, 128, 1, 1)))
    yield Row("A step of the delta rule against its definition", _gain(delta_rule, _by_definition, state, token))

    rope = rotary.Rotary(tuple(10000 ** -(np.arange(32) / 32)))
    yield Row(
        "RoPE for 512 tokens of 9 heads, with its sines stored against fused",
        _gain(
            rope.__call__,
            mock.patch.object(rotary, "_stored", lambda x: x)(rope.__call__),
            random((512, 9, 64)),
            np.arange(512),
        ),
    )

    bank = ByRow((random((17, 16, 576)), random((17, 16, 3072))), np.arange(16))
    yield Row(
        "16 rows with an adapter each, one by one against gathered",
        _gain(by_row.row_by_row, by_row.gathered, random((16, 576)), bank),
    )

    queries, keys = random((16, 3, 1, 3, 64)), random((16, 3, 1, 128, 64))
    usual = mock.patch.object(segments, "_FEW_QUERIES", 0)(segments._scores)
    yield Row(
        "Scores of 3 queries, with the keys on the left against the right",
        _gain(segments._scores, usual, queries, keys),
    )

    def skipping(filled: list[int], slots: int) -> float:
        rows, lengths = len(filled), np.array(filled)
        keys, values = random((2, rows, 12, 1, slots, 64))
        held = Segment(keys, values, np.arange(slots)[None], np.ones((1, 1, slots), bool), lengths)
        arguments = random((rows, 1, 1, 12, 64)), lengths[:, None, None] - 1, [held], Pattern(causal=True)
        return _gain(attention.attend, plain, *arguments)

    yield Row("Attention to 100 tokens in 1,024 slots, over a span against all", skipping([100], 1024))
    yield Row("5 rows of 160 tokens in 8 x 512 slots, by blocks against all", skipping([160] * 5 + [0] * 3, 512))


def _gain(ours: Callable[..., Any], plain: Callable[..., Any], *arguments: Any) -> float:
    def compiled(function: Callable[..., Any]) -> Callable[[], Any]:
        jax.clear_caches()  # Or the second form would reuse the first one's traces.
        return functools.partial(jax.jit(function).lower(*arguments).compile(), *arguments)

    arguments = jax.device_put(arguments)
    return speedup(compiled(plain), compiled(ours), rounds=30)


def _project_with(**replaced: Any) -> Callable[..., jax.Array]:
    """`project`, traced with some of its module's names replaced."""

    def project(x: jax.Array, weight: Any) -> jax.Array:
        with mock.patch.multiple(matmul, **replaced):
            return quantized.project(x, weight)

    return project


def _project_by_words(x: jax.Array, weight: Any) -> jax.Array:
    with mock.patch.object(type(weight), "words_per_run", 1):
        return quantized.project(x, weight)


def _widened_by_words(x: jax.Array, weight: Any) -> jax.Array:
    return matmul.widened_on_cpu(x, weight, type(weight).decoded)


def _by_definition(state: jax.Array, token: HeadInputs) -> tuple[jax.Array, jax.Array]:
    state *= jnp.exp(token.log_decays)
    state += token.keys.mT * token.rates * (token.values - token.keys @ state)
    return state, token.queries @ state

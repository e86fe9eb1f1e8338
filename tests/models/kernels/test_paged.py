"""The forms of attention over pages, against NumPy and against each other, and how a kernel comes to be trusted."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from support import toys
from support.paged import in_numpy, kernel_on_the_cpu, random_step
from support.requests import result_of, run

import jaxgen
from jaxgen import decode
from jaxgen.models._kernels.paged import choice, plain, tpu
from jaxgen.models._kernels.paged.choice import Case
from jaxgen.models._kernels.paged.layouts import InterleavedPages

WIDE_HEADS = {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}


def reference(queries, *arrays, **options):
    """The reference function of the TPU's kernel, after the kernel's own checks of its input."""

    def on_host(*arrays):
        ragged.dynamic_validate_inputs(*arrays, **options)
        queries, _, lengths, _, starts, (count,) = arrays
        assert count > 0 and (np.diff(starts[: count + 1]) > 0).all() and (lengths[:count] > 0).all()
        with jax.disable_jit():
            mixed = np.asarray(ragged.ref_ragged_paged_attention(*arrays, **known))
        return np.pad(mixed, [(0, len(queries) - len(mixed)), (0, 0), (0, 0)], constant_values=np.nan)

    known = {name: options[name] for name in ("sliding_window", "soft_cap")}
    return jax.pure_callback(on_host, queries, queries, *arrays)


@pytest.fixture
def tpu_kernel(monkeypatch):
    monkeypatch.setattr(tpu, "ragged_paged_attention", reference)
    with kernel_on_the_cpu(tpu):
        yield


CASES = [Case("float32", 4, 2, 128, 8, 1), Case("float32", 2, 2, 128, 8, 5, window=11, soft_cap=2.0)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", [plain._on_a_cpu, plain._on_an_accelerator])
@pytest.mark.parametrize("layout", [None, tpu])
def test_the_plain_forms(case, form, layout):
    attend = jax.jit(form)
    pool, step = random_step(layout, case, [0, 3, 600, 9, 41], has_sinks=case.new > 1)
    np.testing.assert_allclose(attend(pool, step)[1][step.mask], in_numpy(pool, step), atol=2e-5)


@pytest.mark.usefixtures("tpu_kernel")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("lengths", [[0, 3, 0, 9, 41], [0, 0]])
def test_our_side_of_the_tpu_kernel(case, lengths):
    pool, step = random_step(tpu, case, lengths)
    assert isinstance(pool, InterleavedPages) and tpu.serves(pool, step)
    written, mixed = jax.jit(tpu.attend)(pool, step)
    np.testing.assert_allclose(mixed[step.mask], in_numpy(pool, step), atol=2e-5)
    np.testing.assert_array_equal(written.both, step.write(pool).both)
    assert np.isfinite(mixed).all()


@pytest.mark.usefixtures("tpu_kernel")
def test_on_a_tpu_a_nan_reaches_only_later_queries():
    pool, step = choice.example(tpu, CASES[1], [9])
    step = step.replace(new=(step.new[0].at[0, 0, 0, 3].set(jnp.nan), step.new[1]))
    written, mixed = jax.jit(tpu.attend)(pool, step)
    assert np.isnan(mixed).any(axis=(0, 1, 3, 4)).tolist() == [False, False, False, True, True]
    assert np.isnan(written.both).sum() == 128


def test_the_engine_on_a_mesh_with_the_tpus_layout(tmp_path, monkeypatch):
    """JAX cannot run the reference from several devices at once, so the plain form reads the kernel's pages."""
    jaxgen.save_model(toys.transformer(**WIDE_HEADS), tmp_path)
    model = jaxgen.load_model(tmp_path, mesh=jax.make_mesh((2, 2), ("data", "model")))
    options = {"max_new_tokens": 4, "eos_token_id": ()}
    prefix = decode.prefill(model, [[5, 6, 7]])
    asked = [
        {"input_ids": np.arange(40) % 19 + 4, "strategy": decode.Beam(2), **options},
        {"input_ids": [8], "prefix": prefix, "return_prefix": True, **options},
    ]
    monkeypatch.setattr(tpu, "serves", lambda pool, step: False)
    with kernel_on_the_cpu(tpu):
        engine = decode.Engine(model, batch_size=2)
        results = list(map(result_of, run(engine, asked)))
        assert engine._runner._admission.pool.layers[0]._pool.both.sharding.spec[:2] == ("data", "model")
    expected = [decode.generate(model, **one) for one in asked]
    later = [decode.generate(model, prefix=each[1].prefix, **options) for each in (results, expected)]
    toys.assert_same(*([each.replace(prefix=None) for each in some] for some in (results, expected)))
    toys.assert_same(*later)


def engine_tokens(model):
    asked = [{"input_ids": np.arange(length) % 19 + 4, "max_new_tokens": 3, "eos_token_id": ()} for length in (40, 3)]
    results = list(map(result_of, run(decode.Engine(model, batch_size=2), asked)))
    toys.assert_same(results, [decode.generate(model, **one) for one in asked])


def test_a_kernel_that_agrees_is_used_after_its_check(monkeypatch):
    rows = []

    def attend(pool, step):
        rows.append(len(step.mask))
        return plain.attend(pool, step)

    monkeypatch.setattr(tpu, "attend", attend)
    with kernel_on_the_cpu(tpu), warnings.catch_warnings(action="error"):
        engine_tokens(toys.transformer(**WIDE_HEADS))
    assert len(rows) >= 4  # A check and a use, for prefill and for decoding.


def wrong_page(pool, step):
    return plain.attend(pool, step.replace(table=step.table.replace(pages=step.table.pages.at[:, 2].set(0))))


def no_compilation(pool, step):
    raise NotImplementedError("no such instruction")


@pytest.mark.parametrize(("attend", "cause"), [(wrong_page, "differs"), (no_compilation, "no such instruction")])
def test_a_faulty_kernel_is_left_out_with_one_warning(attend, cause, monkeypatch):
    monkeypatch.setattr(tpu, "attend", attend)
    with kernel_on_the_cpu(tpu), pytest.warns(UserWarning, match=cause) as caught:
        engine_tokens(toys.transformer(**WIDE_HEADS))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "name"),
    [("tpu", "TPU v5 lite", None, "tpu"), ("gpu", "NVIDIA H200", "9.0", "hopper"), ("gpu", "NVIDIA A100", "8.0", None)],
)
def test_which_device_has_a_kernel(platform, kind, capability, name, monkeypatch):
    device = type("Device", (), {"platform": platform, "device_kind": kind, "compute_capability": capability})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.delenv("JAXGEN_KERNELS", raising=False)
    kernel = choice.kernel_here()
    assert (kernel and kernel.__name__.rpartition(".")[2]) == name
    monkeypatch.setenv("JAXGEN_KERNELS", "0")
    assert choice.kernel_here() is None

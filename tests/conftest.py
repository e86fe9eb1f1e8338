import gc
import importlib
import os

import jax
import jaxtyping
import pytest
from hypothesis import HealthCheck, settings
from support.compiled import shapes

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# On some CPUs, importing bitsandbytes would download a kernel and run it.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")

if os.environ.get("JAXGEN_TEST_SHAPES"):
    jaxtyping.install_import_hook("jaxgen", f"{shapes.__name__}.checked")

# Parity with PyTorch needs true float32 products, which are not the default on GPU and TPU.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 8)


def _start_backend_with_quick_compiles():
    """The tests compile hundreds of tiny programs, which takes a third as long without machine-code optimisation.

    Programs that tests start in a process of their own get the compiler as users have it, and so does every test under
    `JAXGEN_TEST_OPTIMIZED=1`.
    """
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", " ".join([*flags, os.environ.get("XLA_FLAGS", "")]))
        jax.jit(lambda: 0)()
        importlib.import_module("jaxgen._core.platforms").compiler_options(0)  # It will leave these flags alone.


if not os.environ.get("JAXGEN_TEST_OPTIMIZED"):
    _start_backend_with_quick_compiles()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The imported libraries hold millions of objects, which every full collection of garbage would visit again."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 20)  # Tracing makes many objects and few cycles.


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each compiled program holds memory mappings, and a process may only have so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that gains the function's name each time XLA is asked for a program."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)

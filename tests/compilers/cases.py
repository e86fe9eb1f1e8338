"""What is compiled, from abstract weights, and what is asked of each program."""

import argparse
import contextlib
import dataclasses
import itertools
import math
import sys

import jax
import numpy as np
from support.compiled.abstract import abstract_weight
from support.compiled.hlo import PageReads, Program
from support.compiled.pages import pass_arguments, traced_pass
from support.paged import kernel_in_use

from benchmarks.report import line, table
from benchmarks.workloads import CONFIGS, LLAMA_8B
from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen._core.memory import size_of
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._formats.fp8 import Fp8
from jaxgen.models._formats.int4 import Int4
from jaxgen.models._formats.int8 import Int8
from jaxgen.models._formats.mxfp4 import Mxfp4
from jaxgen.models._formats.packed import Packed

LLAMA = CONFIGS[LLAMA_8B]
MIXTURE = {
    **LLAMA,
    "model_type": "mixtral",
    "intermediate_size": 768,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "vocab_size": 201088,
}
MOONLIGHT_16B = {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 1,
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "n_shared_experts": 2,
    "num_attention_heads": 16,
    "num_experts_per_tok": 6,
    "num_hidden_layers": 27,
    "num_local_experts": 64,
    "q_lora_rank": None,
    "topk_group": 1,
    "vocab_size": 163840,
}
PROMPT, NEW, SHARED, PREFILL_SLOTS = 512, 512, 2048, 8192
MOST_TRAFFIC = 1.15
"""Times the least possible. It catches a copy that is not known by its shape."""
MOST_GPU_CASE_TRAFFIC = 1.2
"""Their weights are smaller, so what else a step moves counts for more."""
MOST_PLAIN_TRAFFIC = 1.35
"""The plain form of attention over pages writes and reads each page's scores, weights and partial result."""
LONG_PROMPT = 32768
PAGE = 128


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    batch: int
    strategy: decode.Strategy | None = dataclasses.field(default_factory=decode.Greedy)  # Prefill has none.
    transform: tx.Transform | None = None
    config: dict = dataclasses.field(default_factory=lambda: LLAMA)
    format: type | None = None
    cache_dtype: str | None = None
    shared: int = 0
    mean_tokens: int = 0  # For the engine's step, whose rows have log-normal lengths. Each eight have `shared` more.
    has_kernel: bool = False

    @property
    def lengths(self):
        """The tokens that each of the engine's rows attends to. Those of a prefill hold the end of one prompt."""
        if self.strategy is None:
            return LONG_PROMPT - PAGE * np.arange(self.batch)
        lengths = np.random.default_rng(0).lognormal(0, 1, self.batch)
        return self.shared + np.clip(lengths * self.mean_tokens / lengths.mean(), 16, 8192 - self.shared).astype(int)

    def slots_read(self, block):
        """By the rows for themselves and by their tiles, in whole blocks."""
        return int((-(-(self.lengths - self.shared) // block) * block).sum()), self.shared * self.batch // 8

    @property
    def pages(self):
        """Those of the pool: twice a prime, so that no other array has its size."""
        needed = LONG_PROMPT // PAGE if self.strategy is None else sum(self.slots_read(PAGE)) // PAGE
        return 2 * next(n for n in itertools.count(needed // 2 + 1) if all(n % d for d in range(2, n)))


LONG_LLAMA = {**LLAMA, "max_position_embeddings": LONG_PROMPT}
ENGINE_CASES = [
    Case("engine", 64, mean_tokens=2000),
    Case("engine", 256, mean_tokens=1000),
    Case("engine, groups", 64, mean_tokens=500, shared=SHARED),
    Case("engine, prefill", 8, None, config=LONG_LLAMA, mean_tokens=LONG_PROMPT),
]

CASES = [
    Case("prefill", 1, None),
    Case("greedy", 1),
    Case("top-p", 16, decode.Sample(), tx.top_p(0.9)),
    Case("beam 4", 4, decode.Beam(4)),
    Case("int8", 1, format=Int8),
    Case("int8", 16, format=Int8),
    Case("shared prefix", 16, shared=SHARED),
    *ENGINE_CASES,
    *(dataclasses.replace(case, name=f"{case.name}, kernel", has_kernel=True) for case in ENGINE_CASES),
    Case("8-bit cache", 16, cache_dtype="int8"),
    Case("8-bit cache in pages", 64, cache_dtype="int8", mean_tokens=2000),
    Case("experts", 1, config=MIXTURE),
    Case("experts", 16, config=MIXTURE),
]
GPU_CASES = [
    Case("int4", 1, format=Int4),
    Case("int4", 16, format=Int4),
    Case("gpt-oss in MXFP4", 1, config=GPT_OSS_20B, format=Mxfp4),
    Case("gpt-oss in MXFP4", 16, config=GPT_OSS_20B, format=Mxfp4),
    Case("latent attention", 1, config=MOONLIGHT_16B),
    Case("latent attention", 16, config=MOONLIGHT_16B),
    Case("latent attention in FP8", 1, config=MOONLIGHT_16B, format=Fp8),
]


def abstract_model(case, layers, sharding_of):
    weights = blueprint({**case.config, "num_hidden_layers": layers})
    weights.cache_dtype = case.cache_dtype
    formats = {weights._output_table.weight.get_value(): Int8} if case.format is Int4 else {}  # As in `load_model`.
    return jax.tree.map(lambda stored: abstract_weight(stored, formats.get(stored, case.format), sharding_of), weights)


def abstract_result(make, model):
    made = jax.jit(make, keep_unused=True).lower(model)
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        made.out_info,
        made.compile().output_shardings,
    )


def compiled_paged_pass(case, model):
    width, new = case.config["max_position_embeddings"] // PAGE, 1 if case.strategy else PAGE
    sizes = {"rows": case.batch, "pages": case.pages, "page_size": PAGE, "width": width, "new": new}
    arguments = abstract_result(lambda model: pass_arguments(model, **sizes), model)
    return traced_pass(model, arguments, PAGE).lower().compile()


def page_reads(case, model, data, model_axis):
    """On one device."""
    if not case.mean_tokens:
        return None
    one_layer = cache_shares(model, 1, model_axis)[: 4 if case.cache_dtype else 2]
    per_slot = sum(math.prod(x.shape) * x.dtype.itemsize for x in one_layer) / data
    sizes = {case.pages // data * PAGE * math.prod(x.shape) * both for x in one_layer for both in (1, 2)}
    return PageReads(sizes, *(per_slot * slots for slots in case.slots_read(64 if case.has_kernel else PAGE)))


def compiled(case, model):
    """The engine's pass, the pass that adds a chunk to a cache in place, or all of `generate`."""
    ids = jax.ShapeDtypeStruct((case.batch, PROMPT), "int32")
    if case.mean_tokens:
        return compiled_paged_pass(case, model)
    if case.strategy is None:
        cache = abstract_result(lambda model: model.init_cache(case.batch, PREFILL_SLOTS), model)

        def prefill(model, ids, positions, cache):
            return model(ids[:, None], positions[:, None], ids[:, None] >= 0, cache)[::-1]

        return jax.jit(prefill, donate_argnums=3).lower(model, ids, ids, cache).compile()

    def generate(model, ids, start, key):
        prefix = decode.prefill(model, start) if case.shared else None
        options = {"strategy": case.strategy, "transform": case.transform, "prefix": prefix, "key": key}
        return decode.generate(model, ids, max_new_tokens=NEW, **options)

    start = jax.ShapeDtypeStruct((1, case.shared), "int32")
    return jax.jit(generate).lower(model, ids, start, jax.eval_shape(jax.random.key, 0)).compile()


def shard_shape(leaf):
    return leaf.sharding.shard_shape(leaf.shape)


def cache_shares(model, slots, model_axis):
    """One device's share of each array of keys or values, for one row, as `[heads, slots, size]`."""
    cache = jax.eval_shape(lambda model: model.init_cache(1, slots), model)
    arrays = [x for x in jax.tree.leaves(cache) if x.ndim == 5]
    return [x.update(shape=(x.shape[1] // math.gcd(x.shape[1], model_axis), *x.shape[3:])) for x in arrays]


def least_bytes(case, model, rows, model_axis):
    """One device's share of the weights that are used, and of a full cache, read once."""

    def size(leaf):
        used = min(1, case.batch * case.config["num_experts_per_tok"] / leaf.shape[0]) if leaf.ndim == 3 else 1
        return used * leaf.dtype.itemsize * math.prod(shard_shape(leaf))

    slots = PREFILL_SLOTS if case.strategy is None else case.shared / rows + PROMPT + case.strategy.width * NEW
    if case.mean_tokens:
        slots = np.mean(case.lengths) if case.strategy else LONG_PROMPT / rows
    cache = rows * sum(math.prod(x.shape) * x.dtype.itemsize for x in cache_shares(model, round(slots), model_axis))
    return cache + sum(map(size, jax.tree.leaves((model.decoder, model.head))))


def copies(case, model, program, rows, model_axis):
    """What writes a matrix of a weight's shape, in any dtype, or many slots of keys or values."""
    used = model.decoder, model.head
    weights = [leaf for leaf in jax.tree.leaves(used) if math.prod(leaf.shape[-2:]) > 2**20]
    shapes = {tuple(sorted(shape[-2:])) for leaf in weights for shape in (leaf.shape, shard_shape(leaf))}
    packed = [x for x in jax.tree.leaves(used, lambda x: isinstance(x, Packed)) if isinstance(x, Packed)]
    decoded = {math.prod(weight.shape[-2:]) for weight in packed}  # Such a matrix may have a word's codes on an axis.
    heads, _, head_size = max(x.shape for x in cache_shares(model, PAGE, model_axis))
    many = rows * heads * head_size * (PREFILL_SLOTS if case.strategy is None else 128)
    if case.mean_tokens and case.strategy is None:  # The plain form of a prefill copies some pages at a time.
        many = case.pages * heads * head_size * PAGE if case.has_kernel else math.inf

    def is_large(dtype, shape):
        is_cache = dtype in ("bf16", "s8") and head_size in shape[-2:] and math.prod(shape) >= many
        return is_cache or tuple(sorted(shape[-2:])) in shapes or any(math.prod(shape[-n:]) in decoded for n in (2, 3))

    return program.writes(is_large)


def check(title, cases, sharding_of, kernel, *, device_bytes, data=1, model_axis=1, counts_kernels=False, more=None):
    """Prints a row for each case, and exits with the faults. `more` finds further ones at the end."""
    parser = argparse.ArgumentParser(description=title)
    parser.add_argument("--layers", type=int, default=sys.maxsize, help="at most so many, which compile sooner")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose name holds this")
    arguments = parser.parse_args()
    if arguments.layers < 2 or not (cases := [case for case in cases if arguments.only in case.name]):
        parser.error("nothing to check: --layers must be at least 2, and --only part of a case's name")

    header = ["Case", "Prompts", "Layers", "Memory", "Moved per step", "Least possible", "Ratio"]
    print(f"{title}, with jax {jax.__version__}.\n")
    print(table(header + ["Kernels per layer", "Conditionals per layer"] * counts_kernels, []), end="")
    faults = []
    for case in cases:
        layers = min(arguments.layers, case.config["num_hidden_layers"])
        model, loops = abstract_model(case, layers, sharding_of), bool(case.strategy and not case.mean_tokens)
        with kernel_in_use(kernel, is_checked=False) if case.has_kernel else contextlib.nullcontext():
            result = compiled(case, model)
            one_layer = compiled(case, abstract_model(case, 1, sharding_of)) if counts_kernels else None
        memory, program = result.memory_analysis(), Program(result.as_text(), loops)
        used = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        used += memory.output_size_in_bytes - memory.alias_size_in_bytes
        shares = -(-case.batch // data), model_axis
        traffic = program.bytes_per_step(page_reads(case, model, data, model_axis))
        least = least_bytes(case, model, *shares)
        cells = [case.name, str(case.batch), str(layers), *(f"{n / 1e9:.2f} GB" for n in (used, traffic, least))]
        cells.append(f"{traffic / least:.2f}")
        if counts_kernels:
            one = Program(one_layer.as_text(), loops)
            added = len(program.kernels) - len(one.kernels), len(program.conditionals) - len(one.conditionals)
            cells += [f"{count / (layers - 1):.1f}" for count in added]
            if case.has_kernel and added[1]:
                faults.append(f"the engine's step for {case.batch} has a conditional in a layer")
        print(line(cells), end="", flush=True)

        name = f"{case.name} for {case.batch}"
        if used > device_bytes:
            faults.append(f"{name} needs {used / 1e9:.1f} GB")
        if found := copies(case, model, program, *shares):
            faults.append(f"{name} copies or widens the cache or a weight {len(found)} times, as in {found[:3]}")
        if case.mean_tokens and memory.alias_size_in_bytes < size_of(cache_shares(model, PAGE, model_axis)) * (
            case.pages // data
        ):
            faults.append(f"{name} does not update the pool in place")
        most = MOST_GPU_CASE_TRAFFIC if case in GPU_CASES else MOST_TRAFFIC
        most = MOST_PLAIN_TRAFFIC if case.mean_tokens and not case.has_kernel else most
        if case.strategy and traffic > most * least:
            faults.append(f"{name} moves {traffic / least:.2f} times the least possible")
    sys.exit("\n".join([*faults, *(more() if more else ())]) or None)

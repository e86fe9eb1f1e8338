"""The sweep of examples/indirect_object.py, which patches each of GPT-2's heads, against hooks in transformers."""

import copy
import functools
from typing import Any

import jax
import numpy as np
import torch
import transformers

import jaxgen
from benchmarks.engines import CORES
from benchmarks.processes import timed
from benchmarks.report import Row
from benchmarks.workloads import GPT2
from examples.indirect_object import NAMES, Task, patched_margins, task_of


@torch.inference_mode()
def hooked_margins(model: Any, task: Task, heads: list[tuple[int, int]], *, keeps_start: bool = False) -> np.ndarray:
    """The margin with each `(layer, head)` patched, from one pass of all the prompts for each.

    With `keeps_start`, the tokens before the first that differs are read once, as the recipe reads them.
    """
    projections, twins = [block.attn.c_proj for block in model.transformer.h], []
    hooks = [each.register_forward_pre_hook(lambda _, inputs: twins.append(inputs[0])) for each in projections]
    model.transformer(torch.tensor(task.swapped), use_cache=False)
    for hook in hooks:
        hook.remove()
    ids, same = torch.tensor(task.ids), keeps_start * (task.ids != task.swapped).any(axis=0).argmax()
    start = model.transformer(ids[:, :same]).cache if same else None
    size = model.config.n_embd // model.config.n_head

    def patch(layer: int, head: int, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        value, own = inputs[0].clone(), slice(head * size, (head + 1) * size)
        value[..., own] = twins[layer][:, same:, own]
        return value

    margins = []
    for layer, head in heads:
        with projections[layer].register_forward_pre_hook(functools.partial(patch, layer, head)):
            out = model(ids[:, same:], cache=copy.deepcopy(start), use_cache=keeps_start, logits_to_keep=1)
        right, wrong = out.logits[:, -1].gather(1, torch.tensor(task.answers)).T
        margins.append(float((right - wrong).mean()))
    return np.array(margins)


def patching() -> list[Row]:
    jax.config.update("jax_enable_compilation_cache", False)
    torch.set_num_threads(CORES)
    model, peer = jaxgen.load_model(GPT2), transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval()
    task = task_of(transformers.AutoTokenizer.from_pretrained(GPT2), NAMES)

    (first, ours), (warm, _) = (timed(lambda: patched_margins(model, task)) for _ in range(2))
    heads = list(np.ndindex(ours.shape))
    (plain, theirs), (kept, theirs_kept) = (
        timed(functools.partial(hooked_margins, peer, task, heads, keeps_start=keeps)) for keeps in (False, True)
    )
    if not np.allclose(ours.ravel(), [theirs, theirs_kept], atol=1e-3):
        raise RuntimeError("the patches gave other margins than hooks in transformers")
    name = f"Patching each of {len(heads)} heads against a loop of hooks in transformers, compiling included"
    return [
        Row(f"{name}; GPT-2, {len(task.ids)} prompts", plain / first),
        Row("The same, warm", plain / warm),
        Row("The same, compiling included, if that loop too keeps the prompts' start in a cache", kept / first),
    ]

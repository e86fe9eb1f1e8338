"""`add_lora` and `merge_lora`, and the checkpoint's modules that they work on."""

import dataclasses
import json
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxgen._core.arguments import whole_number
from jaxgen._core.programs import Program
from jaxgen._protocols.model import Model
from jaxgen.models._checkpoints.blueprint import blueprint
from jaxgen.models._formats.stored import Stored
from jaxgen.models._layers.basic import Linear
from jaxgen.models._layers.transformer import Transformer
from jaxgen.models._lora.layer import Adapted, Factors, last_word

_Path: TypeAlias = tuple[object, ...]


@dataclasses.dataclass(frozen=True)
class Projection:
    """One of the checkpoint's linear modules: the layer that holds it here, and that layer's weight."""

    path: _Path
    stored: Stored
    outputs: int
    inputs: int

    @property
    def takes_factors(self) -> bool:
        """Whether LoRA can adapt it. Routed experts and convolutions cannot be adapted."""
        return self.stored.copies is None and self.stored.kernel is None


def add_lora(
    model: Model, rank: int, *, key: Array, targets: str | Iterable[str] | None = None, alpha: float | None = None
) -> Model:
    """Returns a model with low-rank factors to train (Hu et al. 2021). It shares the arrays of `model`.

    A module's weight `w` acts as `w + alpha / rank * b @ a`. The factors are float32 `nnx.LoRAParam`s. `a` is random
    and `b` is 0, so no output changes until they are trained.

    Args:
        model: From `load_model`, in any dtype, quantised or not, on a mesh or not.
        rank: The factors' inner size.
        key: A JAX random key.
        targets: The checkpoint's module names or their ends, as in PEFT: `"q_proj"`, or `"layers.3.mlp.up_proj"`. By
            default, every projection of the blocks but those of routed experts.
        alpha: By default `rank`, for a scale of 1.

    Raises:
        TypeError: The model did not come from `load_model`.
        ValueError: It has factors already, or a target names no projection that can take them.

    Example:
        ```python
        policy = jaxgen.models.add_lora(model, 8, key=jax.random.key(0))
        graph, factors, frozen = nnx.split(policy, nnx.LoRAParam, ...)
        ```
    """
    model, rank = checked_plain("add_lora", model), whole_number("rank", rank, 1)
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real | None):
        raise TypeError(f"alpha must be a number, got {alpha!r}")
    if not 0 < (alpha := float(rank if alpha is None else alpha)) < math.inf:
        raise ValueError(f"alpha must be positive and finite, got {alpha}")
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0); got {key!r}")
    modules = projections(model)

    def fresh(index: int, name: str) -> Factors:
        a = _uniform(key, np.uint32(index), shape=(rank, modules[name].inputs))
        return Factors(a, jax.device_put(np.zeros((modules[name].outputs, rank), np.float32)), alpha)

    return with_factors(model, modules, {name: fresh(i, name) for i, name in enumerate(_chosen(modules, targets))})


def merge_lora(model: Model) -> Model:
    """Returns a plain model with the factors folded into its weights, for `save_model` or for speed. It is traceable.

    Raises:
        TypeError: The model did not come from `load_model`, or a weight with factors is quantised.
        ValueError: It has no factors.

    Example:
        ```python
        plain = models.merge_lora(models.add_lora(model, 8, key=jax.random.key(0)))
        ```
    """
    model = checked_adapted("merge_lora", model)
    adapted = (layer for layer in _layers(model).values() if isinstance(layer, Adapted))
    if any(layer.is_quantized for layer in adapted):
        raise TypeError(
            "factors cannot be merged into int8 or other quantised weights, whose rounding would lose them; call "
            "save_adapter, and merge the float model from load_model(name, adapter=folder)"
        )
    merged = _with_layers(model, lambda _, layer: _merged(layer) if isinstance(layer, Adapted) else layer)
    # No checkpoint has these weights. Without an image encoder, `save_model` would write a text-only one.
    merged.origin = dataclasses.replace(
        model.origin, source=None, is_multimodal=model.vision is not None, adapts=None, adapts_multimodal=False
    )
    return merged


_merged = Program(Adapted.merged)


@Program
def _uniform(key: Array, index: Array, *, shape: tuple[int, int]) -> Array:
    """Initialises `a` as PEFT does."""
    bound = shape[1] ** -0.5
    return jax.random.uniform(jax.random.fold_in(key, index), shape, np.float32, -bound, bound)


def projections(model: Transformer) -> dict[str, Projection]:
    """The model's linear modules, by their names in the checkpoint. `{}` stands for an expert's index."""
    found = {}
    for path, layer in _layers(blueprint(json.loads(model.origin.config), None, model.origin.optional_tensors)).items():
        stored = layer.weight.get_value()
        for tensor, _ in stored.parts:
            found[tensor.removesuffix(".weight")] = Projection(path, stored, stored.rows_of(tensor), stored.columns)
    return found


def with_factors(model: Transformer, modules: Mapping[str, Projection], factors: Mapping[str, Factors]) -> Transformer:
    def adapt(path: _Path, layer: Linear) -> Linear:
        own = {name: pair for name, pair in factors.items() if modules[name].path == path}
        return Adapted(layer, modules[next(iter(own))].stored, own) if own else layer

    adapted = _with_layers(model, adapt)
    adapted.origin = dataclasses.replace(
        model.origin, adapts=model.origin.source, adapts_multimodal=model.origin.is_multimodal
    )
    return adapted


def factors_of(model: Transformer, modules: Mapping[str, Projection]) -> dict[str, Factors]:
    """The model's factors, by their modules' names in the checkpoint."""
    held = {path: layer.factors for path, layer in _layers(model).items() if isinstance(layer, Adapted)}
    found = {name: dict(held[at.path].items()).get(last_word(name)) for name, at in modules.items() if at.path in held}
    return {name: pair for name, pair in found.items() if pair is not None}


def has_factors(model: Transformer) -> bool:
    return any(isinstance(layer, Adapted) for layer in _layers(model).values())


def checked_plain(caller: str, model: Model) -> Transformer:
    if has_factors(model := _from_load_model(caller, model)):
        raise ValueError("this model has LoRA factors already; fold them in with merge_lora before adding others")
    return model


def checked_adapted(caller: str, model: Model) -> Transformer:
    if not has_factors(model := _from_load_model(caller, model)):
        raise ValueError(f"{caller} needs a model with LoRA factors, from add_lora or load_model(name, adapter=folder)")
    return model


def is_named(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


def _from_load_model(caller: str, model: Model) -> Transformer:
    if not isinstance(model, Transformer):
        raise TypeError(f"{caller} needs a model from load_model without bridge=True, got {type(model).__name__}")
    return model


def _chosen(modules: Mapping[str, Projection], targets: str | Iterable[str] | None) -> list[str]:
    possible = [name for name, module in modules.items() if module.takes_factors]
    if targets is None:
        return [name for name in possible if jax.tree_util.GetAttrKey("blocks") in modules[name].path]
    if not (targets := [targets] if isinstance(targets, str) else list(targets)):
        raise ValueError("targets is empty; name some modules, or pass None for every projection of the blocks")
    for target in targets:
        if not (named := [name for name in modules if is_named(name, target)]):
            words = ", ".join(dict.fromkeys(map(last_word, possible)))
            raise ValueError(f"the target {target!r} names no projection of this model; it has {words}")
        if refused := [name for name in named if not modules[name].takes_factors]:
            raise ValueError(f"the target {target!r} names {refused[0]}: experts and convolutions take no factors")
    return [name for name in possible if any(is_named(name, target) for target in targets)]


def _is_layer(node: object) -> bool:
    return isinstance(node, Linear)


def _layers(model: Transformer) -> dict[_Path, Linear]:
    return {path: node for path, node in jax.tree.leaves_with_path(model, _is_layer) if _is_layer(node)}


def _with_layers(model: Transformer, change: Callable[[_Path, Linear], Linear]) -> Transformer:
    """A copy that shares arrays with the model but no variable, so that updating one leaves the other alone."""
    copy = nnx.clone(model)
    return jax.tree.map_with_path(lambda at, x: change(at, x) if _is_layer(x) else x, copy, is_leaf=_is_layer)

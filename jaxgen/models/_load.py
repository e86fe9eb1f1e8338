"""Loads a checkpoint, and perhaps an adapter, as a model."""

import dataclasses
import os
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxgen._core.json import read_json
from jaxgen._core.mesh import DATA, EXPERT, MODEL, automatic
from jaxgen._protocols.model import Model
from jaxgen.models._architectures import MULTIMODAL
from jaxgen.models._architectures.architecture import Config
from jaxgen.models._checkpoints.blueprint import add_vision, architecture_of, blueprint, layout_of, text_model
from jaxgen.models._checkpoints.checkpoint import Checkpoint
from jaxgen.models._checkpoints.files import Files
from jaxgen.models._checkpoints.heads import head_among, set_head
from jaxgen.models._checkpoints.placement import read_weights
from jaxgen.models._formats import QUANTIZERS, Quantizer
from jaxgen.models._layers.transformer import Transformer, checked_cache_dtype
from jaxgen.models._lora.peft import CONFIG as ADAPTER_CONFIG
from jaxgen.models._lora.peft import base_and_adapter, source_of

_DTYPES = ("float32", "bfloat16", "float16")


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    quantize: str | None = None,
    cache_dtype: str | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    bridge: bool = False,
    vision: bool = False,
) -> Model:
    """Loads a transformers checkpoint as a Flax NNX module, which is a pytree of its weights.

    A decoder's sequence or token classification head, or TRL's value head, is loaded too, for `decode.classify`.

    Args:
        name: A name on the Hugging Face Hub, or a folder. Only the configs and the weights are downloaded. It may be
            a PEFT adapter, which names its base.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`, for the weights and the cache, or `"auto"` for the
            checkpoint's own. Sums, norms and log-probabilities are always float32.
        quantize: `"int8"` stores the projections and the embeddings as 8-bit integers, with a scale per output, and
            `"int4"` as 4-bit ones, with a scale for each 32 inputs, but for the table that gives the logits, which gets
            8 bits. What a checkpoint has quantised stays as it is.
        cache_dtype: `"int8"` keeps the KV cache of self-attention in 8 bits, with a scale for each token and head. No
            gradient passes through such a cache.
        mesh: A mesh with any of the axes `"data"`, `"model"` and `"expert"`. Heads, feed-forward widths and the
            vocabulary are sharded over `"model"`, prompts over `"data"`, and routed experts over `"expert"`. Each
            device reads only its own slice of the checkpoint.
        revision: A branch, tag or commit on the Hub.
        subfolder: The folder inside `name` that holds the checkpoint.
        token: A Hub token, for a gated or private model. By default the one you logged in with; `False` for none.
        cache_dir: Where downloads are kept, in place of the cache that transformers uses.
        adapter: The Hub name or the folder of LoRA factors to add, in PEFT's format.
        bridge: Whether to load it with transformers and PyTorch, and return `from_transformers` of that. This serves
            architectures that are not built in. It takes no `quantize`, `cache_dtype`, `mesh`, `adapter` or `vision`.
        vision: Whether to load a multimodal checkpoint's image encoder too, for `images=`. It is never quantised.

    Raises:
        ValueError: The checkpoint cannot be found, its architecture is unknown, or a tensor is missing, has the wrong
            shape or is left over.
        ImportError: The checkpoint has only `pytorch_model.bin`, or `bridge` is set, and PyTorch is not installed.

    Example:
        ```python
        model = jaxgen.load_model("distilbert/distilgpt2", dtype="bfloat16")
        ```
    """
    dtype_name, cache_dtype = _checked_dtype(dtype), checked_cache_dtype(cache_dtype)
    for switch, is_on in (("bridge", bridge), ("vision", vision)):
        if not isinstance(is_on, bool):
            raise TypeError(f"{switch} must be True or False, got {is_on!r}")
    if bridge:
        lacking = {"quantize": quantize, "cache_dtype": cache_dtype, "mesh": mesh, "adapter": adapter}
        for argument, value in {**lacking, "vision": vision or None}.items():
            if value is not None:
                raise ValueError(f"{argument}= does not work with bridge=True")
        files = Files(name, revision, subfolder, token, cache_dir)
        _refuse_modelopt(files, read_json(files.require("config.json")))  # Before PyTorch is imported.
        if files.find(ADAPTER_CONFIG) is not None:
            raise ValueError(f"{files.name} has an adapter beside its weights, which bridge=True cannot apply")
        location = {"revision": revision, "subfolder": subfolder, "token": token, "cache_dir": cache_dir}
        return _imported_bridge().load(files.folder or name, dtype_name, **location)
    if quantize not in (None, *QUANTIZERS):
        raise ValueError(f"quantize must be 'int8', 'int4' or None, got {quantize!r}")
    mesh = None if mesh is None else _checked_mesh(mesh)
    files, factors = base_and_adapter(Files(name, revision, subfolder, token, cache_dir), adapter, token, cache_dir)
    config = text_model(whole := read_json(files.require("config.json")))
    generation_config = files.json("generation_config.json")

    def planned(optional: frozenset[str]) -> Transformer:
        model = blueprint(config, generation_config, optional)
        return add_vision(model, whole) if vision else model

    model = planned(frozenset())  # A config that cannot be served should fail before the download.
    _refuse_modelopt(files, config)
    layout, fields = layout_of(whole, with_vision=vision), architecture_of(config)[1]
    checkpoint = Checkpoint(files.weights(config.get("transformers_weights")), layout, fields)
    if checkpoint.optional:
        model = planned(checkpoint.optional)
    if (head := head_among(model, checkpoint.shape_of, whole)) is not None:
        set_head(model, head, predicts_tokens=checkpoint.predicts_tokens)
    model.origin = dataclasses.replace(model.origin, source=source_of(files), is_multimodal=config is not whole)
    if config is not whole:
        model.origin = dataclasses.replace(model.origin, text_prefix=MULTIMODAL[whole["model_type"]].text_prefix)
    if cache_dtype:
        model.cache_dtype = cache_dtype
    weights, structure = jax.tree.flatten(model)
    checkpoint.verify(weights)
    if dtype_name == "auto":
        own = fields.get("dtype") or fields.get("torch_dtype") or checkpoint.dtype
        dtype_name = own if own in _DTYPES else "float32"
    output = model._output_table.weight.get_value()

    def quantizer_of(weight: object) -> Quantizer | None:
        # In 4 bits, the table that gives the logits would triple GPT-2's perplexity.
        return None if quantize is None else QUANTIZERS["int8" if weight == output else quantize]

    model = jax.tree.unflatten(structure, read_weights(checkpoint, weights, jnp.dtype(dtype_name), quantizer_of, mesh))
    return model if factors is None else factors.added_to(model)


def from_transformers(torch_model: Any) -> Model:
    """Records a causal language model of transformers, and returns it as a model in JAX, with a copy of its weights.

    It first compares a padded, cached generation with PyTorch's logits. The result does not need `torch_model`, which
    is left as it was. Its `weights` is a dict of its leaves, under PyTorch's names.

    Args:
        torch_model: What `transformers.AutoModelForCausalLM` makes, in float32, bfloat16 or float16.

    Raises:
        ValueError: The model does something that the bridge cannot, which is named, or its logits differ.
        ImportError: The extra `bridge` is not installed.

    Example:
        ```python
        import transformers

        config = transformers.GraniteConfig(
            vocab_size=99, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
        )
        granite = models.from_transformers(transformers.AutoModelForCausalLM.from_config(config))
        ```
    """
    return _imported_bridge().convert(torch_model)


def _refuse_modelopt(files: Files, config: Config) -> None:
    """NVIDIA's quantised checkpoints may declare their format only in a file of their own."""
    if config.get("quantization_config") or (path := files.find("hf_quant_config.json")) is None:
        return
    settings = read_json(path).get("quantization")
    if isinstance(settings, dict) and (algorithm := settings.get("quant_algo")):
        raise ValueError(f"ModelOpt's format {algorithm!r}, which hf_quant_config.json declares, is not supported")


def _imported_bridge() -> ModuleType:
    try:
        from jaxgen.models import _bridge
    except ModuleNotFoundError as error:
        raise ImportError(f"the bridge needs {error.name}: pip install '.[bridge]' in jaxgen's folder") from error
    return _bridge


def _checked_mesh(mesh: object) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if not set(mesh.axis_names) <= {DATA, MODEL, EXPERT}:
        raise ValueError(f"the mesh's axes must be {DATA!r}, {MODEL!r} or {EXPERT!r}, got {mesh.axis_names}")
    return automatic(mesh)


def _checked_dtype(dtype: object) -> str:
    if isinstance(dtype, str) and dtype == "auto":
        return dtype
    for name in _DTYPES:
        if dtype is not None and dtype in (name, jnp.dtype(name).type, getattr(jnp, name)):
            return name
    raise ValueError(f"dtype must be one of auto, {', '.join(_DTYPES)}; got {dtype!r}")

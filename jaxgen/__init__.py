"""Functional decoding for JAX.

`jaxgen.decode` generates and scores, `jaxgen.transforms` shapes the distribution, `jaxgen.load_model` reads a
checkpoint, and `jaxgen.Pipeline` goes from text to text.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgen import constraints, decode, models, testing, text, transforms
    from jaxgen.models import load_model, save_model
    from jaxgen.text import Pipeline

__all__ = ["Pipeline", "constraints", "decode", "load_model", "models", "save_model", "testing", "text", "transforms"]

# Names load on first use, so that `jaxgen --help` needs no JAX, and `jaxgen.decode` neither Flax nor transformers.
_HOMES = {"Pipeline": "text", "load_model": "models", "save_model": "models"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxgen.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"jaxgen.{name}")
    raise AttributeError(f"module 'jaxgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

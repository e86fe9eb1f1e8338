"""Functional decoding for JAX.

`jaxgen.decode` generates and scores, `jaxgen.transforms` shapes the distribution, and `jaxgen.load_model` reads a
checkpoint.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgen import decode, models, transforms
    from jaxgen.models import load_model, save_model

__all__ = ["decode", "load_model", "models", "save_model", "transforms"]

# Names load on first use, so that `import jaxgen.decode` pulls in neither Flax nor transformers.
_HOMES = {"load_model": "models", "save_model": "models"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxgen.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"jaxgen.{name}")
    raise AttributeError(f"module 'jaxgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

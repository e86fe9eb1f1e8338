"""Quantised weights as `save_model` writes them: each array of a module as it is held, such as `up_proj.int4.words`."""

from collections.abc import Mapping
from typing import Any

from jaxgen.models._formats.fp8 import Fp8
from jaxgen.models._formats.int4 import GroupedInt8, Int4
from jaxgen.models._formats.int8 import Int8
from jaxgen.models._formats.module import Module, Reader
from jaxgen.models._formats.mxfp4 import Mxfp4
from jaxgen.models._formats.nf4 import Nf4
from jaxgen.models._formats.packed import Packed
from jaxgen.models._formats.quantized import Quantized

VERSION_KEY, VERSION = "jaxgen_version", 2
"""All that the `quantization_config` holds. Version 1 has only floats, and no such key.

It names no `quant_method`. transformers raises without one, but for one that it does not know it makes random weights.
"""

NAMES: dict[Any, str] = {
    Fp8: "fp8",
    GroupedInt8: "grouped_int8",
    Int4: "int4",
    Int8: "int8",
    Mxfp4: "mxfp4",
    Nf4: "nf4",
}


def reader(settings: Mapping[str, Any]) -> Reader:
    if (version := settings[VERSION_KEY]) != VERSION:
        raise ValueError(f"the checkpoint is in version {version!r} of jaxgen's format; upgrade jaxgen")
    return _read


def _read(module: Module, rows: slice) -> Quantized | None:
    if (kind := next((kind for kind, name in NAMES.items() if module.has(f"{name}.scales")), None)) is None:
        return None
    arrays = {field: module.tensor(f"{NAMES[kind]}.{field}", [dtype]) for field, dtype in kind.array_dtypes.items()}
    codes, *others = (array.shape for array in arrays.values())
    groups = others[0][1:] if issubclass(kind, Packed) else ()
    fits = set(others) == {(module.outputs, *groups)} and all(size and codes[-1] % size == 0 for size in groups)
    if not fits or kind(**arrays).shape != (module.outputs, module.inputs):
        raise ValueError(
            f"the tensors of {module.name} have the shapes {codes, *others}, and config.json implies a matrix of "
            f"{module.outputs, module.inputs}"
        )
    return kind(**{field: array[rows] for field, array in arrays.items()})

"""What can stand in for a weight array: its location in a checkpoint, or its quantised form."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxgen.models._formats import compressed_tensors, fp8, int4, int8, mxfp4, nf4, saved
from jaxgen.models._formats.module import Reader
from jaxgen.models._formats.quantized import Quantized

Quantizer: TypeAlias = Callable[[np.ndarray], Quantized]

QUANTIZERS: dict[str, Quantizer] = {"int8": int8.to_int8, "int4": int4.to_int4}
"""By the `quantize` of `load_model`."""

_READERS = {
    "bitsandbytes": nf4.reader,
    "compressed-tensors": compressed_tensors.reader,
    "fp8": fp8.reader,
    "mxfp4": mxfp4.reader,
}
"""By the `quant_method` of a `quantization_config`. Each checks the other settings."""


def reader_of(config: Mapping[str, Any]) -> Reader | None:
    """What reads a checkpoint's quantised modules, if its `config.json` says that it has any."""
    if not (settings := config.get("quantization_config")):
        return None
    if not isinstance(settings, dict):
        raise ValueError(f"quantization_config in config.json must be an object, got {settings!r}")
    if saved.VERSION_KEY in settings:
        return saved.reader(settings)
    if (method := str(settings.get("quant_method"))) not in _READERS:
        raise ValueError(
            f"the quant_method {method!r} in quantization_config is not supported; these are: {', '.join(_READERS)}"
        )
    return _READERS[method](settings)

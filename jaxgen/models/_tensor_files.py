"""The two file formats that hold tensors. Both read a slice at a time."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safetensors.safe_open(path, "numpy") as file:
                self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        # Opened for each read: pages of a mapping that stays open would count as a second copy of the weights.
        with safetensors.safe_open(self.path, "numpy") as file:
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise ValueError(f"{name} in {self.path} has the dtype {tensor.get_dtype()}; only floats are supported")
            return tensor[index]


class TorchFile:
    def __init__(self, path: Path) -> None:
        try:
            import torch
        except ImportError:
            raise ImportError(f"{path} is a PyTorch file, which only PyTorch can read: pip install torch") from None
        self.path = path
        try:
            # weights_only refuses any pickle that would run code. Only the newer, zipped format can be mapped.
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:
            raise ValueError(f"{path} is truncated, or holds more than tensors ({type(error).__name__})") from error
        if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
            raise ValueError(f"{path} must hold a dict of tensors")
        self._tensors: dict[str, Any] = content
        self.shapes = {name: tuple(tensor.shape) for name, tensor in content.items()}

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        if not (tensor := self._tensors[name]).is_floating_point():
            raise ValueError(f"{name} in {self.path} has the dtype {tensor.dtype}; only floats are supported")
        return tensor[index].detach().float().numpy()


def open_tensors(path: Path) -> SafetensorsFile | TorchFile:
    return TorchFile(path) if path.suffix == ".bin" else SafetensorsFile(path)

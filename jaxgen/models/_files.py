"""Finds a checkpoint's files in a folder or on the Hugging Face Hub, and downloads each only when it is asked for."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from jaxgen._json import read_json

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Files:
    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"the model's name must be a Hub name or a folder, got {name!r}")
        path = Path(name).expanduser()
        self.name, self.revision, self.folder = str(name), revision, path if path.is_dir() else None
        if self.folder is None and (not isinstance(name, str) or path.exists() or name.startswith((".", "/", "~"))):
            raise ValueError(f"{name} is not a folder; a checkpoint is a folder with a config.json, or a Hub name")
        if self.folder is not None and revision is not None:
            raise ValueError(f"revision={revision!r} is for Hub names, and {name} is a folder")

    def find(self, filename: str) -> Path | None:
        if self.folder is not None:
            return path if (path := self.folder / filename).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
            # Without a network, a file that is not in the cache may be one that the repository never had.
            if isinstance(error, errors.LocalEntryNotFoundError) and filename != "config.json":
                return None
            reason = next((line for line in str(error.__cause__ or error).splitlines() if line.strip()), repr(error))
            raise ValueError(f"{self.name} is not a folder, and could not be fetched from the Hub: {reason}") from error

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise ValueError(f"the checkpoint {self.name} has no {filename}")
        return path

    def json(self, filename: str) -> dict[str, Any] | None:
        return None if (path := self.find(filename)) is None else read_json(path)

    def weights(self) -> dict[Path, list[str] | None]:
        """The weight files, each with the tensors that the index places in it. Where there is an index, it decides."""
        for filename in _WEIGHTS:
            if (index := self.json(f"{filename}.index.json")) is not None:
                return self._shards(f"{filename}.index.json", index.get("weight_map"))
            if (path := self.find(filename)) is not None:
                return {path: None}
        raise ValueError(f"the checkpoint {self.name} has no {' or '.join(_WEIGHTS)}, and no index of their shards")

    def _shards(self, index: str, places: Any) -> dict[Path, list[str] | None]:
        if not isinstance(places, dict):
            raise ValueError(f"{index} of {self.name} has no weight_map")
        shards: dict[str, list[str]] = {}
        for tensor, shard in places.items():
            if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
                raise ValueError(f"{index} of {self.name} places {tensor} in {shard!r}, outside the checkpoint")
            shards.setdefault(shard, []).append(tensor)
        return {self.require(shard): tensors for shard, tensors in shards.items()}

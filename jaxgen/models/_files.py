"""Finds a checkpoint's files in a folder or on the Hugging Face Hub, and downloads each only when it is asked for."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from jaxgen._json import read_json
from jaxgen._warn import warn

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Files:
    """The files of one checkpoint. From the Hub they all come from one commit, that of the first to be found."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"the model's name must be a Hub name or a folder, got {name!r}")
        path = Path(name).expanduser()
        self.name, self.revision, self.folder = str(name), revision, path if path.is_dir() else None
        if self.folder is None and (not isinstance(name, str) or path.exists() or name.startswith((".", "/", "~"))):
            raise ValueError(f"{name} is not a folder; a checkpoint is a folder with a config.json, or a Hub name")
        if self.folder is not None and revision is not None:
            raise ValueError(f"revision={revision!r} is for Hub names, and {name} is a folder")
        self._commit: str | None = None
        self._unreachable: dict[str, str] = {}  # Files that may or may not exist, each with why the Hub did not say.

    def find(self, filename: str) -> Path | None:
        if self.folder is not None:
            return path if (path := self.folder / filename).is_file() else None
        if self._commit and (
            known := huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self._commit)
        ):
            return Path(known) if isinstance(known, str) else None  # The cache also records what a commit lacks.
        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self._commit or self.revision))
        except errors.LocalEntryNotFoundError as error:
            self._unreachable[filename] = _reason(error)
            return None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise self._not_fetched(filename, _reason(error)) from error
        self._commit = self._commit or path.parent.name
        return path

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is not None:
            return path
        if filename in self._unreachable:
            raise self._not_fetched(filename, self._unreachable[filename])
        raise ValueError(f"the checkpoint {self.name} has no {filename}")

    def json(self, filename: str) -> dict[str, Any] | None:
        """Reads a file that a checkpoint may lack."""
        if (path := self.find(filename)) is not None:
            return read_json(path)
        if reason := self._unreachable.pop(filename, None):
            warn(f"loading {self.name} without {filename}, which could not be fetched: {reason}")
        return None

    def weights(self) -> dict[Path, list[str] | None]:
        """The weight files, each with the tensors that the index places in it. Where there is an index, it decides."""
        for filename in _WEIGHTS:
            if (index := self.find(f"{filename}.index.json")) is not None:
                return self._shards(index.name, read_json(index).get("weight_map"))
            if (path := self.find(filename)) is not None:
                return {path: None}
        if self._unreachable:
            raise self._not_fetched("weights", next(iter(self._unreachable.values())))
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

    def _not_fetched(self, what: str, reason: str) -> ValueError:
        return ValueError(f"{self.name} is not a folder, and its {what} could not be fetched from the Hub: {reason}")


def _reason(error: Exception) -> str:
    return next((line for line in str(error.__cause__ or error).splitlines() if line.strip()), repr(error))

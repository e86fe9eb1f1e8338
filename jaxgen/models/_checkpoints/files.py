"""Finds a checkpoint's files in a folder or on the Hugging Face Hub, and downloads each only when it is asked for."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from jaxgen._core.json import read_json
from jaxgen._core.warn import warn

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"


class Files:
    """The files of one checkpoint. On the Hub, the first file that is found pins the commit for the rest."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"the model's name must be a Hub name or a folder, got {name!r}")
        for argument, value in (("subfolder", subfolder), ("cache_dir", cache_dir)):
            if not isinstance(value, str | os.PathLike | None):
                raise TypeError(f"{argument} must be a path, got {value!r}")
        if not isinstance(token, str | bool | None):
            raise TypeError(f"token must be a string, True or False, got a {type(token).__name__}")
        path = Path(name).expanduser()
        self.name, self.revision, self.folder = str(name), revision, path if path.is_dir() else None
        if self.folder is None and (not isinstance(name, str) or path.exists() or name.startswith((".", "/", "~"))):
            raise ValueError(f"{name} is not a folder; a checkpoint is a folder with a config.json, or a Hub name")
        if self.folder is not None and revision is not None:
            raise ValueError(f"revision={revision!r} is for Hub names, and {name} is a folder")
        if not _is_inside(subfolder := Path(subfolder or "").as_posix()):
            raise ValueError(f"subfolder={subfolder!r} is outside the checkpoint {name}")
        self._subfolder, self._token = PurePosixPath(subfolder), token
        self._cache = None if cache_dir is None else Path(cache_dir).expanduser()
        self._commit: str | None = None
        self._unreachable: dict[str, str] = {}  # For each file that the Hub gave no answer about, the reason.

    def find(self, filename: str) -> Path | None:
        if self.folder is None:
            return self._download(filename)
        return path if (path := self.folder / self._subfolder / filename).is_file() else None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is not None:
            return path
        if filename in self._unreachable:
            raise self._not_fetched(filename, self._unreachable[filename])
        raise ValueError(f"the checkpoint {self.name} has no {self._subfolder / filename}")

    def json(self, filename: str) -> dict[str, Any] | None:
        """Reads a file that a checkpoint may lack."""
        if (path := self.find(filename)) is not None:
            return read_json(path)
        if reason := self._unreachable.pop(filename, None):
            warn(f"loading {self.name} without {filename}, which could not be fetched: {reason}")
        return None

    @property
    def has_weights(self) -> bool:
        return any(self.find(whole + ending) for whole in _WEIGHTS for ending in ("", _INDEX))

    def weights(self, named: object = None) -> dict[Path, list[str] | None]:
        """The weight files, each with the tensors that the index places in it.

        As in transformers, the file that the config names comes first, and a single file comes before an index.
        """
        if named is not None:
            if not _is_inside(named):
                raise ValueError(f"transformers_weights in config.json is {named!r}, outside the checkpoint")
            return self._contents(self.require(str(named)))
        for filename in (whole + ending for whole in _WEIGHTS for ending in ("", _INDEX)):
            if (path := self.find(filename)) is not None:
                return self._contents(path)
        if self._unreachable:
            raise self._not_fetched("weights", next(iter(self._unreachable.values())))
        raise ValueError(f"the checkpoint {self.name} has no {' or '.join(_WEIGHTS)}, and no index of their shards")

    def _contents(self, path: Path) -> dict[Path, list[str] | None]:
        if not path.name.endswith(_INDEX):
            return {path: None}
        if not isinstance(weight_map := read_json(path).get("weight_map"), dict):
            raise ValueError(f"{path.name} of {self.name} has no weight_map")
        shards: dict[str, list[str]] = {}
        for tensor, shard in weight_map.items():
            if not _is_inside(shard):
                raise ValueError(f"{path.name} of {self.name} places {tensor} in {shard!r}, outside the checkpoint")
            shards.setdefault(shard, []).append(tensor)
        return {self.require(shard): tensors for shard, tensors in shards.items()}

    def _download(self, filename: str) -> Path | None:
        # Imported late, so that loading a folder does not wait for an HTTP client to be imported.
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        remote = self._subfolder / filename
        if self._commit and (known := try_to_load_from_cache(self.name, str(remote), self._cache, self._commit)):
            return Path(known) if isinstance(known, str) else None  # The cache also records what a commit lacks.
        revision = self._commit or self.revision
        try:
            found = hf_hub_download(self.name, str(remote), revision=revision, token=self._token, cache_dir=self._cache)
        except errors.LocalEntryNotFoundError as error:
            # A mirror may answer a bare 404, where the Hub says that the commit has no such file.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if not (self._commit and status == 404):
                self._unreachable[filename] = _reason(error.__cause__ or error)
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # A cut download raises the HTTP library's own errors, and that library varies.
            if isinstance(error, OSError) and error.errno is not None:
                raise  # A full or read-only disk is not a Hub error.
            raise self._not_fetched(filename, _reason(error)) from error
        self._commit = self._commit or Path(found).parents[len(remote.parts) - 1].name
        return Path(found)

    def _not_fetched(self, what: str, reason: str) -> ValueError:
        return ValueError(f"{self.name} is not a folder, and its {what} could not be fetched from the Hub: {reason}")


def _is_inside(path: object) -> bool:
    return isinstance(path, str) and not Path(path).is_absolute() and ".." not in Path(path).parts


def _reason(error: BaseException) -> str:
    """The whole message, on one line: the Hub gives the status first, and the explanation after it."""
    return " ".join(str(error).split()) or repr(error)

"""Writes tensors and configs into a folder, from one host or several. A failed write leaves the earlier files whole."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock
import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils
from jax.typing import ArrayLike

from jaxgen._core.errors import writing_to

_PREFIX = ".saving-"


@contextlib.contextmanager
def saving(arrays: Iterable[ArrayLike]) -> Iterator[bool]:
    """Says whether this host writes the arrays.

    If they are sharded over hosts, all of those enter the block and call `on_host`, and only host 0 writes. The others
    wait for it at the end of the block, and raise if it failed.
    """
    if not any(map(_spans_hosts, arrays)):
        yield True
        return
    has_succeeded = False
    try:
        yield jax.process_index() == 0
        has_succeeded = True
    finally:
        outcomes = multihost_utils.process_allgather(np.array(has_succeeded))
    if not outcomes.all():
        raise OSError(f"saving failed on host {outcomes.argmin()}, whose error has the reason")


def on_host(array: ArrayLike) -> np.ndarray:
    """The whole array. If it is sharded over hosts, all of them must call this together."""
    return np.ascontiguousarray(multihost_utils.process_allgather(array, tiled=True) if _spans_hosts(array) else array)


def _spans_hosts(array: ArrayLike) -> bool:
    return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)


def write_folder(
    folder: Path,
    filename: str,
    tensors: dict[str, np.ndarray],
    configs: Mapping[str, object],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the tensors to the safetensors file `filename`, and each config to the JSON file that is its key."""
    with written_aside(folder) as aside:
        try:
            safetensors.numpy.save_file(tensors, aside / filename, metadata={"format": "pt", **(metadata or {})})
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {folder / filename}: {error}") from error
        for name, content in configs.items():
            with writing_to(folder / name):
                (aside / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        shutil.copymode(aside / name, aside / filename)  # safetensors makes a file that only its owner can read.


@contextlib.contextmanager
def written_aside(folder: Path) -> Iterator[Path]:
    """Gives a scratch folder, whose files are flushed and moved into `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    for left in {path.with_suffix("") for path in folder.glob(f"{_PREFIX}*")}:
        # Remove what a killed save left. A running save holds its lock, and another user's files are left alone.
        with contextlib.suppress(filelock.Timeout, PermissionError), _owned(left, wait=False):
            pass
    with _owned(aside := folder / f"{_PREFIX}{uuid.uuid4().hex}", wait=True):
        aside.mkdir()
        yield aside
        written = sorted(aside.iterdir(), reverse=True)
        for path in written:
            with writing_to(folder / path.name), path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in written:
            os.replace(path, folder / path.name)


@contextlib.contextmanager
def _owned(scratch: Path, *, wait: bool) -> Iterator[None]:
    """Holds a scratch folder's lock, and then removes both. The lock file is outside, to exist before the folder."""
    lock = filelock.FileLock(path := scratch.with_suffix(".lock"))
    lock.acquire(blocking=wait)
    try:
        yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
        path.unlink(missing_ok=True)

"""Writes files into a folder so that a failed or killed write leaves the earlier ones whole."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX = ".saving-"


@contextlib.contextmanager
def written_aside(folder: Path) -> Iterator[Path]:
    """Gives a scratch folder, whose files are flushed and moved into `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    for left in {path.with_suffix("") for path in folder.glob(f"{_PREFIX}*")}:
        # Remove what a killed save left. A running save holds its lock, and another user's files are left alone.
        with contextlib.suppress(filelock.Timeout, PermissionError), _owned(left):
            pass
    with _owned(aside := folder / f"{_PREFIX}{uuid.uuid4().hex}"):
        aside.mkdir()
        yield aside
        written = sorted(aside.iterdir(), reverse=True)
        for path in written:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in written:
            os.replace(path, folder / path.name)


@contextlib.contextmanager
def _owned(scratch: Path) -> Iterator[None]:
    """Holds a scratch folder's lock, and then removes both. The lock file is outside, to exist before the folder."""
    lock = filelock.FileLock(path := scratch.with_suffix(".lock"))
    lock.acquire(blocking=False)
    try:
        yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
        path.unlink(missing_ok=True)

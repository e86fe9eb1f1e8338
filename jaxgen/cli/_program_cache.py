"""Keeps compiled programs between runs, in JAX's cache on disk."""

import contextlib
import os
import re
import warnings
from pathlib import Path

import platformdirs

_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_DAMAGED = re.compile(r"Error reading persistent compilation cache entry for '([^'/]+)'")


def use_own_folder() -> None:
    """Points JAX's cache at jaxgen's folder, unless the user has set one. Call it before JAX is imported."""
    if _VARIABLE not in os.environ:
        folder = _own_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.environ[_VARIABLE] = str(folder)
        except OSError as error:
            warnings.warn(f"compiled programs are not kept, as {folder} cannot be made: {error.strerror}", stacklevel=1)


def after_repair(warning: str) -> str | None:
    """If JAX's warning is about a damaged cache entry, deletes the entry. Returns the warning to show, if any.

    JAX never overwrites an entry, so it would warn about a truncated one on every later run. The warning names only
    the function, so all of that function's entries are deleted. JAX then compiles it and stores it again.
    """
    if not (damaged := _DAMAGED.match(warning)) or not (folder := os.environ.get(_VARIABLE)):
        return warning
    if Path(folder) == _own_folder():
        with contextlib.suppress(OSError):
            entries = [entry for entry in Path(folder).iterdir() if entry.name.startswith(f"{damaged[1]}-")]
            for entry in entries:
                entry.unlink(missing_ok=True)
            if entries:
                return None
    return f"{warning}; to mend it, delete the compiled programs in {folder}"


def _own_folder() -> Path:
    return platformdirs.user_cache_path("jaxgen") / "compiled"

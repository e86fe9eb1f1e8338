"""Warnings that point at the caller's own line."""

import inspect
import warnings


def warn(message: str) -> None:
    """Issues a `UserWarning` from the first frame outside jaxgen, however deep the call went."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxgen":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)

"""Progress bars, which say when the wait is for the compiler."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from jaxgen._core.programs import WATCHERS


@contextlib.contextmanager
def progress_bar(shown: bool | None, total: float | None, unit: str, **options: Any) -> Iterator[tqdm]:
    """On standard error. With `None`, it is shown only on a terminal or in a notebook."""
    with tqdm(total=total, unit=unit, disable=None if shown is None else not shown, **options) as bar:

        def watch(is_compiling: bool) -> None:
            bar.set_postfix_str("compiling" if is_compiling else "")

        if not bar.disable:
            WATCHERS.add(watch)
        try:
            yield bar
        finally:
            WATCHERS.discard(watch)

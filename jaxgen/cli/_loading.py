"""Sets up the process and loads the model."""

import argparse
import os
import warnings
from typing import TYPE_CHECKING, Any

import platformdirs

import jaxgen

if TYPE_CHECKING:
    from jaxgen.text import Pipeline

_DEFAULTS = {
    # JAX's own threshold of a second would leave out most of what a stream compiles.
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


def load_pipeline(args: argparse.Namespace) -> "Pipeline":
    _set_up_environment()
    return jaxgen.Pipeline.from_pretrained(args.model, **given(args, "dtype", "quantize", "revision"))


def load_draft(args: argparse.Namespace) -> Any:
    model = jaxgen.load_model(args.draft_model, **given(args, "dtype", "quantize"))
    count = {} if args.num_assistant_tokens is None else {"num_tokens": args.num_assistant_tokens}
    return jaxgen.decode.DraftModel(model, **count)


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The flags among these that were passed, so that the library's defaults hold for the rest."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _set_up_environment() -> None:
    """The libraries read these variables as they are imported. What the user has set is kept."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jaxgen") / "compiled"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        except OSError as error:
            warnings.warn(f"compiled programs are not kept, as {folder} cannot be made: {error.strerror}", stacklevel=1)

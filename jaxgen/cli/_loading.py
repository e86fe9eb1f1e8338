"""Sets up the process and loads the model."""

import argparse
import os
from typing import TYPE_CHECKING, Any

import jaxgen
from jaxgen.cli._program_cache import use_own_folder

if TYPE_CHECKING:
    from jaxgen.decode import DraftModel
    from jaxgen.text import Pipeline

_DEFAULTS = {
    # By default JAX caches only programs that take a second to compile, and most of a stream's take less.
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


def load_pipeline(args: argparse.Namespace) -> "Pipeline":
    _set_up_environment()
    options = ("dtype", "quantize", "cache_dtype", "revision", "subfolder", "cache_dir", "adapter", "bridge", "vision")
    return jaxgen.Pipeline.from_pretrained(args.model, **given(args, *options))


def load_draft(args: argparse.Namespace) -> "DraftModel":
    model = jaxgen.load_model(args.draft_model, **given(args, "dtype", "quantize", "cache_dir"))
    count = {} if args.num_assistant_tokens is None else {"num_tokens": args.num_assistant_tokens}
    return jaxgen.decode.DraftModel(model, **count)


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The flags among these that were passed, so that the library's defaults hold for the rest."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _set_up_environment() -> None:
    """The libraries read these variables as they are imported. What the user has set is kept."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    use_own_folder()

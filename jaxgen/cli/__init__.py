"""The command line. Nothing here imports JAX until the arguments and the input have been read."""

from jaxgen.cli._main import main

__all__ = ["main"]

"""The harness's own command line, which cannot load a model from another package, with `jaxgen` registered."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()

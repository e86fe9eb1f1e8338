"""jaxgen as a model of lm-evaluation-harness. Importing this package registers it under the name `jaxgen`."""

import importlib.util

if importlib.util.find_spec("lm_eval") is None:
    raise ImportError("jaxgen.harness needs lm-evaluation-harness: pip install '.[eval]' in jaxgen's folder")

from jaxgen.harness._model import JaxgenLM

__all__ = ["JaxgenLM"]

"""Runs a PyTorch model of transformers in JAX. Only `models._load` imports this, and only when it is asked to.

One token's pass is recorded (`recording`, `interfaces`), made into a graph with no PyTorch in it (`graph`), and cut
into stages (`stages`). JAX runs each stage for many tokens at once (`interpreter`, `operations`), as a `decode.Model`
(`model`) that is compared with the original before it is returned (`check`).
"""

from jaxgen.models._bridge.convert import convert, load

__all__ = ["convert", "load"]

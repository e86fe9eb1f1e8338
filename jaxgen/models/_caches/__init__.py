"""The caches of single layers, and the trees of them that are a model's cache."""

from jaxgen.models._caches.full import FullCache
from jaxgen.models._caches.recurrent import RecurrentCache
from jaxgen.models._caches.source import SourceCache
from jaxgen.models._caches.trees import Caches, KVCache
from jaxgen.models._caches.window import WindowCache

__all__ = ["Caches", "FullCache", "KVCache", "RecurrentCache", "SourceCache", "WindowCache"]

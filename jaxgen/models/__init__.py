"""Checkpoints as models, and the pieces for bringing a model of your own."""

from jaxgen.models._add_head import add_head
from jaxgen.models._caches import Caches, FullCache, KVCache, RecurrentCache, SourceCache, WindowCache
from jaxgen.models._caches.evicting import Held
from jaxgen.models._change_attention import with_attention, with_eviction
from jaxgen.models._combine import combine
from jaxgen.models._from_function import from_function
from jaxgen.models._intervene import intervene
from jaxgen.models._kernels.segments import Sight
from jaxgen.models._load import from_transformers, load_model
from jaxgen.models._lora.factors import add_lora, merge_lora
from jaxgen.models._lora.peft import load_adapter, save_adapter
from jaxgen.models._save import save_model

__all__ = [
    "Caches",
    "FullCache",
    "Held",
    "KVCache",
    "RecurrentCache",
    "Sight",
    "SourceCache",
    "WindowCache",
    "add_head",
    "add_lora",
    "combine",
    "from_function",
    "from_transformers",
    "intervene",
    "load_adapter",
    "load_model",
    "merge_lora",
    "save_adapter",
    "save_model",
    "with_attention",
    "with_eviction",
]

"""Loads a checkpoint's model and its tokenizer, side by side."""

import concurrent.futures
import importlib
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxgen._core.json import read_json
from jaxgen._protocols.model import Model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLAIN_CASES: dict[tuple[str, str | None], str] = {
    ("bart", None): "RobertaTokenizer",
    ("gemma2", "GemmaTokenizer"): "GemmaTokenizer",
    ("gemma3_text", "GemmaTokenizer"): "GemmaTokenizer",
    ("gpt2", None): "GPT2Tokenizer",
    ("gpt2", "GPT2Tokenizer"): "GPT2Tokenizer",
    ("gpt_neox", "GPTNeoXTokenizer"): "GPTNeoXTokenizer",
    ("llama", "GPT2Tokenizer"): "GPT2Tokenizer",
    ("llama", "PreTrainedTokenizer"): "TokenizersBackend",
    ("llama", "TokenizersBackend"): "TokenizersBackend",
    ("opt", "GPT2Tokenizer"): "GPT2Tokenizer",
    ("qwen2", "Qwen2Tokenizer"): "Qwen2Tokenizer",
    ("qwen3", "Qwen2Tokenizer"): "Qwen2Tokenizer",
    ("t5", None): "T5Tokenizer",
    ("t5", "T5Tokenizer"): "T5Tokenizer",
}
"""The class that transformers 5's `AutoTokenizer` chooses, by the model's type and the class that the checkpoint names.

`AutoTokenizer` imports PyTorch if it is installed, which takes longer than loading a small model, so these common cases
skip it. A test checks each row against it.
"""


def load(
    name: str | os.PathLike[str], location: dict[str, Any], **options: Any
) -> tuple[Model, "PreTrainedTokenizerBase"]:
    """Takes the arguments of `load_model`, of which `location` has those that say where the files are."""
    from jaxgen.models import load_model

    # Import this first: it has circular imports, so two threads that import it at once can see half-made modules.
    importlib.import_module("huggingface_hub.hf_api")
    location = {key: value for key, value in location.items() if value is not None}
    if options.get("bridge"):  # Both import transformers, which two threads cannot do at once.
        return load_model(name, **location, **options), load_tokenizer(name, **location)
    if options.get("vision"):
        model: Any = load_model(name, **location, **options)
        source = model.origin.source
        if _is_adapter_alone(name, location):
            name, location = source.name, location | {"revision": source.revision, "subfolder": ""}
        return model, _load_processor(name, **location)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(load_tokenizer, name, **location)
        # The weights load in the caller's thread, because JAX's default device and mesh are thread-local.
        model = load_model(name, **location, **options)
    if tokenizer.exception() and _is_adapter_alone(name, location):
        base = model.origin.source
        return model, load_tokenizer(base.name, **location | {"revision": base.revision, "subfolder": ""})
    return model, tokenizer.result()


def _is_adapter_alone(name: str | os.PathLike[str], location: dict[str, Any]) -> bool:
    """Whether a folder that a model has been loaded from holds neither a checkpoint nor a tokenizer."""
    from jaxgen.models._checkpoints.files import Files

    return not any(map(Files(name, **location).find, ("config.json", "tokenizer_config.json")))


def load_tokenizer(name: str | os.PathLike[str], **location: Any) -> "PreTrainedTokenizerBase":
    source = str(folder) if (folder := Path(name).expanduser()).is_dir() else str(name)
    try:
        tokenizer = tokenizer_class(source, **location).from_pretrained(source, trust_remote_code=False, **location)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        reason = " ".join(str(error).split())
        raise ValueError(f"the tokenizer of {name} could not be loaded: {reason}") from error
    # For a checkpoint with no tokenizer files, transformers makes a tokenizer that has next to no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"the checkpoint {name} has no tokenizer; load one, and use Pipeline(model, tokenizer)")
    return tokenizer


def _load_processor(name: str | os.PathLike[str], **location: Any) -> Any:
    if importlib.util.find_spec("PIL") is None:
        raise ImportError("images need Pillow: pip install '.[images]' in jaxgen's folder")
    import transformers

    source = str(folder) if (folder := Path(name).expanduser()).is_dir() else str(name)
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **location)
        kind = _without_videos(transformers.PROCESSOR_MAPPING[type(config)])
        return kind.from_pretrained(source, video_processor=False, **location)
    except (OSError, ValueError) as error:
        raise ValueError(f"the processor of {name} could not be loaded: {' '.join(str(error).split())}") from error


def _without_videos(kind: Any) -> Any:
    """Some processors insist on a part for videos, which needs PyTorch and torchvision. This one takes a stand-in."""
    if "video_processor" not in kind.get_attributes():
        return kind
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


def tokenizer_class(source: str, **location: Any) -> "type[PreTrainedTokenizerBase]":
    import transformers

    def read(filename: str) -> dict[str, Any]:
        path = transformers.utils.cached_file(source, filename, _raise_exceptions_for_missing_entries=False, **location)
        return {} if path is None else read_json(Path(path))

    if transformers.__version__.startswith("5."):
        config, own = read("config.json"), read("tokenizer_config.json")
        named = own.get("tokenizer_class") or config.get("tokenizer_class")
        case = config.get("model_type", ""), named and named.removesuffix("Fast")
        if case in PLAIN_CASES and "auto_map" not in own:
            return getattr(transformers, PLAIN_CASES[case])
    return transformers.AutoTokenizer

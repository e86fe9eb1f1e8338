"""Real tokenizers, and models that spell a given text with them."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
import transformers

import jaxgen
from jaxgen.models import from_function
from support import oracle

HUB = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "t5": "google-t5/t5-small"}

_WORDS = ["▁", "▁a", "▁b", "▁the", "▁cat", "▁sat", "▁on", "▁mat", "EN", "END", "▁END", "D.", "ing", "▁yes", "▁no"]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@functools.cache
def tokenizer(name):
    """One of `HUB`, or "small": a few hundred tokens in Llama 2's manner, with byte fallback and a start token."""
    if name != "small":
        return transformers.AutoTokenizer.from_pretrained(HUB[name])
    pieces = ["<unk>", "<s>", "</s>", "<tool>", *(f"<0x{byte:02X}>" for byte in range(128, 256)), "<0x0A>", "<0x1B>"]
    pieces += [*map(chr, range(33, 127)), *_WORDS]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<tool>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)


def ids(name, text):
    return tokenizer(name)(text, add_special_tokens=False)["input_ids"]


_SCRIPTS, _LENGTH = 4, 64


def _recite(params, tokens):
    """At each position, favours the next token of the script that agrees most with the row so far."""
    scripts, vocabulary = params
    length = tokens.shape[1]
    script = jnp.cumsum(tokens[:, None] == scripts[:, :length], axis=-1).argmax(axis=1)
    wanted = scripts[script, jnp.arange(1, length + 1)]
    return jnp.where(wanted[..., None] == jnp.arange(len(vocabulary)), 20.0, vocabulary)


def reciting(name, scripts, ends=None, **options):
    """A pipeline whose model answers each prompt with the given text or ids, and then with the end token."""
    tok = tokenizer(name)
    table = np.full((_SCRIPTS, _LENGTH + 1), tok.eos_token_id)
    for row, (prompt, answer) in zip(table, scripts.items() if isinstance(scripts, dict) else scripts, strict=False):
        start = tok(prompt)["input_ids"] if isinstance(prompt, str) else prompt
        if isinstance(answer, str):
            answer = ids(name, f"x{answer}")[len(ids(name, "x")) :] if name == "small" else ids(name, answer)
        row[: len(start) + len(answer)] = [*start, *answer]
    # The others differ a little, so that no search meets a tie.
    others = np.random.default_rng(0).random(len(tok), np.float32)
    params = jax.device_put((table, others))
    model = from_function(_recite, params, eos_token_id=ends or tok.eos_token_id, max_positions=_LENGTH)
    return jaxgen.Pipeline(model, tok, **options)


_CHECKPOINTS = {
    "gpt2": ("gpt2", {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 48}),
    "smollm2": ("llama", {**oracle.TINY["llama"][1], "num_hidden_layers": 1}),
    "t5": ("t5", {**oracle.TINY["t5"][1], "num_layers": 1, "num_decoder_layers": 1, "vocab_size": 32128}),
    "small": ("gpt2", {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 48, "tie_word_embeddings": False}),
}


@functools.cache
def checkpoint(name):
    """A one-layer model with random weights, saved with the tokenizer of that name, as an `oracle.Pair`."""
    tok, (model_type, settings) = tokenizer(name), _CHECKPOINTS[name]
    folder = Path(tempfile.mkdtemp(prefix=f"jaxgen-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    special = {f"{kind}_token_id": getattr(tok, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    model = oracle.random_reference(model_type, {"vocab_size": len(tok), **special, **settings})
    if name == "small":
        model.lm_head.weight.data[4:134] *= 0.1  # So that the likeliest tokens are text, and not stray bytes.
    model.save_pretrained(folder)
    tok.save_pretrained(folder)
    return oracle.load_pair(folder)


def pipeline(name, generation_config=None):
    return jaxgen.Pipeline(checkpoint(name).ours, tokenizer(name), generation_config)


def joined(chunks):
    """A stream's chunks as `{(prompt_index, sequence_index): (text, tokens, token_texts, finish_reason)}`."""
    results = {}
    for chunk in chunks:
        place = chunk.prompt_index, chunk.sequence_index
        text, tokens, texts, ended = results.get(place, ("", [], [], None))
        assert ended is None, "a chunk came after the last one"
        assert chunk.text or chunk.finish_reason
        assert len(chunk.tokens) == len(chunk.logprobs) == len(chunk.token_texts)
        results[place] = text + chunk.text, tokens + chunk.tokens, texts + chunk.token_texts, chunk.finish_reason
    return results


def as_joined(output):
    """What `joined` must give for the stream of the same call."""
    return {
        (index, n): (result.text, result.tokens, result.token_texts, result.finish_reason)
        for index, results in enumerate(output.generations)
        for n, result in enumerate(results)
    }

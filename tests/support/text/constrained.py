"""Tokenizers, and a model cheap enough to sample over their whole vocabularies."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

from jaxgen import constraints, decode
from jaxgen._core.pytree import PyTree, static
from jaxgen._protocols.model import Cache
from jaxgen.transforms import Setup

_HUB = {"gpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M", "t5": "google-t5/t5-small"}
_CORPUS = ['{"name": "Zoë", "tags": ["猫", "a\\n"], "age": 12, "ok": true, "at": null} yes no é 3.50 😀 привет'] * 2


INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


def closed(properties, **more):
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


def schema_constraint(schema, **options):
    return constraints.json_schema(tokenizer("bytes"), schema, **options)


def validator_of(schema):
    return jsonschema.validators.validator_for(schema)(schema, format_checker=jsonschema.FormatChecker())


def wrap(backend, decoder):
    backend.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def toy_tokenizer(*pieces):
    """Id 0 is the end token, and the pieces follow it."""
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(["</s>", *pieces])}, [])
    return wrap(tokenizers.Tokenizer(model), decoders.Fuse())


@functools.cache
def tokenizer(name):
    """A real one, or a small one of a real kind: "bytes" is byte-level BPE, and "fallback" is laid out as Llama 2's."""
    if name in _HUB:
        return transformers.AutoTokenizer.from_pretrained(_HUB[name])
    if name == "bytes":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=310, initial_alphabet=alphabet, special_tokens=["</s>"], max_token_length=6, show_progress=False
        )
        backend.train_from_iterator(_CORPUS, trainer)
        return wrap(backend, decoders.ByteLevel())
    merges = [("▁", "y"), ("▁y", "e"), ("▁ye", "s"), ("n", "o"), ("▁", "no"), ("▁", "▁"), ("▁", '"'), ('"', ":")]
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *'▁yesno":é', *map("".join, merges)]
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return wrap(backend, decoders.Sequence(steps))


class _NoCache(Cache):
    pass


class _Babbler(PyTree, decode.Model):
    """Picks one of a few random rows of logits by its last token and position."""

    rows: jax.Array
    vocab_size: int = static()
    eos_token_id: int = static()

    def init_cache(self, batch, slots, encoded=None):
        return _NoCache()

    def __call__(self, tokens, positions, mask, cache):
        return ((tokens + positions) % len(self.rows))[..., None], cache

    def logits(self, hidden):
        return self.rows[hidden[..., 0]]


@functools.cache
def babbler(name):
    """A random model with more ids than the tokenizer, which favours the tokens most likely to break a constraint."""
    words = tokenizer(name)
    size = -(-(len(words) + 1) // 64) * 64
    texts = words.batch_decode([[index] for index in range(len(words))])
    awkward = np.ones(size, bool)
    awkward[: len(words)] = [len(text) < 2 or bool(re.search(r'["\\<\]}\ufffd]', text)) for text in texts]
    rng = np.random.default_rng(0)
    boost = np.log(size / awkward.sum()) * rng.uniform(0, 1.5, (7, 1))
    return _Babbler(jnp.asarray(rng.normal(size=(7, size)) + boost * awkward, jnp.float32), size, words.eos_token_id)


def text_of(words, tokens):
    """The text of one result. Special tokens other than a last end token stay in it."""
    tokens = tokens[:-1] if tokens[-1:] == [words.eos_token_id] else tokens
    assert max(tokens, default=0) < len(words)
    assert not set(tokens) & set(words.all_special_ids)
    return words.decode(tokens, clean_up_tokenization_spaces=False)


def least_budget(constraint):
    """As the error for too small a budget gives it."""
    try:
        constraint.check(Setup(2**20, (), 1, budgets=np.array([0])))
    except ValueError as error:
        return int(re.search(r"allow at least (\d+)", str(error))[1])
    return 0


def samples(name, constraint, count):
    """Texts from four budgets, the least that would do among them. They all end without an error."""
    width = 5 if name in _HUB else 50
    budgets = max(least_budget(constraint), 1) + np.array([0, 1, 4, 15])
    texts = []
    for seed, budget in enumerate(np.resize(budgets, count // width).tolist()):
        # A fixed max_new_tokens keeps one compilation, and max_length sets the budget.
        lengths = {"max_new_tokens": 80, "max_length": budget + 1}
        options = {"strategy": decode.Sample(width), "transform": constraint, "key": jax.random.key(seed)}
        out = decode.generate(babbler(name), [1], **lengths, **options)
        assert (np.asarray(out.finish_reason) != decode.FinishReason.ERROR).all()
        assert np.asarray(out.lengths).max() <= budget
        texts += [text_of(tokenizer(name), tokens) for tokens in out.tolist()[0]]
    return texts


def accepted(constraint, texts, name="bytes"):
    """The texts whose own encoding, with the end token, scores finite."""
    words, texts = tokenizer(name), list(texts)
    encoded = [[*words.encode(text, add_special_tokens=False), words.eos_token_id] for text in texts]
    # Few shapes keep compilations few, and short texts are most of them.
    shapes = [(16, 12), (4, 64), (1, 640)] if name == "bytes" else [(2, 96)]
    batches = collections.defaultdict(list)
    for index, tokens in enumerate(encoded):
        batches[next(shape for shape in shapes if len(tokens) <= shape[1])].append(index)
    finite = {}
    for shape, indices in batches.items():
        for start in range(0, len(indices), shape[0]):
            targets, chunk = np.full(shape, -100), indices[start : start + shape[0]]
            for row, index in zip(targets, chunk, strict=False):
                row[: len(encoded[index])] = encoded[index]
            scores = np.asarray(decode.score(babbler(name), [1], targets[None], transform=constraint).token_scores[0])
            assert not np.isnan(scores).any()
            finite.update(zip(chunk, np.isfinite(scores).all(axis=-1), strict=False))
    return [text for index, text in enumerate(texts) if finite[index]]

"""A tiny tokenizer of each family, trained on a few lines, and random models that fit them all."""

import atexit
import functools
import io
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import sentencepiece
import tokenizers
import transformers

import jaxgen
from support import toys

VOCAB = 512
ENGLISH = ["Hello, the river is wide.", "the house is small", "yes or no", "the cat sat on the mat in 1999", "Say more"]
GERMAN = ["Hallo, der Fluss ist breit.", "das Haus ist klein", "ja oder nein, yes", "die Katze saß 2020 auf der Matte"]

DECODERS = ["bytes", "llama", "gemma"]
ENCODER_DECODERS = ["t5", "marian", "marian-separate", "bart"]
TRANSLATORS = {
    "mbart": ("de_DE", "ro_RO"),
    "mbart50": ("de_DE", "fr_XX"),
    "nllb": ("deu_Latn", "fra_Latn"),
    "m2m100": ("de", "fr"),
}

# As Mistral's does, it writes a space before an answer, and none in the prompt for one.
SPACED = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"
)


def _trained(lines, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 20), model_writer=model, minloglevel=2, num_threads=1, hard_vocab_limit=False,
        **{"vocab_size": 90, "model_type": "bpe", "character_coverage": 1.0, **options},
    )  # fmt: skip
    return model.getvalue()


def _pieces(model):
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [(processor.id_to_piece(id), processor.get_score(id)) for id in range(len(processor))]


def _write_vocabulary(path, first, *models):
    pieces = [piece for model in models for piece, _ in _pieces(model) if not piece.startswith("<")]
    path.write_text(json.dumps({piece: id for id, piece in enumerate(dict.fromkeys([*first, *pieces]))}))
    return str(path)


def _byte_level(kind, special):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator((ENGLISH + GERMAN) * 20, 340, show_progress=False, special_tokens=special)
    model = json.loads(backend.to_str())["model"]
    return kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))


def _with_byte_fallback(kind, folder, **options):
    options |= {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    (folder / "tokenizer.model").write_bytes(_trained(ENGLISH + GERMAN, vocab_size=400, **options))
    return kind.from_pretrained(folder, add_bos_token=True)


def _marian(folder, separate):
    source, target, first = _trained(ENGLISH), _trained(GERMAN, vocab_size=120), ["</s>", "<unk>", "<pad>"]
    (folder / "source.spm").write_bytes(source)
    (folder / "target.spm").write_bytes(target)
    vocabularies = [_write_vocabulary(folder / "vocab.json", first, source, *([] if separate else [target]))]
    if separate:
        vocabularies.append(_write_vocabulary(folder / "target_vocab.json", first, target))
    with warnings.catch_warnings(action="ignore"):  # It asks for a package that it does not use.
        spm = (str(folder / f"{side}.spm") for side in ("source", "target"))
        return transformers.MarianTokenizer(*spm, *vocabularies, separate_vocabs=separate)


def _m2m100(folder):
    (folder / "pieces.model").write_bytes(model := _trained(ENGLISH + GERMAN))
    vocabulary = _write_vocabulary(folder / "vocab.json", ["<s>", "<pad>", "</s>", "<unk>"], model)
    return transformers.M2M100Tokenizer(vocabulary, str(folder / "pieces.model"))


def new_tokenizer(family):
    folder = Path(tempfile.mkdtemp(prefix=f"jaxgen-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    fairseq = ["<s>", "<pad>", "</s>", "<unk>"]
    words = [(piece, score) for piece, score in _pieces(_trained(ENGLISH + GERMAN)) if not piece.startswith("<")]
    match family:
        case "bytes":
            return _byte_level(transformers.GPT2Tokenizer, ["<|endoftext|>"])
        case "bart":
            return _byte_level(transformers.RobertaTokenizer, [*fairseq, "<mask>"])
        case "llama":
            return _with_byte_fallback(transformers.LlamaTokenizer, folder)
        case "gemma":
            special = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
            return _with_byte_fallback(transformers.GemmaTokenizer, folder, add_dummy_prefix=False, **special)
        case "t5":
            special = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
            return transformers.T5Tokenizer(special + words, extra_ids=0, clean_up_tokenization_spaces=True)
        case "marian" | "marian-separate":
            return _marian(folder, family == "marian-separate")
        case "mbart":
            return transformers.MBartTokenizer([(token, 0.0) for token in fairseq] + words)
        case "mbart50":
            return transformers.MBart50Tokenizer([(token, 0.0) for token in ("<unk>", "<s>", "</s>")] + words)
        case "nllb":
            letters = dict.fromkeys("▁" + "".join(ENGLISH + GERMAN))
            return transformers.NllbTokenizer({token: id for id, token in enumerate([*fairseq, *letters])}, [])
        case "m2m100":
            return _m2m100(folder)


tokenizer = functools.cache(new_tokenizer)


def pipeline(family, generation_config=None):
    """All families share two models, and so their compilations. Those have more ids than any of the tokenizers."""
    tok = tokenizer(family)
    if family in DECODERS:
        model = toys.transformer(vocab_size=VOCAB, num_hidden_layers=1)
    else:
        model = toys.transformer("t5", vocab_size=VOCAB, num_layers=1)
    return jaxgen.Pipeline(model, tok, {"eos_token_id": tok.eos_token_id, **(generation_config or {})})

"""Tiny checkpoints with real tokenizers, and tasks that need no download."""

import json

import datasets
import pytest
from support.oracle import TINY, random_reference
from transformers import AutoTokenizer

CONTEXT = 32
CHAT = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

LONG = (
    "The ferry left at dawn, and by noon the island was a thin grey line behind us. Nobody on deck spoke much. "
    "A cook came up with tea, looked at the sky, and said that we would have rain before we saw the harbour lights."
)
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "Rome", "a small village", "Oslo"], "answer": 0},
    {"text": "Water freezes into", "choices": ["steam", "ice", "sand"], "answer": 1},
    {"text": "A week has seven", "choices": ["hours", "long years", "days", "cafés"], "answer": 2},
    {"text": "Bees make ", "choices": ["milk", "wool", "paper", "honey"], "answer": 3},
    {"text": f"{LONG} The cook brought", "choices": ["tea", "two loaves of bread", "soup", "rope"], "answer": 0},
]
TEXTS = [{"text": text} for text in (LONG, "Short.", f"{LONG} {LONG[:90]}", "Grüße aus Köln, und bis bald!")]

_ANSWER = {"doc_to_text": "{{text}}", "doc_to_target": "{{choices[answer]}}"}
TASKS = {
    "choose": (
        QUESTIONS,
        {
            "output_type": "multiple_choice",
            "doc_to_text": "text",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
        },
    ),
    "complete": (QUESTIONS, {"output_type": "loglikelihood", **_ANSWER, "doc_to_target": " {{choices[answer]}}"}),
    "read": (TEXTS, {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}),
    "write": (
        QUESTIONS,
        {
            "output_type": "generate_until",
            **_ANSWER,
            "generation_kwargs": {"until": ["s ", "ing"], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
        },
    ),
}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folders of a decoder and an encoder-decoder, each with a context of `CONTEXT` tokens."""
    folders = {}
    for kind, source in {"gpt2": "distilbert/distilgpt2", "t5": "google-t5/t5-small"}.items():
        tokenizer = AutoTokenizer.from_pretrained(source, model_max_length=CONTEXT)
        tokenizer.chat_template = CHAT
        ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        sizes = {"vocab_size": len(tokenizer), **({"n_positions": CONTEXT} if kind == "gpt2" else {})}
        folders[kind] = str(tmp_path_factory.mktemp(kind))
        random_reference(kind, TINY[kind][1] | ids | sizes).save_pretrained(folders[kind])
        tokenizer.save_pretrained(folders[kind])
    return folders


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name, (rows, config) in TASKS.items():
        (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        loading = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": loading, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(source | config))
    return folder


@pytest.fixture(autouse=True)
def _offline_and_quick(monkeypatch):
    # Even for a local file, `datasets` reports a download to its server.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    # Each run would spend seconds on listing the installed packages.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)

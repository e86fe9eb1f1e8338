import json
import re
import types

import numpy as np
import pytest

from jaxgen.config._read import overlay, read_config

CLEAN = {"do_sample": True, "top_k": 50, "temperature": 0.7, "eos_token_id": [2, 3], "stop_strings": ["é\n"]}
TEXT = json.dumps(CLEAN, indent=2, ensure_ascii=False)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "generation_config.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def test_every_form_reads_alike(saved, monkeypatch):
    path = saved(TEXT)
    monkeypatch.setenv("HOME", str(path.parent))
    has_to_dict = types.SimpleNamespace(to_dict=lambda: CLEAN)
    for form in (CLEAN, types.MappingProxyType(CLEAN), has_to_dict, path, str(path), path.parent, f"~/{path.name}"):
        assert read_config(form) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(saved, encoding, newline):
    assert read_config(saved((TEXT + "\n").replace("\n", newline).encode(encoding))) == CLEAN


def test_numbers_in_any_json_spelling_get_their_fields_type(saved):
    text = '{"top_k": 5.0E1, "num_beams": 2.0, "top_p": 1, "min_p": 5e-2, "eos_token_id": 2.0, "top_k": 50}'
    assert repr(read_config(saved(text))) == repr(
        {"top_k": 50, "num_beams": 2, "top_p": 1.0, "min_p": 0.05, "eos_token_id": [2]}
    )


def test_numpy_values_become_plain_ones():
    config = {"top_k": np.int64(5), "top_p": np.float32(0.5), "early_stopping": np.True_, "eos_token_id": np.arange(2)}
    assert repr(read_config(config)) == repr({"top_k": 5, "top_p": 0.5, "early_stopping": True, "eos_token_id": [0, 1]})


def test_nulls_and_bookkeeping_are_unset():
    config = {"top_k": None, "max_time": None, "transformers_version": "4.1", "_from_model_config": True, "_note": "x"}
    assert read_config(config) == {}


@pytest.mark.parametrize(
    "biases",
    [{(4,): 1, (4, 5): -np.inf}, [[[4], 1.0], [[4, 5], -np.inf]], {"(4,)": 1.0, "(4, 5)": -np.inf}],
)
def test_sequence_bias_in_each_spelling_and_read_twice(biases):
    once = read_config({"sequence_bias": biases})
    assert once == read_config(once) == {"sequence_bias": [[[4], 1.0], [[4, 5], -np.inf]]}


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("temperature", "0.7", "a number"),
        ("temperature", float("nan"), "a number"),
        ("temperature", [0.5, 1.0], "a number"),
        ("top_k", 2.5, "a whole number"),
        ("top_k", True, "a whole number"),
        ("max_length", float("inf"), "a whole number"),
        ("do_sample", "false", "true or false"),
        ("early_stopping", "always", 'true, false or "never"'),
        ("eos_token_id", "</s>", "an id or a list of ids"),
        ("decoder_start_token_id", [1, 2], "a whole number"),
        ("bad_words_ids", [1, 2], "a list of lists of ids"),
        ("sequence_bias", {"word": 1.0}, "a list of [[id, ...], bias]"),
        ("exponential_decay_length_penalty", [1], "a pair [start, factor]"),
        ("stop_strings", [1], "a string or a list of strings"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(name, value, allowed):
    with pytest.raises(
        ValueError, match=re.escape(f"{name} in the generation config must be {allowed}, got {value!r}")
    ):
        read_config({name: value})


@pytest.mark.parametrize(("typo", "meant"), [("temprature", "temperature"), ("TOP_P", "top_p"), ("top-k ", "top_k")])
def test_a_misspelt_key_gets_the_nearest_real_one(saved, typo, meant):
    path = saved(json.dumps({typo: None}))
    with pytest.raises(ValueError, match=re.escape(f"{path} has the unknown field {typo!r}; did you mean {meant!r}?")):
        read_config(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\r\n"top_k": 5\r\n"top_p": 1}', "not valid JSON: .* at line 3, column 1"),
        ('{\n"top_p": 0,7}', "not valid JSON: .* at line 2"),
        (" \n", "not valid JSON: it is empty"),
        ('{\n"top_k": 5', "it breaks off at line 2"),
        ('{\n// tuned\n"top_k": 5}', "there is a comment at line 2"),
        ('{\n"top_k": 5, }', "a comma has nothing after it at line 2"),
        ('```json\n{"top_k": 5}\n```', "at line 1, column 1, where it reads '```json'"),
        ('{"do_sample": True}', "where it reads 'True}'"),
        ("[1]", "must hold a JSON object, got a list"),
        ('{"top_k": 5, "top_k": 6}', "sets 'top_k' twice, to 5 and to 6"),
        (TEXT.encode("cp1252"), "not UTF-8, UTF-16 or UTF-32 text"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(saved, content, message):
    with pytest.raises(ValueError, match=rf"generation_config\.json .*{message}"):
        read_config(saved(content))


def test_what_is_not_a_config_is_refused(tmp_path):
    for missing in (tmp_path, tmp_path / "other.json", json.dumps({"suppress_tokens": list(range(200))})):
        with pytest.raises(ValueError, match="must be a JSON file or a folder that holds one; there is no"):
            read_config(missing)
    with pytest.raises(TypeError, match=r"must be a GenerationConfig, a dict or a path, got \[1\]"):
        read_config([1])


def test_either_length_replaces_both():
    bottom = {"max_new_tokens": 5, "min_new_tokens": 2, "top_k": 3, "top_p": 0.5}
    assert overlay({"max_length": 9, "top_k": 4}, bottom) == {
        "max_length": 9,
        "min_new_tokens": 2,
        "top_k": 4,
        "top_p": 0.5,
    }
    assert "min_new_tokens" not in overlay({"min_length": 4}, bottom)

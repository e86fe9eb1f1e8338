"""The table of fields in the docs, the code, and the installed `GenerationConfig` agree."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import oracle
from transformers import GenerationConfig

from jaxgen import decode
from jaxgen.config._fields import DEFAULTS, IGNORED, REFUSED, SUPPORTED
from jaxgen.config._read import read_config, refuse_unsupported

PAGE = Path(__file__).parents[2] / "docs" / "configs.md"
ROWS = re.findall(r"^\| `(\w+)` \| (supported|ignored|error) \|", PAGE.read_text(), re.MULTILINE)

TURNED_ON = {
    "assistant_ensemble_weight": 0.5,
    "cache_implementation": "quantized",
    "constraints": [object()],
    "dola_layers": "high",
    "force_words_ids": [[4]],
    "forced_decoder_ids": [[1, 4]],
    "is_assistant": True,
    "max_time": 0.0,
    "penalty_alpha": 0.6,
    "token_healing": True,
    "watermarking_config": {},
}


def test_the_table_has_every_field_of_transformers():
    fields = {name for name in GenerationConfig().to_dict() if not name.startswith("_")}
    assert fields - dict(ROWS).keys() == set()


def test_the_table_agrees_with_the_code():
    kinds = {"supported": SUPPORTED, "ignored": IGNORED, "error": REFUSED}
    assert sorted(ROWS) == sorted((name, status) for status, names in kinds.items() for name in names)


def test_the_defaults_are_transformers_own():
    theirs = read_config(GenerationConfig._get_default_generation_params())
    refuse_unsupported(theirs, cache_dtype=None)
    differing = {name for name in theirs.keys() & SUPPORTED.keys() if theirs[name] != DEFAULTS[name]}
    assert differing == {"max_length"}


@pytest.mark.parametrize("name", [name for name, status in ROWS if status == "error"])
def test_a_feature_that_we_lack_is_an_error_that_names_it(name):
    config = GenerationConfig(**{name: TURNED_ON[name]})
    with pytest.raises(ValueError, match=f"sets {name}=.*, which jaxgen does not support"):
        decode.generate(oracle.tiny("gpt2").ours, [4], max_new_tokens=2, generation_config=config)


def test_such_a_feature_is_accepted_while_it_is_off():
    off = {"cache_implementation": "static", "penalty_alpha": 0.0, "force_words_ids": []}
    for config in (off, dict.fromkeys(REFUSED, False)):
        refuse_unsupported(read_config(config), cache_dtype=None)


def test_what_transformers_saves_reads_as_the_object_does(tmp_path):
    fields = {"do_sample": True, "top_p": 0.9, "exponential_decay_length_penalty": (3, 1.5)}
    config = GenerationConfig(**fields, sequence_bias={(4,): 1.0, (6, 5): -float("inf")}, use_cache=False)
    config.save_pretrained(tmp_path)
    expected = {**fields, "sequence_bias": [[[4], 1.0], [[6, 5], -float("inf")]]}
    assert read_config(tmp_path) == read_config(config) == expected


def test_a_checkpoints_own_config_applies_under_the_calls(tmp_path):
    shutil.copytree(oracle.tiny("t5").folder, tmp_path, dirs_exist_ok=True)
    search = {"num_beams": 3, "length_penalty": 2.0, "max_length": 9, "min_length": 5, "no_repeat_ngram_size": 2}
    ids = {"forced_bos_token_id": 1, "forced_eos_token_id": 5, "eos_token_id": 5, "decoder_start_token_id": 7}
    GenerationConfig(**search, **ids, begin_suppress_tokens=list(range(6, 20))).save_pretrained(tmp_path)
    pair, prompts = oracle.load_pair(tmp_path), [[4, 9, 12, 6], [17, 8]]
    changes = {"length_penalty": -1.0, "no_repeat_ngram_size": 1, "decoder_start_token_id": 11}
    for config, keywords in [({}, {}), (pair.ours.generation_config, {}), (tmp_path, {}), (changes, changes)]:
        out = decode.generate(pair.ours, prompts, generation_config=config)
        oracle.assert_matches(out, pair.theirs, prompts, **keywords)


def test_reading_a_config_does_not_import_transformers(tmp_path):
    GenerationConfig(num_beams=2).save_pretrained(tmp_path)
    program = (
        "import sys, jaxgen.decode; from jaxgen.config._read import read_config;"
        "print(read_config(sys.argv[1]), {'transformers', 'torch'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert printed == "{'num_beams': 2} set()\n"

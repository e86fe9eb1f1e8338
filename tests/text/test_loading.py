"""The quick way to a tokenizer, against `AutoTokenizer`."""

import json
import shutil
import subprocess
import sys

import pytest
import transformers
from support.checkpoints import edit_json
from support.text import families
from support.text.spelling import HUB, checkpoint, tokenizer

import jaxgen
from jaxgen.text._loading import PLAIN_CASES, load_tokenizer, tokenizer_class

FILES = {"GemmaTokenizer": "gemma", "T5Tokenizer": "t5", "RobertaTokenizer": "bart"}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()
    assert (ours.special_tokens_map, ours.chat_template) == (theirs.special_tokens_map, theirs.chat_template)
    assert (ours.init_kwargs, ours.name_or_path) == (theirs.init_kwargs, theirs.name_or_path)


@pytest.mark.parametrize(("model_type", "named"), PLAIN_CASES)
def test_each_plain_case_gives_the_tokenizer_of_autotokenizer(model_type, named, tmp_path):
    families.tokenizer(FILES.get(PLAIN_CASES[model_type, named], "bytes")).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    for name in {named, named and f"{named}Fast"} - {"PreTrainedTokenizer", "TokenizersBackendFast"}:
        edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=name)
        assert tokenizer_class(str(tmp_path)) is not transformers.AutoTokenizer
        assert_same(load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("name", HUB)
def test_published_tokenizers(name):
    assert tokenizer_class(HUB[name]) is not transformers.AutoTokenizer
    assert_same(load_tokenizer(HUB[name]), transformers.AutoTokenizer.from_pretrained(HUB[name]))


def test_a_pipeline_is_made_and_used_without_pytorch_which_transformers_can_still_use():
    program = (
        "import sys, jaxgen; pipe = jaxgen.Pipeline.from_pretrained(sys.argv[1]);"
        "pipe.tokenizer.apply_chat_template([{'role': 'user', 'content': 'Hi'}]); assert 'torch' not in sys.modules;"
        "import transformers; assert transformers.is_torch_available()"
    )
    subprocess.run([sys.executable, "-c", program, checkpoint("smollm2").folder], check=True)


def test_a_subfolder_holds_the_model_and_its_tokenizer(tmp_path):
    shutil.copytree(checkpoint("small").folder, tmp_path / "step-7")
    pipe = jaxgen.Pipeline.from_pretrained(tmp_path, subfolder="step-7", dtype="auto", token=False, cache_dir=tmp_path)
    assert pipe.tokenizer.get_vocab() == tokenizer("small").get_vocab()

"""For each family and each field of PEFT's config that we accept, an adapter goes from PEFT to jaxgen and back."""

import contextlib
import dataclasses
import functools
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx
from support import oracle
from support.checkpoints import edit_json, tuned
from support.grids import grid

import jaxgen
from jaxgen.models import add_lora, merge_lora, save_adapter
from jaxgen.models._lora import peft_config

PROMPTS, TARGETS = [[5, 6, 7, 8]], [[10, 11, 4]]
KEY = jax.random.key(0)
MULTIMODAL = [f"{name} multimodal" for name in oracle.TOWERS]
RELEASED = Path(__file__).parents[2] / "released"

pytestmark = [
    pytest.mark.filterwarnings("error:.*(missing|unexpected) adapter keys"),
    pytest.mark.filterwarnings("error:Unexpected keyword arguments"),
    pytest.mark.filterwarnings("error:ignoring .* in the adapter"),
    pytest.mark.filterwarnings("error:leaving out the factors"),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """From a family to its checkpoint's folder, and a function that loads it anew in transformers."""

    @functools.cache
    def base(name):
        if name not in MULTIMODAL:
            folder, kind = oracle.tiny(name).folder, type(oracle.tiny(name).theirs)
        else:
            folder, kind = tmp_path_factory.mktemp("base"), transformers.AutoModelForImageTextToText
            oracle.random_multimodal(name.split()[0]).save_pretrained(folder)
        return folder, lambda: kind.from_pretrained(folder, attn_implementation="eager")

    return base


def attention_modules(model):
    """The full names of the text model's attention projections."""
    linear = torch.nn.Linear | transformers.Conv1D
    names = [name for name, module in model.named_modules() if isinstance(module, linear)]
    return [
        name
        for name in names
        if re.search(r"attn|[aA]ttention|mixer\.[qkvo]_", name)
        and not re.search("vision|visual|hyper_connection", name)
    ]


def ending(name):
    return name.rpartition(".")[2]


def stack_of(name):
    return re.search(r"(\w+)\.\d+\.", name)[1]


# Each case makes options from the names of the attention modules, on top of targeting them all.
FIELDS = {
    "patterns": lambda names: {
        "rank_pattern": {names[-1]: 2, ending(names[0]): 6},
        "alpha_pattern": {names[-2]: 64, f"^{re.escape(names[0])}": 1.5},
        "use_rslora": True,
    },
    "regex": lambda names: {"target_modules": "|".join(map(re.escape, names[1:]))},
    "exclude list": lambda names: {"exclude_modules": [names[0].split(".", 1)[1]]},
    "exclude regex": lambda names: {"exclude_modules": rf".*\.{ending(names[0])}"},
    "layers": lambda names: {"target_modules": list(set(map(ending, names))), "layers_to_transform": 0},
    "layers pattern": lambda names: {
        "target_modules": list(set(map(ending, names))),
        "layers_to_transform": [1],
        "layers_pattern": ["absent", stack_of(names[-1])],
    },
    "of no effect": lambda names: {"lora_dropout": 0.5, "qalora_group_size": 4, "fan_in_fan_out": True},
    **{
        start: lambda names, start=start: {"init_lora_weights": start}
        for start in ("gaussian", "eva", "mica", "nora", "orthogonal")
    },
}
NARROWING = ["regex", "exclude list", "exclude regex", "layers", "layers pattern"]


def cases(fields):
    """In every run: each field on Llama, and the cases whose names differ most from ours. The whole grid is slow."""
    cases = [(name, field) for name in [*oracle.TINY, *MULTIMODAL] for field in fields]
    quick = [
        ("mixtral", "regex"),
        *((name, "patterns") for name in MULTIMODAL[:2]),
        *(("llama", one) for one in fields),
    ]
    return pytest.mark.parametrize(("name", "field"), grid(cases, [case for case in quick if case in cases]))


def has_wrapped_projections(model):
    """Gemma 4's encoders have modules named `q_proj` and so on that PEFT refuses to adapt."""
    return any(key.endswith("q_proj.linear.weight") for key in model.state_dict())


def trained_by_peft(model, folder, **options):
    options = {"r": 4, "lora_alpha": 5, "target_modules": attention_modules(model), **options}
    if has_wrapped_projections(model):
        options.setdefault("exclude_modules", r".*(vision|audio)_tower.*")
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in adapted.named_parameters():
        if ".lora_" in name:
            weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
    adapted.save_pretrained(folder)


def read_by_peft(model, folder, **options):
    return peft.PeftModel.from_pretrained(model, folder, **options).eval().get_base_model()


def logits(theirs):
    return oracle.logits_alone(theirs, PROMPTS[0], TARGETS[0])


def assert_there_and_back(folder, load, adapter, has_extra_factors=False):
    def warns(message):
        return pytest.warns(UserWarning, match=message) if has_extra_factors else contextlib.nullcontext()

    with warns("unexpected adapter keys"):
        theirs = read_by_peft(load(), adapter)
    assert abs(logits(theirs) - logits(load())).max() > 0.005
    with warns("does not target them"):
        ours = jaxgen.load_model(folder, adapter=adapter)
    oracle.assert_same_logits(merge_lora(ours), theirs, PROMPTS, TARGETS)  # Merged, all cases share their programs.
    save_adapter(ours, adapter / "back")
    np.testing.assert_allclose(logits(read_by_peft(load(), adapter / "back")), logits(theirs), atol=1e-4)
    oracle.assert_same_logits(merge_lora(jaxgen.load_model(adapter / "back")), theirs, PROMPTS, TARGETS)


@cases(FIELDS)
def test_there_and_back(name, field, base, tmp_path):
    folder, load = base(name)
    trained_by_peft(model := load(), tmp_path, **FIELDS[field](attention_modules(model)))
    assert_there_and_back(folder, load, tmp_path)


@cases(NARROWING)
def test_a_config_that_targets_fewer_modules_than_the_file_holds(name, field, base, tmp_path):
    folder, load = base(name)
    names = attention_modules(model := load())
    targets = names if has_wrapped_projections(model) else list(set(map(ending, names)))
    trained_by_peft(model, tmp_path, target_modules=targets)
    edit_json(tmp_path / "adapter_config.json", **FIELDS[field](names))
    if field == "regex" and any(".experts." in key for key in model.state_dict()):
        # For some such models PEFT keeps only the last word of each match.
        with pytest.raises(ValueError, match="give target_modules as a list"):
            jaxgen.load_model(folder, adapter=tmp_path)
    else:
        assert_there_and_back(folder, load, tmp_path, has_extra_factors=True)


def test_qwens_text_class_reads_and_writes_adapters_of_the_multimodal_checkpoint(base, tmp_path):
    folder, _ = base("qwen3_5 multimodal")

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    trained_by_peft(model := load(), tmp_path, **FIELDS["patterns"](attention_modules(model)))
    assert_there_and_back(folder, load, tmp_path)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_factors_that_we_add_to_a_multimodal_checkpoint_apply_in_peft(name, base, tmp_path):
    folder, load = base(name)
    graph, factors, frozen = nnx.split(add_lora(jaxgen.load_model(folder), 2, key=KEY), nnx.LoRAParam, ...)
    save_adapter(ours := nnx.merge(graph, tuned(factors), frozen), tmp_path)
    oracle.assert_same_logits(merge_lora(ours), theirs := read_by_peft(load(), tmp_path), PROMPTS, TARGETS)
    if name.startswith("qwen") and "_vl" not in name:
        text = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        text = read_by_peft(text, tmp_path, key_mapping={"model.language_model": "model"})
        np.testing.assert_allclose(logits(text), logits(theirs), atol=1e-4)


@pytest.mark.parametrize("name", ["llama", *MULTIMODAL])
def test_every_linear_layer_in_bfloat16_as_trl_saves_it(name, base, tmp_path):
    """The image encoder gets factors too."""
    folder, load = base(name)
    trained_by_peft(load(), tmp_path, target_modules="all-linear", task_type="CAUSAL_LM")
    tensors = safetensors.torch.load_file(path := tmp_path / "adapter_model.safetensors")
    assert any(re.search("vision|visual", key) for key in tensors) == (name in MULTIMODAL)
    safetensors.torch.save_file({key: tensor.bfloat16() for key, tensor in tensors.items()}, path)
    assert_there_and_back(folder, load, tmp_path)
    if name in MULTIMODAL and name.split()[0] not in ("mistral3", "gemma4_unified"):  # Their encoders never load.
        with pytest.raises(ValueError, match="an image encoder takes no factors"):
            jaxgen.load_model(folder, adapter=tmp_path, vision=True)


@pytest.mark.parametrize("name", ["llama", *MULTIMODAL])
def test_an_adapter_as_unsloth_saves_it(name, base, tmp_path):
    """It has a key of its own, a 4-bit base, and one regular expression for text and multimodal models."""
    folder, load = base(name)
    targets = r"(.*(language|text).*|model\.layers\.\d+\.)(self_attn|mlp).*(q_proj|v_proj|down_proj)"
    trained_by_peft(load(), tmp_path, target_modules=targets)
    theirs = read_by_peft(load(), tmp_path)
    edit_json(
        tmp_path / "adapter_config.json",
        base_model_name_or_path="unsloth/tiny-bnb-4bit",
        auto_mapping={"base_model_class": type(theirs).__name__, "unsloth_fixed": True},
        unsloth_training_method="qlora",
    )
    with pytest.warns(UserWarning, match="ignoring unsloth_training_method"):
        ours = jaxgen.load_model(folder, adapter=tmp_path)
    oracle.assert_same_logits(merge_lora(ours), theirs, PROMPTS, TARGETS)


def test_a_multimodal_adapter_of_version_1_is_saved_anew_for_peft(tmp_path):
    shutil.copytree(RELEASED / "gemma3-adapter", tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(RELEASED / "gemma3"))
    save_adapter(ours := jaxgen.load_model(tmp_path), tmp_path)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    oracle.assert_same_logits(ours, theirs.eval().get_base_model(), PROMPTS, TARGETS)


def test_every_field_of_pefts_config_is_read_or_refused_or_has_no_effect():
    known = {*peft_config.READ, *peft_config.OF_NO_EFFECT, *peft_config.RESTRICTED}
    assert known == {field.name for field in dataclasses.fields(peft.LoraConfig)}

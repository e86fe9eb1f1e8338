"""Adapters against the PEFT library, in both directions."""

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx
from support.checkpoints import tuned
from support.oracle import architectures, assert_matches, assert_same_logits, load_pair, logits_alone, tiny
from support.requests import result_of, run

import jaxgen
from jaxgen import decode
from jaxgen.models import add_lora, load_adapter, merge_lora, save_adapter

PROMPTS, TARGETS = [[5, 6, 7, 8], [9]], [[10, 11, 4], [14, 15]]

pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")


def read_by_peft(folder, name):
    return peft.PeftModel.from_pretrained(load_pair(tiny(name).folder).theirs, folder).eval().get_base_model()


def assert_differs_from_the_base(theirs, name):
    difference = logits_alone(theirs, PROMPTS[0], TARGETS[0]) - logits_alone(tiny(name).theirs, PROMPTS[0], TARGETS[0])
    assert abs(difference).max() > 0.01


def written_by_peft(folder, name, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, fan_in_fan_out=name == "gpt2", **options)
    model = peft.get_peft_model(load_pair(tiny(name).folder).theirs, config).eval()
    model.save_pretrained(folder)
    assert_differs_from_the_base(model.get_base_model(), name)
    return model.get_base_model()


@pytest.mark.parametrize(("name", "targets"), [("gpt2", ["c_attn"]), ("llama", ["q_proj", "v_proj"])])
def test_an_adapter_from_peft_gives_its_tokens(name, targets, tmp_path):
    theirs = written_by_peft(tmp_path, name, target_modules=targets)
    assert_matches(
        decode.generate(jaxgen.load_model(tmp_path), PROMPTS, max_new_tokens=8), theirs, PROMPTS, max_new_tokens=8
    )


def test_ranks_and_scales_that_differ_by_module_survive_a_round_trip(tmp_path):
    options = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 9}, "use_rslora": True}
    theirs = written_by_peft(
        tmp_path / "theirs", "llama", target_modules="all-linear", exclude_modules=["0.mlp.gate_proj"], **options
    )
    ours = jaxgen.load_model(tiny("llama").folder, adapter=tmp_path / "theirs")
    assert_same_logits(ours, theirs, PROMPTS, TARGETS)
    save_adapter(ours, tmp_path / "ours")
    assert_same_logits(ours, read_by_peft(tmp_path / "ours", "llama"), PROMPTS, TARGETS)


def test_an_adapter_of_a_bare_model_in_pytorchs_format(tmp_path):
    whole = load_pair(tiny("llama").folder).theirs
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    peft.get_peft_model(whole.model, config).save_pretrained(tmp_path, safe_serialization=False)
    assert_differs_from_the_base(whole, "llama")
    assert_same_logits(jaxgen.load_model(tiny("llama").folder, adapter=tmp_path), whole, PROMPTS, TARGETS)


@architectures("gpt2", "llama")
def test_peft_reads_our_adapter(name, tmp_path):
    graph, factors, frozen = nnx.split(add_lora(tiny(name).ours, 2, key=jax.random.key(0), alpha=3), nnx.LoRAParam, ...)
    save_adapter(ours := nnx.merge(graph, tuned(factors), frozen), tmp_path)
    assert_differs_from_the_base(theirs := read_by_peft(tmp_path, name), name)
    assert_same_logits(ours, theirs, PROMPTS, TARGETS)
    assert_same_logits(merge_lora(jaxgen.load_model(tmp_path)), theirs, PROMPTS, TARGETS)


def test_an_engine_runs_adapters_of_any_rank_together_with_pefts_logits(tmp_path):
    kinds = {
        "few": {"target_modules": ["v_proj"]},
        "all": {"target_modules": "all-linear", "rank_pattern": {"up_proj": 9}},
    }
    theirs = [written_by_peft(tmp_path / name, "llama", **options) for name, options in kinds.items()]
    base, options = tiny("llama").ours, {"input_ids": PROMPTS[0], "max_new_tokens": 4, "return_logits": "raw"}
    asked = [{"model": load_adapter(base, tmp_path / name), "eos_token_id": (), **options} for name in kinds]
    for own, updates in zip(theirs, run(decode.Engine(base, batch_size=2), asked), strict=True):
        result = result_of(updates)
        np.testing.assert_allclose(result.logits[0, 0], logits_alone(own, PROMPTS[0], result.tolist()[0][0]), atol=1e-4)
    with pytest.raises(ValueError, match="factors already"):
        load_adapter(asked[0]["model"], tmp_path / "few")

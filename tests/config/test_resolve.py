"""Where each setting comes from, and what a config turns into."""

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.config._resolve import resolve
from jaxgen.transforms._settings import Setting

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ARGUMENTS = ("strategy", "transform", "max_new_tokens", "max_length", "eos_token_id", "pad_token_id", "return_logits")


class Checkpoint(decode.Model):
    vocab_size, eos_token_id = 100, (3,)

    def __init__(self, generation_config):
        self.generation_config = generation_config


def settings(config, checkpoint=(), **arguments):
    return resolve(Checkpoint(dict(checkpoint)), config, **(dict.fromkeys(ARGUMENTS) | arguments))


def numbers(settings):
    """The chain's numeric settings, in order."""
    leaves = jax.tree.leaves(settings.transform, is_leaf=lambda node: isinstance(node, Setting))
    return [(leaf.name, round(leaf.value.item(), 5)) for leaf in leaves if leaf.name != "prompt_ignore_length"]


def test_without_a_config_only_the_checkpoints_token_ids_apply():
    resolved = settings(None, {"do_sample": True, "repetition_penalty": 2, "max_length": 9, "max_time": 1})
    assert type(resolved.strategy) is decode.Greedy
    assert (numbers(resolved), resolved.max_length, resolved.eos_token_ids, resolved.pad_token_id) == (
        [],
        None,
        (3,),
        3,
    )


def test_the_calls_config_beats_the_checkpoints_which_beats_the_defaults():
    checkpoint = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "min_p": 0.1}
    resolved = settings({"temperature": 0.8, "top_p": None, "min_p": 0.0}, checkpoint)
    assert type(resolved.strategy) is decode.Sample
    assert numbers(resolved) == [("temperature", 0.8), ("top_k", 50), ("top_p", 0.9)]
    assert type(settings({"do_sample": False}, checkpoint).strategy) is decode.Greedy


def test_values_that_turn_a_rule_off_leave_it_out():
    off = {"top_k": 0, "epsilon_cutoff": 1, "eta_cutoff": 1, "bad_words_ids": [], "no_repeat_ngram_size": 0}
    assert numbers(settings({"do_sample": True, **off}, {"no_repeat_ngram_size": 3})) == []


@pytest.mark.parametrize(
    ("arguments", "config", "checkpoint", "expected"),
    [
        ({"max_length": 20}, {"max_new_tokens": 5}, {}, (None, 20)),
        ({"max_length": 20}, {}, {"max_new_tokens": 5}, (None, 20)),
        ({"max_new_tokens": 0}, {"max_length": 9}, {}, (0, None)),
        ({"max_new_tokens": 4, "max_length": 6}, {}, {}, (4, 6)),
        ({}, {"max_length": 20}, {"max_new_tokens": 5}, (None, 20)),
        ({}, {"max_length": 20, "max_new_tokens": 30}, {}, (30, None)),
        ({}, {"max_length": None}, {"max_length": 9}, (None, 9)),
        ({}, {}, {}, (None, None)),
    ],
)
def test_the_first_level_with_either_length_decides_both(arguments, config, checkpoint, expected):
    resolved = settings(config, checkpoint, **arguments)
    assert (resolved.max_new_tokens, resolved.max_length) == expected


def test_the_first_level_with_either_minimum_decides_both():
    assert numbers(settings({"min_length": 4}, {"min_new_tokens": 9})) == [("min_length", 4)]
    assert numbers(settings({"min_new_tokens": 0}, {"min_length": 9})) == [("min_new_tokens", 0)]
    assert numbers(settings({"min_length": 4, "min_new_tokens": 2})) == [("min_new_tokens", 2)]


def test_token_ids():
    config = {"eos_token_id": [5, 6, 5], "decoder_start_token_id": 7}
    assert (settings(config).eos_token_ids, settings(config).pad_token_id) == ((5, 6), 5)
    assert settings(config).decoder_start_token_id == 7
    assert settings(config, eos_token_id=()).eos_token_ids == settings({"eos_token_id": []}).eos_token_ids == ()
    assert settings({"pad_token_id": 0}).pad_token_id == 0
    assert settings({"pad_token_id": 1}, pad_token_id=0).pad_token_id == 0


def test_a_strategy_replaces_the_search_fields_and_decides_whether_truncation_applies():
    config, strategy = {"num_beams": 4, "length_penalty": 2.0, "top_p": 0.5}, decode.Sample()
    resolved = settings(config, strategy=strategy)
    assert resolved.strategy is strategy
    assert numbers(resolved) == [("top_p", 0.5)]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_beams": 1}, decode.Greedy()),
        ({"num_beams": 1, "do_sample": True, "num_return_sequences": 3}, decode.Sample(3)),
        ({"num_beams": 4, "length_penalty": 2, "early_stopping": "never"}, decode.Beam(4, 1, 2.0, "never")),
        ({"num_beams": 4, "do_sample": True, "num_return_sequences": 2}, decode.Beam(4, 2, do_sample=True)),
        ({"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 0.5}, decode.DiverseBeam(4, 2, 0.5)),
    ],
)
def test_the_search_fields_choose_the_strategy(config, expected):
    assert jax.tree.flatten(settings(config).strategy) == jax.tree.flatten(expected)


def test_the_callers_transform_runs_between_the_penalties_and_the_temperature():
    config = {"do_sample": True, "temperature": 0.5, "top_k": 0, "repetition_penalty": 2}
    resolved = settings(config, transform=tx.presence_penalty(1))
    assert [name for name, _ in numbers(resolved)] == ["repetition_penalty", "presence_penalty", "temperature"]


def test_output_flags_choose_the_logits():
    assert settings({"output_logits": True}).return_logits == "raw"
    assert settings({"output_scores": True, "output_logits": False}).return_logits == "processed"
    assert settings({"output_scores": True, "output_logits": True}, return_logits="raw").return_logits == "raw"
    assert settings({}).return_logits is None


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"temperature": 0.7, "top_k": 5, "length_penalty": 2}, {}, "Greedy ignores temperature=0.7, top_k=5, length_"),
        ({"num_beams": 2, "diversity_penalty": 1}, {}, "Beam ignores diversity_penalty=1.0"),
        ({"do_sample": True, "early_stopping": True}, {}, "Sample ignores early_stopping=True"),
        ({"do_sample": True, "top_p": 0.5}, {"strategy": decode.Beam(2)}, "Beam ignores top_p=0.5; it does not sample"),
    ],
)
def test_settings_that_the_strategy_ignores_get_one_warning_at_the_callers_line(config, arguments, message):
    with pytest.warns(UserWarning, match=message) as caught:
        resolved = settings(config, **arguments)
    assert [warning.filename for warning in caught] == [__file__]
    assert resolved.strategy.samples or numbers(resolved) == []


def test_defaults_and_the_checkpoints_settings_cause_no_warning():
    assert numbers(settings({"temperature": 1.0, "top_k": 50}, {"top_p": 0.9, "length_penalty": 2})) == []


def test_a_checkpoints_unknown_field_warns_even_when_its_config_is_passed_back():
    checkpoint = {"chat_format": "chatml", "max_length": 9}
    for config in ({}, checkpoint):
        with pytest.warns(UserWarning, match="checkpoint's generation config has the unknown field 'chat_format'"):
            assert settings(config, checkpoint).max_length == 9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("forced_bos_token_id", 0),
        ("forced_eos_token_id", 2),
        ("exponential_decay_length_penalty", [1, 2]),
        ("top_h", 0.5),
    ],
)
def test_false_turns_off_a_rule_that_has_no_neutral_value(name, value):
    def chain(config, checkpoint):
        return jax.tree.structure(settings({"do_sample": True, **config}, checkpoint).transform)

    assert chain({name: False}, {name: value}) == chain({}, {}) != chain({}, {name: value})


@pytest.mark.filterwarnings("error")
def test_what_whisper_says_about_its_tokens_is_no_setting():
    checkpoint = {"no_timestamps_token_id": 9, "lang_to_id": {"<|en|>": 7}, "forced_decoder_ids": [[1, None]]}
    assert (
        settings({}, {**checkpoint, "max_length": 9}).max_length
        == settings({**checkpoint, "max_length": 9}).max_length
        == 9
    )


@pytest.mark.parametrize(("name", "value", "override"), [("max_time", 5, False), ("num_beams", "4", 1)])
def test_a_fault_in_the_checkpoints_config_is_blamed_on_it_and_can_be_overridden(name, value, override):
    with pytest.raises(ValueError, match=f"checkpoint's generation config.*{name}|{name} in the checkpoint's"):
        settings({}, {name: value})
    assert type(settings({name: override}, {name: value}).strategy) is decode.Greedy


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"do_sample": True, "top_p": 1.5}, "top_p in the generation config: .* at most 1, got 1.5"),
        ({"encoder_repetition_penalty": 0}, "encoder_repetition_penalty in the generation config: .* above 0"),
        ({"num_beams": 0}, "num_beams must be at least 1, got 0"),
        ({"num_beams": 2, "num_return_sequences": 3}, r"num_return_sequences \(3\) must be at most num_beams \(2\)"),
        ({"num_beams": 4, "num_beam_groups": 2, "do_sample": True}, "num_beam_groups=2 cannot be combined"),
        ({"output_logits": True, "output_scores": True}, "output_logits and output_scores are both set"),
        ({"stop_strings": "END"}, "stop_strings needs a tokenizer"),
        ({"eos_token_id": 100}, "eos_token_id holds the id 100"),
        ({"pad_token_id": 2**31}, "pad_token_id must fit in int32"),
        ({"max_new_tokens": -1}, "max_new_tokens must be at least 0"),
    ],
)
def test_a_config_that_cannot_be_served_names_the_field(config, message):
    with pytest.raises(ValueError, match=message):
        settings(config)


TABLE = toys.trigram_table(60)
MODEL, PROMPTS = toys.trigram(TABLE), [[1, 2], [4]]


def test_greedy_copies_are_computed_once_and_warned_of():
    widths = set()

    def note_width(logits, context):
        widths.add(logits.shape[1])
        return logits

    config = {"num_return_sequences": 3, "max_new_tokens": 2, "output_logits": True}
    with pytest.warns(UserWarning, match="num_return_sequences=3 with greedy search gives copies") as caught:
        out = decode.generate(MODEL, PROMPTS, generation_config=config, transform=note_width)
    assert (len(caught), widths) == (1, {1})
    first = TABLE[1, 2].argmax()
    assert out.tolist()[0] == [[first, TABLE[2, first].argmax()]] * 3
    np.testing.assert_allclose(np.asarray(out.logits)[0], [[TABLE[1, 2], TABLE[2, first]]] * 3)


def test_sampling_keeps_50_tokens_by_default_and_new_values_compile_nothing(compilations):
    for index, (extra, kept) in enumerate([({"temperature": 0.5}, 50), ({"temperature": 2, "top_k": 7}, 7)]):
        config, key = {"do_sample": True, "max_new_tokens": 2, "output_scores": True, **extra}, jax.random.key(index)
        compilations.clear()
        logits = np.asarray(decode.generate(MODEL, PROMPTS, generation_config=config, key=key).logits)
        assert bool(compilations) == (index == 0)
        assert (np.isfinite(logits).sum(axis=-1) == kept).all()
        assert logits[0, 0, 0].max() == pytest.approx(TABLE[1, 2].max() / extra["temperature"])


def test_a_strategy_of_the_callers_gets_no_top_k_that_nobody_asked_for():
    assert numbers(settings({}, strategy=decode.Sample())) == numbers(settings({"do_sample": True, "top_k": 0}))
    assert numbers(settings({}, {"top_k": 7}, strategy=decode.Sample())) == numbers(
        settings({"do_sample": True, "top_k": 7})
    )


def test_sampling_transforms_under_a_configs_greedy_search_warn():
    rules = tx.chain(tx.repetition_penalty(1.2), tx.top_p(0.9))
    settings({"do_sample": True}, transform=rules)
    with pytest.warns(UserWarning, match="whatever TopP does.*do_sample=True"):
        settings({}, transform=rules)


def test_whispers_choices_of_prompt_are_not_ignored():
    whisper = {"no_timestamps_token_id": 9, "return_timestamps": False, "task": "transcribe"}
    settings(whisper, whisper)
    for config in ({"return_timestamps": True}, whisper | {"task": "translate"}):
        with pytest.raises(ValueError, match="decoder_input_ids"):
            settings(config, whisper)

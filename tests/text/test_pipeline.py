"""What a call does with its prompts and its arguments."""

import datetime
import itertools
import json
import re
import shutil
import warnings

import jax
import numpy as np
import pytest
import transformers
from support import toys
from support.text.spelling import as_joined, checkpoint, ids, joined, pipeline, reciting, tokenizer

import jaxgen
from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode._engine.runner import Runner
from jaxgen.text import PromptError
from jaxgen.text._seeds import Seeds

PROMPTS = ["the cat", "b", "sat on the mat", "a", "é", "the cat", "on a mat the cat sat"]
SAMPLE = {"do_sample": True, "top_k": 0, "max_new_tokens": 8}


def tokens(out):
    return [[result.tokens for result in results] for results in out.generations]


def test_the_output_has_the_prompts_and_the_time():
    before = datetime.datetime.now(datetime.UTC)
    out = reciting("small", {"a": " cat"})("a", max_new_tokens=8)
    assert (out.prompts, out.generations[0][0].text) == (["a"], " cat")
    assert before <= out.created <= datetime.datetime.now(datetime.UTC)
    assert json.loads(json.dumps(out.to_dict()))["generations"][0][0]["token_texts"] == [" cat", ""]


def test_no_prompts_give_no_results():
    pipe = pipeline("small")
    assert pipe([]).generations == list(pipe.stream([])) == list(pipe.as_completed([])) == pipe.score([], []) == []


def test_a_budget_of_nothing_gives_an_empty_result():
    pipe = reciting("small", {"a": " cat"}, generation_config={"max_new_tokens": 0})
    assert joined(pipe.stream("a")) == as_joined(pipe("a")) == {(0, 0): ("", [], [], "length")}


@pytest.mark.parametrize("stop", [None, ["a", "e", "t", "o"]])
def test_with_a_seed_results_do_not_depend_on_the_batch_size(stop):
    pipe = pipeline("small", SAMPLE)
    together = tokens(pipe(PROMPTS, seed=3, stop=stop))
    assert tokens(pipe(iter(PROMPTS), seed=3, stop=stop, batch_size=2)) == together
    completed = dict(pipe.as_completed(PROMPTS, seed=3, stop=stop, batch_size=2))
    assert [[completed[index][0].tokens] for index in range(7)] == together
    assert together[0] != together[5]


def test_seeds_are_the_documented_keys():
    pipe, rows = pipeline("small", SAMPLE), tokenizer("small")(PROMPTS)["input_ids"]
    seeds = [5, 1, 2, 3, 4, 5, 6]
    for seed, key in ((3, jax.random.key(3)), (seeds, [jax.random.key(seed) for seed in seeds])):
        assert tokens(pipe(PROMPTS, seed=seed)) == decode.generate(
            pipe.model, rows, key=key, generation_config=SAMPLE
        ).tolist()  # fmt: skip


def test_every_bit_of_a_seed_counts():
    pipe, seeds = pipeline("small", SAMPLE), [0, 2**32, 2**33, -(2**32), 2**31, 2**63 - 1, -1]
    assert len({str(row) for row in tokens(pipe(["a"] * 7, seed=seeds))}) == 7
    assert tokens(pipe(PROMPTS, seed=0)) != tokens(pipe(PROMPTS, seed=2**32))
    for seed in (-1, -(2**31), 2**32 - 1):
        np.testing.assert_array_equal(Seeds([seed], None).key(0), jax.random.key_data(jax.random.key(seed)))


def test_a_prompt_may_be_token_ids():
    pipe, rows = pipeline("small", SAMPLE), tokenizer("small")(PROMPTS)["input_ids"]
    expected = pipe(PROMPTS, seed=3).generations
    assert pipe([np.array(rows[0]), jax.numpy.array(rows[1]), *rows[2:]], seed=3).generations == expected
    assert (
        pipe(rows[0], seed=3).generations
        == pipe(np.array(rows[:1]), seed=3).generations
        == pipe(PROMPTS[0], seed=3).generations
    )
    assert pipe.score(np.array(rows[0]), [" sat", "s"]) == pipe.score(PROMPTS[0], [" sat", "s"])


@pytest.mark.parametrize("extra", [{}, {"stop": "sat"}, {"batch_size": 1}])
def test_the_likeliest_tokens_come_with_their_texts(extra):
    pipe = reciting("small", {"a": " the cat sat on", "b": " on"})
    [result], _ = pipe(["a", "b"], max_new_tokens=8, top_logprobs=2, **extra).generations
    assert [row[0] for row in result.top_tokens] == result.tokens
    assert [row[0] for row in result.top_texts[:3]] == [" the", " cat", " sat"]
    expected = decode.score(pipe.model, [tokenizer("small")("a")["input_ids"]], [result.tokens], top_logprobs=2)
    np.testing.assert_allclose(result.top_logprobs, expected.top_logprobs[0], atol=1e-5)
    [scored] = pipe.score("a", " the cat", top_logprobs=2)
    assert (scored.top_tokens, scored.top_texts) == (result.top_tokens[:2], result.top_texts[:2])
    np.testing.assert_allclose(scored.top_logprobs, result.top_logprobs[:2], atol=1e-5)
    assert result.truncate(1.0).top_tokens == result.top_tokens[: len(result.truncate(1.0).tokens)]


@pytest.mark.parametrize("search", [{}, {"num_beams": 2, "num_return_sequences": 2}])
def test_a_stream_has_the_likeliest_tokens_too(search):
    pipe, call = reciting("small", {"a": " the 😀 cat sat"}), {"max_new_tokens": 8, "top_logprobs": 2, "stop": "sat"}
    chunks = list(pipe.stream("a", include_prompt=True, **call, **search))
    for n, result in enumerate(pipe("a", **call, **search).generations[0]):
        for name in ("top_tokens", "top_texts", "top_logprobs"):
            streamed = [row for chunk in chunks if chunk.sequence_index == n for row in getattr(chunk, name)]
            assert streamed == getattr(result, name)
            assert len(streamed) == len(result.tokens)


def after_two_tokens(context):
    return context.num_generated >= 2


def test_stop_when_ends_a_result():
    pipe, call = reciting("small", {"a": " the cat sat"}), {"max_new_tokens": 8, "stop_when": after_two_tokens}
    expected = {(0, 0): (" the cat", ids("small", "the cat"), [" the", " cat"], "stop")}
    assert as_joined(pipe("a", **call)) == joined(pipe.stream("a", **call)) == expected


@pytest.mark.parametrize("form", ["text", "chat", "prompt to score", "continuation"])
def test_a_huge_text_is_refused_from_its_start(form, monkeypatch):
    pipe, huge, sizes = pipeline("small"), "the cat " * 2_500_000, []
    encode = type(pipe.tokenizer).__call__
    monkeypatch.setattr(type(pipe.tokenizer), "__call__", lambda *a, **k: sizes.append(len(a[1])) or encode(*a, **k))
    with pytest.raises(PromptError, match=r"of its 20,000,0\d\d characters .* the model has 48 positions"):
        {
            "text": lambda: pipe(huge),
            "chat": lambda: pipe([{"role": "user", "content": huge}]),
            "prompt to score": lambda: pipe.score(huge, "a"),
            "continuation": lambda: pipe.score("a", huge),
        }[form]()
    assert sum(sizes) < 100_000


def test_a_long_text_of_few_tokens_is_taken():
    pipe = reciting("t5", [(ids("t5", "The cat"), "sat")])
    assert pipe("The" + " " * 100_000 + "cat", max_new_tokens=8).generations[0][0].text == " sat"


def test_without_a_seed_each_call_draws_anew():
    pipe = pipeline("small", SAMPLE)
    assert tokens(pipe(PROMPTS)) != tokens(pipe(PROMPTS))


def test_a_thousand_prompts_come_back_in_order_under_a_bar(capsys):
    scripts = {"a": " the", "b b": " cat sat", "the the the": " on the mat", "on " * 20 + "on": ""}
    prompts = np.random.default_rng(0).choice(list(scripts), 1000)
    out = reciting("small", scripts)(prompts, max_new_tokens=8, batch_size=32, progress=True)
    assert [results[0].text for results in out.generations] == [scripts[prompt] for prompt in prompts]
    captured = capsys.readouterr()
    assert "1000/1000" in captured.err
    assert not captured.out


def test_the_longest_prompts_run_first(monkeypatch):
    seen, original = [], Runner.add
    monkeypatch.setattr(Runner, "add", lambda self, job: seen.append(job.length) or original(self, job))
    prompts = ["a", "a a a", "b", "b b b", "a a"]
    reciting("small", {})(prompts, max_new_tokens=8, stop="x", stop_when=after_two_tokens, batch_size=2)
    assert seen == [4, 4, 3, 2, 2]


def test_as_completed_reads_an_endless_source_as_it_goes():
    read = []
    prompts = (read.append(n) or "a" for n in itertools.count())
    completed = reciting("small", {"a": " cat"}).as_completed(prompts, max_new_tokens=8, batch_size=2)
    assert [results[0].text for _, results in itertools.islice(completed, 10)] == [" cat"] * 10
    assert len(read) < 20


@pytest.mark.parametrize("stop", [None, "x"])
def test_a_bad_prompt_is_named_and_the_results_before_it_are_kept(stop):
    pipe, done = reciting("small", {"a": " cat"}), {}
    with pytest.raises(PromptError, match="prompt 5: it has 71 tokens, and the model has 64 positions") as raised:
        done.update(pipe.as_completed([*"aaaaa", "a " * 69 + "a", "a"], max_new_tokens=8, batch_size=2, stop=stop))
    assert raised.value.index == 5
    assert {index: results[0].text for index, results in done.items()} == dict.fromkeys(range(5), " cat")


def test_settings_come_from_keywords_then_one_config_then_the_checkpoint(tmp_path):
    shutil.copytree(checkpoint("small").folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 7, "eos_token_id": []}')
    (file := tmp_path / "mine.json").write_text('{"max_new_tokens": 3}')

    def length(pipe, *config, **keywords):
        return len(pipe("a", *config, **keywords).generations[0][0].tokens)

    assert length(jaxgen.Pipeline.from_pretrained(tmp_path)) == 7
    pipe = jaxgen.Pipeline.from_pretrained(tmp_path, generation_config={"max_new_tokens": 5})
    assert length(pipe) == 5
    assert length(pipe, file) == 3
    assert length(pipe, transformers.GenerationConfig(max_length=6)) == 4
    assert length(pipe, {"num_beams": 1}) == 7
    assert length(pipe, file, max_length=8) == 6
    assert length(pipe, max_length=8, max_new_tokens=9) == 6
    assert length(pipe, max_new_tokens=None) == 5


def test_a_checkpoints_own_stop_strings_apply(tmp_path):
    text = pipeline("small")("a", max_new_tokens=8).generations[0][0].text
    stop = next(character for character in text[1:] if character.isascii())
    shutil.copytree(checkpoint("small").folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"stop_strings": [stop], "max_new_tokens": 8}))
    pipe = jaxgen.Pipeline.from_pretrained(tmp_path)
    assert pipe("a").generations[0][0].text == text.partition(stop)[0]
    assert pipe("a", stop=[]).generations[0][0].text == text


def test_with_no_length_a_prompt_gets_256_tokens_within_the_context():
    lengths = [len(row[0]) for row in tokens(pipeline("small")(["a", "a " * 9 + "a"], eos_token_id=[]))]
    assert lengths == [48 - 2, 48 - 11]
    unlimited = jaxgen.Pipeline(toys.trigram(np.zeros((250, 250, 1), np.float32)[..., [0] * 250]), tokenizer("small"))
    assert len(tokens(unlimited("a"))[0][0]) == 256


def test_past_its_trained_length_a_model_warns_and_goes_on_for_many_prompts_too():
    model = toys.transformer(vocab_size=len(tokenizer("small")), max_position_embeddings=8, num_hidden_layers=1)
    pipe = jaxgen.Pipeline(model, tokenizer("small"), {"eos_token_id": []})
    with pytest.raises(PromptError, match="pass max_new_tokens to go past it"):
        pipe("a " * 9)
    with pytest.warns(UserWarning, match="trained on"):
        assert [len(row[0]) for row in tokens(pipe(["a", "b"], max_new_tokens=12, batch_size=1))] == [12, 12]


def test_a_strategy_and_a_transform_are_passed_on():
    pipe, options = pipeline("small"), {"strategy": decode.Beam(2, 2), "transform": tx.no_repeat_ngram(1)}
    expected = decode.generate(pipe.model, tokenizer("small")("a")["input_ids"], max_new_tokens=8, **options)
    out = pipe("a", max_new_tokens=8, **options)
    assert tokens(out) == expected.tolist()
    assert [result.score for result in out.generations[0]] == pytest.approx(expected.scores[0].tolist())


def test_guidance_and_hidden_states_are_those_of_decode():
    pipe, config = pipeline("small"), {"max_new_tokens": 6, "guidance_scale": 3.0, "output_hidden_states": True}
    *rows, negative = tokenizer("small")(["the cat", "b", "on the mat"])["input_ids"]
    expected = decode.generate(pipe.model, rows, negative_prompt_ids=[negative], generation_config=config)
    for options in ({}, {"batch_size": 1}):
        out = pipe(["the cat", "b"], config, negative_prompt="on the mat", **options)
        assert tokens(out) == expected.tolist()
        [result] = out.generations[1]
        np.testing.assert_allclose(result.hidden, expected.hidden[1, 0, : len(result.tokens)], atol=1e-4)
    assert tokens(pipe(["the cat", "b"], config)) != expected.tolist()


def test_bad_words_are_banned_with_and_without_a_space():
    pipe = reciting("gpt2", {"A": " big cat", "B": " big\ncat"})
    texts = [results[0].text for results in pipe(["A", "B"], max_new_tokens=3, bad_words="cat").generations]
    assert [text[:4] for text in texts] == [" big"] * 2
    assert not any("cat" in text for text in texts)
    assert pipe(["A", "B"], max_new_tokens=3, bad_words=["dog"]).generations[1][0].text == " big\ncat"


def test_include_prompt_moves_the_spans():
    [[result]] = reciting("small", {"a b": " the cat"})("a b", max_new_tokens=8, include_prompt=True).generations
    assert (result.text, result.spans) == ("a b the cat", [(3, 7), (7, 11), (11, 11)])


def test_logits_are_filled_when_the_config_asks():
    pipe = reciting("small", {"a": " the cat sat"}, generation_config={"max_new_tokens": 8})
    assert pipe("a").generations[0][0].logits is None
    [[result]] = pipe("a", output_logits=True, stop="cat").generations
    assert result.logits.argmax(axis=-1).tolist() == result.tokens == ids("small", "the cat")


def test_a_row_with_no_allowed_token_ends_with_an_error():
    pipe = reciting("small", {"a": " the cat"})
    call = {"max_new_tokens": 8}
    call["transform"] = lambda logits, context: jax.numpy.where(context.num_generated[..., None] > 0, -np.inf, logits)
    assert joined(pipe.stream("a", **call)) == {(0, 0): (" the", ids("small", "the"), [" the"], "error")}


def test_an_ignored_setting_warns_once_however_many_batches_run():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reciting("small", {})(list("aabab"), max_new_tokens=8, temperature=0.5, stop="x", batch_size=2)
    assert [(str(warning.message)[:30], warning.filename) for warning in caught] == [
        ("Greedy ignores temperature=0.5", __file__)
    ]


class Intercepted(Exception):
    pass


@pytest.fixture
def given(monkeypatch):
    """The ids that `decode` is given for one prompt."""

    def given(pipe, prompt, **arguments):
        def intercept(runner, plan, batch, *_):
            raise Intercepted(batch.input_ids[0].tolist())

        monkeypatch.setattr(Runner, "make_job", intercept)
        with pytest.raises(Intercepted) as raised:
            pipe(prompt, max_new_tokens=2, **arguments)
        return raised.value.args[0]

    return given


def test_a_start_token_is_never_added_twice(given):
    pipe, chat = pipeline("small"), [{"role": "user", "content": "a"}]
    expected = pipe.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert given(pipe, chat) == given(pipe, [chat]) == expected
    assert given(pipe, pipe.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)) == expected
    assert expected.count(1) == given(pipe, "a").count(1) == 1


def test_a_chat_that_ends_with_the_assistant_is_continued(given):
    pipe, chat = pipeline("small"), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the"}]
    assert pipe.tokenizer.decode(given(pipe, chat)) == "<s>[user]a</s>[assistant]the"


def test_an_empty_prompt_starts_from_the_start_token(given):
    assert given(reciting("gpt2", {}), "") == [50256]
    assert given(reciting("gpt2", {}), "", bos_token_id=7) == [7]
    assert given(pipeline("small"), "") == [1]
    with pytest.raises(PromptError, match="prompt 1: it is empty, and the model has no start token"):
        reciting("t5", {})(["a", ""])


@pytest.mark.parametrize(
    ("prompts", "arguments", "error", "message"),
    [
        (None, {}, TypeError, "prompts must be a string.*got NoneType"),
        ({"role": "user", "content": "a"}, {}, TypeError, "got dict"),
        (["a", 7], {}, PromptError, "prompt 1: it must be a string, a list of chat messages or .* got 7"),
        (["a", [1, 2.0]], {}, PromptError, "prompt 1: it must be a string"),
        (["a", [1, -2]], {}, PromptError, "prompt 1: it holds the id -2, and the model's ids are 0 to"),
        ([1, 2**70], {}, PromptError, f"prompt 0: it holds the id {2**70},"),
        ("a", {"top_logprobs": -1}, ValueError, "top_logprobs must be at least 0"),
        ("a", {"negative_prompt": "b"}, ValueError, "negative_prompt needs a guidance_scale"),
        ("a", {"negative_prompt": ["b", "a"], "guidance_scale": 2}, ValueError, "negative_prompt: it must be a string"),
        ("a", {"stop_when": 3}, TypeError, "stop_when must be a function"),
        (["a", [{"role": "user"}]], {}, PromptError, "prompt 1: a chat message needs a role and a string"),
        ([{"role": "User ", "content": "a"}], {}, PromptError, "the role 'User '; write 'user'"),
        ([{"role": "tool", "content": "a"}], {}, PromptError, "the chat template refuses it: no tools here"),
        (["a", "b\ud800"], {}, PromptError, "prompt 1: character 1 .* not valid Unicode"),
        (["a", "a a a"], {"max_length": 4}, PromptError, r"prompt 1: it has 4 tokens, so max_length \(4\)"),
        (["a " * 46 + "a"], {}, PromptError, r"it has 48 tokens, so the model's context \(48\)"),
        ("a", {"max_new_tokens": 47}, PromptError, "2 tokens and 47 new ones make 49, and the model has 48"),
        ("a", {"max_new_token": 5}, ValueError, "did you mean 'max_new_tokens'"),
        ("a", {"temperature": [0.5], "do_sample": True}, ValueError, "temperature .* must be a number"),
        (["a", "b"], {"transform": tx.temperature([0.5, 1])}, ValueError, "^temperature has one value per prompt"),
        (["a", "b"], {"strategy": decode.Beam(2, length_penalty=[1, 2])}, ValueError, "^length_penalty has one value"),
        ("a", {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ("a", {"seed": [1, 2]}, ValueError, "seed has 2 values for 1 prompts"),
        ("a", {"seed": 0.5}, TypeError, "seed must be an int"),
        ("a", {"seed": 2**64}, ValueError, "seed must fit in 64 bits"),
        ("a", {"stop": ""}, ValueError, "stop holds an empty string"),
        ("a", {"stop": [3]}, TypeError, "stop must be a string or a list of strings"),
        ("a", {"bad_words": [[3]]}, TypeError, "bad_words must be a string or a list of strings"),
        ("a", {"regex": "a", "choices": ["a"]}, ValueError, "got choices and regex"),
        ("a", {"transform": "top_k"}, TypeError, "^transform must be a function"),
        ("a", {"penalty_alpha": 0.5}, ValueError, "penalty_alpha"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(prompts, arguments, error, message, compilations):
    with pytest.raises(error, match=message):
        pipeline("small")(prompts, **arguments)
    assert not compilations


def test_a_pipeline_that_does_not_fit_together_says_so(tmp_path):
    with pytest.raises(PromptError, match=r"the id 15496 \('Hello'\), and the model's ids are 0 to 23"):
        jaxgen.Pipeline(toys.transformer(), tokenizer("gpt2"))("Hello")
    with pytest.raises(PromptError, match="no chat template"):
        reciting("gpt2", {})([{"role": "user", "content": "a"}])
    with pytest.raises(TypeError, match="tokenizer must be a transformers tokenizer, got str"):
        jaxgen.Pipeline(toys.transformer(), "gpt2")
    with pytest.raises(TypeError, match=r"model must be a decode\.Model"):
        jaxgen.Pipeline("gpt2", tokenizer("gpt2"))
    with pytest.raises(ValueError, match="include_prompt is for decoders"):
        jaxgen.Pipeline(toys.transformer("t5"), tokenizer("small"))("a", include_prompt=True)
    shutil.copytree(checkpoint("small").folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tok*"))
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))}.* tokenizer|tokenizer of"):
        jaxgen.Pipeline.from_pretrained(tmp_path)


def test_from_pretrained_passes_on_how_to_load():
    folder = checkpoint("small").folder

    def leaves(**options):
        return jax.tree.leaves(jaxgen.Pipeline.from_pretrained(folder, **options).model)

    assert {leaf.dtype.name for leaf in leaves(dtype="bfloat16")} == {"bfloat16"}
    assert "int8" in {leaf.dtype.name for leaf in leaves(quantize="int8")}
    with pytest.raises(ValueError, match="revision='v1' is for Hub names"):
        leaves(revision="v1")


def test_a_mesh_changes_no_result():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    pipe = jaxgen.Pipeline.from_pretrained(checkpoint("small").folder, SAMPLE, mesh=mesh)
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(pipe.model)} == {4}
    expected = as_joined(pipeline("small", SAMPLE)(PROMPTS, seed=3))
    assert as_joined(pipe(PROMPTS, seed=3, batch_size=3)) == expected
    assert joined(pipe.stream(PROMPTS, seed=3, batch_size=3)) == expected


def test_drafts_are_passed_on_and_change_no_result():
    pipe = pipeline("small", {"max_new_tokens": 12})
    expected = as_joined(pipe("a b a b"))
    assert as_joined(pipe("a b a b", prompt_lookup_num_tokens=3)) == expected
    assert joined(pipe.stream("a b a b", draft=decode.DraftModel(pipe.model, num_tokens=2))) == expected
    for draft in ({"prompt_lookup_num_tokens": 3}, {"draft": decode.PromptLookup()}):
        with pytest.raises(ValueError, match=r"(?i)beam"):
            pipe("a", num_beams=2, **draft)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choices": ["yes", "no"]}, "yes|no"),
        ({"regex": r"[ab]{2} \. é"}, r"[ab]{2} \. é"),
        ({"json_schema": {"type": "integer", "enum": [1, 2, 3]}}, "[123]"),
    ],
)
def test_constrained_text_matches(constraint, pattern):
    out = pipeline("small", SAMPLE)(PROMPTS, seed=0, **constraint)
    texts = {results[0].text for results in out.generations}
    assert all(re.fullmatch(pattern, text) for text in texts), texts
    assert len(texts) > 1


def test_a_constraint_keeps_spaces_that_the_tokenizer_would_tidy():
    assert pipeline("t5")("a", choices=["a , b ."], max_new_tokens=12).generations[0][0].text == "a , b ."

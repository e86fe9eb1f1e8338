"""The adapter against the harness's own `hf` model, which runs each request alone."""

import functools
import json
import runpy
import subprocess
import sys

import lm_eval
import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from support.oracle import TINY, random_reference
from support.text.counted import counted, fed
from support.text.serving import NAME, serving
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import jaxgen
from jaxgen import decode
from jaxgen.harness import JaxgenLM

TASKS = ["choose", "complete", "read", "write"]

pytestmark = pytest.mark.filterwarnings("ignore:.* are cut")


@pytest.fixture(scope="module")
def evaluate(task_folder):
    manager = TaskManager(include_path=task_folder, include_defaults=False)

    @functools.cache
    def evaluate(model, arguments, tasks=tuple(TASKS), **options):
        options = {"batch_size": 1 if model == "hf" else 4, "device": "cpu", "bootstrap_iters": 0, **options}
        return lm_eval.simple_evaluate(model, arguments, list(tasks), task_manager=manager, **options)

    return evaluate


@pytest.fixture(scope="module")
def ours(checkpoints):
    return JaxgenLM(checkpoints["gpt2"], batch_size=4)


@pytest.fixture(scope="module")
def theirs(checkpoints):
    return HFLM(checkpoints["gpt2"], device="cpu")


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, index) for index, one in enumerate(arguments)]


def responses(run, task):
    flat = [one for sample in run["samples"][task] for (one,) in sample["resps"]]
    return [part for one in flat for part in (one if isinstance(one, tuple) else [one])]


def near(value, tolerance):
    return pytest.approx(value, rel=tolerance) if isinstance(value, float) else value


def assert_same_run(actual, expected):
    assert actual["results"].keys() == expected["results"].keys()
    for task, figures in expected["results"].items():
        assert responses(actual, task) == [near(part, 1e-5) for part in responses(expected, task)], task
        assert actual["results"][task] == {name: near(figure, 1e-4) for name, figure in figures.items()}, task


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_every_response_and_figure_is_that_of_hf(evaluate, checkpoints, kind):
    with pytest.warns(UserWarning) as caught:
        actual = evaluate("jaxgen", f"pretrained={checkpoints[kind]}")
    assert_same_run(actual, evaluate("hf", f"pretrained={checkpoints[kind]}"))
    assert any(responses(actual, "write"))
    said = " ".join(str(warning.message) for warning in caught)
    assert "5 of 24 contexts are cut" in said and "1 of 5 prompts are cut" in said


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("add_bos_token=True,max_length=20,prefix_token_id=13", {}),
        ("add_bos_token=True", {"apply_chat_template": True}),
    ],
)
def test_options_mean_what_they_mean_to_hf(evaluate, checkpoints, arguments, options):
    runs = [evaluate(model, f"pretrained={checkpoints['gpt2']},{arguments}", **options) for model in ("jaxgen", "hf")]
    assert_same_run(*runs)
    assert responses(runs[0], "read") != responses(evaluate("hf", f"pretrained={checkpoints['gpt2']}"), "read")


@pytest.mark.parametrize(
    ("tasks", "length"), [(("choose", "complete", "read"), 30), pytest.param(("write",), 31, marks=pytest.mark.slow)]
)
def test_through_the_server_every_response_and_figure_is_that_of_hf(evaluate, checkpoints, monkeypatch, tasks, length):
    """`local-completions` takes the last token and one new one out of `max_length`, so `hf` is given as much less."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    folder = checkpoints["gpt2"]
    with serving(jaxgen.Pipeline.from_pretrained(folder), api_key="key") as served:
        remote = f"model={NAME},tokenizer={folder},tokenizer_backend=huggingface,base_url={served.url}/completions"
        actual = evaluate("local-completions", f"{remote},max_length=32,max_retries=1", tasks)
    assert_same_run(actual, evaluate("hf", f"pretrained={folder},max_length={length}", tasks))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_real_checkpoints(evaluate, name):
    """Real logits are large, so `hf` in float32 is itself over 1e-5 from `hf` in float64. That sets the bound."""
    ours, theirs, exact = (
        evaluate(model, f"pretrained={name},dtype={dtype},max_length=32")
        for model, dtype in (("jaxgen", "float32"), ("hf", "float32"), ("hf", "float64"))
    )

    def error(run):
        pairs = [pair for task in TASKS for pair in zip(responses(run, task), responses(exact, task), strict=True)]
        assert all(one == other for one, other in pairs if not isinstance(other, float))
        return max(abs(one / other - 1) for one, other in pairs if isinstance(other, float))

    assert error(ours) < max(1e-5, 2 * error(theirs))
    for task, figures in theirs["results"].items():
        assert ours["results"][task] == {name: near(figure, 1e-4) for name, figure in figures.items()}, task


@pytest.mark.slow
def test_flan_t5_keeps_its_own_head():
    """Given a name, `hf` ties this model's head to its embedding. So the oracle here is transformers' own loss."""
    name, pair = "google/flan-t5-small", ("The capital of France is", " Paris")
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    labels = tokenizer(pair[1], add_special_tokens=False, return_tensors="pt").input_ids
    loss = model(**tokenizer(pair[0], return_tensors="pt"), labels=labels).loss.item()
    ((logprob, _),) = JaxgenLM(name).loglikelihood(requests(pair))
    assert logprob == pytest.approx(-loss * labels.numel(), rel=1e-5)


def test_greedy_and_empty_contexts(ours, theirs):
    (greedy,) = theirs.generate_until(requests(("The sea", {"max_gen_toks": 1})))
    asked = requests(("The sea", greedy), ("The sea", f"{greedy} and"), ("", "The sea"), ("", "<|endoftext|>The sea"))
    actual = ours.loglikelihood(asked)
    assert actual == [pytest.approx(answer, rel=1e-5) for answer in theirs.loglikelihood(asked)]
    assert [is_greedy for _, is_greedy in actual] == [True, False, False, False]


@pytest.mark.parametrize("length", [0, 31, 32, 33, 64])
def test_texts_around_the_size_of_a_window(ours, theirs, length):
    asked = requests((" the" * length,))
    assert ours.loglikelihood_rolling(asked) == pytest.approx(theirs.loglikelihood_rolling(asked), rel=1e-5)


def test_choices_share_a_pass_over_their_context_within_the_batch_size(ours, theirs, monkeypatch):
    shapes, score = [], decode.score

    def record(model, contexts, targets, **options):
        shapes.append((len(contexts), len(targets[0])))
        return score(model, contexts, targets, **options)

    monkeypatch.setattr(decode, "score", record)
    asked = requests(*[("Count to", f" {number}") for number in range(11)])
    assert ours.loglikelihood(asked) == [pytest.approx(answer, rel=1e-5) for answer in theirs.loglikelihood(asked)]
    assert shapes == [(1, 4), (1, 4), (1, 3)]


def test_shots_and_questions_are_read_once_and_the_figures_are_those_of_hf(task_folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    reference = random_reference("gpt2", TINY["gpt2"][1] | ids | {"vocab_size": len(tokenizer), "n_positions": 256})
    reference.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    manager = TaskManager(include_path=task_folder, include_defaults=False)
    shots = "".join(f"Question {n}: what is {n} and {n}? It is {2 * n}.\n" for n in range(8))

    def run(model, task):
        options = {"system_instruction": shots, "bootstrap_iters": 0, "limit": 4}
        return lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, **options)

    ours = JaxgenLM(counted(jaxgen.Pipeline.from_pretrained(tmp_path)), batch_size=16)
    theirs, start = HFLM(str(tmp_path), device="cpu"), len(tokenizer.encode(shots))
    for task, new in (("choose", 0), ("write", 6)):
        actual, count = fed(run, ours, task)
        assert_same_run(actual, run(theirs, task))
        asked = [arguments for sample in actual["samples"][task] for arguments in sample["arguments"]]
        questions = sum(len(tokenizer.encode(context)) - start + 1 for context in {context for context, _ in asked})
        answers = sum(new or len(tokenizer.encode(answer)) + 1 for _, answer in asked)
        assert start < count <= start + questions + answers < 2 * start


def test_each_request_has_its_own_generation_settings(ours, theirs):
    (free,) = theirs.generate_until(requests(("The sea", {"max_gen_toks": 12})))
    middle = len(free) // 2
    settings = [
        {"max_gen_toks": 12},
        {"max_gen_toks": 12, "until": free[middle - 5 : middle + 5]},
        {"max_new_tokens": 3},
        {"max_gen_toks": 12, "max_length": 7},
        {"max_gen_toks": 12, "num_beams": 3},
    ]
    asked = requests(*[("The sea", one) for one in settings])
    texts = ours.generate_until(asked)
    assert texts == theirs.generate_until(asked)
    assert texts[1] == free[: middle - 5]
    assert len(set(texts)) == len(texts)


def test_flags_that_hf_takes(checkpoints, ours):
    asked = requests(("The sea", " is calm"))
    lm = JaxgenLM.create_from_arg_string(f"pretrained={checkpoints['gpt2']},dtype=auto,trust_remote_code=True")
    assert lm.loglikelihood(asked) == ours.loglikelihood(asked)


def test_a_template_gets_its_arguments_and_no_role_that_it_refuses(checkpoints):
    template = (
        "{{ tools[0].name }} {{ enable_thinking }} {% for m in messages %}"
        "{{ raise_exception('no system') if m.role == 'system' }}{{ m.content }}{% endfor %}"
    )
    arguments = {"chat_template_args": {"tools": [{"name": "add"}]}, "enable_thinking": False, "device": "cpu"}
    ours, theirs = (model(checkpoints["gpt2"], **arguments) for model in (JaxgenLM, HFLM))
    ours.tokenizer.chat_template = theirs.tokenizer.chat_template = template
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with pytest.warns(UserWarning, match="system messages are left out.*no system"):
        assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat) == "add False Hi"


def test_thoughts_are_left_out_of_an_answer(ours, theirs, monkeypatch):
    asked = requests(("The sea", {"max_gen_toks": 12}))
    pipe = jaxgen.Pipeline(ours.model, ours.tokenizer)
    [[free]] = pipe("The sea", max_new_tokens=12).generations
    for end in (free.tokens[2], free.token_texts[2]):
        monkeypatch.setattr(theirs, "think_end_token", end)
        thinking = JaxgenLM(pipe, enable_thinking=True, think_end_token=end)
        assert thinking.generate_until(asked) == theirs.generate_until(asked) != [free.text]
    with pytest.raises(ValueError, match="enable_thinking is for tasks that generate"):
        thinking.loglikelihood(requests(("The sea", " is")))


def test_repeats_draw_different_samples_and_the_harness_seed_fixes_them(ours):
    def draw(seed):
        np.random.seed(seed)
        return ours.generate_until(requests(*[("The sea", {"max_gen_toks": 6, "temperature": 0.8})] * 3))

    assert len(set(draw(0))) == 3
    assert draw(0) == draw(0) != draw(1)


def test_answers_are_cached_before_a_later_request_fails(ours, tmp_path, monkeypatch):
    monkeypatch.setattr(ours, "cache_hook", ours.cache_hook)
    cached = CachingLM(ours, str(tmp_path / "answers.db"))
    good, bad = requests(("The sea", {"max_gen_toks": 3}), ("The sea", {"max_gen_toks": 32}))
    with pytest.raises(ValueError, match=r"max_gen_toks \(32\) leaves no room"):
        cached.generate_until([good, bad])
    expected = ours.generate_until([good])
    assert list(cached.dbdict.values()) == expected
    cached.dbdict.close()


def test_a_pipeline_can_be_evaluated(ours):
    wrapped = JaxgenLM(jaxgen.Pipeline(ours.model, ours.tokenizer), batch_size="auto:2", max_batch_size=4)
    asked = requests(("The sea", " is calm"))
    assert wrapped.batch_size == 4
    assert wrapped.loglikelihood(asked) == ours.loglikelihood(asked)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_length": 33}, ValueError, "max_length is 33, and the model has 32 positions"),
        ({"batch_size": "0"}, ValueError, "batch_size"),
        ({"batch_size": "many"}, TypeError, "batch_size"),
        ({"enable_thinking": True}, ValueError, "needs think_end_token"),
        ({"device": "mps"}, ValueError, "device is 'mps'"),
        ({"dtype": "float16"}, TypeError, "already loaded, so it takes no dtype"),
    ],
)
def test_bad_arguments(ours, arguments, error, message):
    with pytest.raises(error, match=message):
        JaxgenLM(jaxgen.Pipeline(ours.model, ours.tokenizer), **arguments)


def test_bad_requests_and_unknown_arguments(ours, checkpoints):
    with pytest.raises(TypeError, match="peft"):
        JaxgenLM(checkpoints["gpt2"], peft="adapter")
    with pytest.raises(ValueError, match="'lo' has 0 tokens after the context 'hel'"):
        ours.loglikelihood(requests(("hel", "lo")))
    with pytest.raises(ValueError, match="has 33 tokens"):
        ours.loglikelihood(requests(("The", " the" * 33)))
    with pytest.raises(ValueError, match="top_pp"):
        ours.generate_until(requests(("The", {"max_gen_toks": 3, "top_pp": 0.5})))


def shell_arguments(checkpoints, task_folder, output):
    model = ["--model", "jaxgen", "--model_args", f"pretrained={checkpoints['gpt2']}", "--batch_size", "4"]
    return ["run", *model, "--include_path", str(task_folder), "--tasks", "read", "--output_path", str(output)]


def assert_wrote_the_figures_of_hf(output, evaluate, checkpoints):
    (written,) = output.rglob("results*.json")
    expected = evaluate("hf", f"pretrained={checkpoints['gpt2']}")["results"]["read"]["bits_per_byte,none"]
    assert json.loads(written.read_text())["results"]["read"]["bits_per_byte,none"] == pytest.approx(expected, rel=1e-5)


def test_the_command_line(evaluate, checkpoints, task_folder, tmp_path, monkeypatch):
    # Indexing the harness's thousands of own tasks would take longer than all the rest of this test.
    monkeypatch.setattr(TaskManager, "__init__", functools.partialmethod(TaskManager.__init__, include_defaults=False))
    monkeypatch.setattr(sys, "argv", ["jaxgen.harness", *shell_arguments(checkpoints, task_folder, tmp_path)])
    runpy.run_module("jaxgen.harness", run_name="__main__")
    assert_wrote_the_figures_of_hf(tmp_path, evaluate, checkpoints)


@pytest.mark.slow
def test_the_command_line_needs_no_pytorch(evaluate, checkpoints, task_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = (
        "import runpy; from importlib.machinery import PathFinder; find = PathFinder.find_spec;"
        "PathFinder.find_spec = lambda name, *rest: None if name == 'torch' else find(name, *rest);"
        "runpy.run_module('jaxgen.harness', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", program, *shell_arguments(checkpoints, task_folder, tmp_path)], check=True)
    assert_wrote_the_figures_of_hf(tmp_path, evaluate, checkpoints)

"""Settings for one line, OpenAI's batch files, and jobs that resume."""

import copy
import dataclasses
import fcntl
import json
import resource
import shutil
from pathlib import Path

import jax
import pytest
import tokenizers
from support.text.spelling import checkpoint, pipeline

import jaxgen
from jaxgen import transforms as tx

CHAT = [{"role": "user", "content": "a"}]
LINES = [{"prompt": "the cat", "id": 0}, {"prompt": "the cat", "n": 2}, {"prompt": "b", "seed": 5}, {"prompt": "a"}]
JOB = ["--input", "in.jsonl", "--max-new-tokens", 8, "--do-sample", "--seed", 3, "--output", "out.jsonl"]
OUT = Path("out.jsonl")


@pytest.fixture
def model():
    return checkpoint("small").folder


def jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def by_place(records):
    results = {(record["prompt_index"], record["sequence_index"]): record["tokens"] for record in records}
    assert len(results) == len(records), "a result is there twice"
    return results


def expected(prompts, **arguments):
    generations = pipeline("small")(prompts, max_new_tokens=8, **arguments).generations
    return {(i, n): result.tokens for i, results in enumerate(generations) for n, result in enumerate(results)}


def saved():
    return [json.loads(line) for line in OUT.read_text().splitlines()]


def test_a_line_has_its_own_settings_and_other_keys_stay_metadata(run, model):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "boolean"}}}
    lines = [
        {"prompt": "a", "max_tokens": 2, "choices": ["x", "y"], "temperature": None},
        {"messages": CHAT, "max_completion_tokens": 3},
        {"prompt": "a", "n": 2, "do_sample": True, "seed": 1},
        {"prompt": "a", "response_format": schema},
    ]
    prompts = [
        {"prompt": "a", "max_new_tokens": 2},
        {"messages": CHAT, "max_new_tokens": 3},
        {"prompt": "a", "num_return_sequences": 2, "do_sample": True, "seed": 1},
        {"prompt": "a", "json_schema": {"type": "boolean"}},
    ]
    records = run("generate", model, "--max-new-tokens", 8, "--json", stdin=jsonl(lines)).records
    assert by_place(records) == expected(prompts)
    assert [record["metadata"] for record in records if "metadata" in record] == [{"choices": ["x", "y"]}]
    ranked = run("generate", model, "--max-new-tokens", 8, stdin=jsonl(lines[2:3])).out
    assert [line[:2] for line in ranked.splitlines()] == ["1.", "2."]


def test_openais_batch_files(run, model):
    bodies = {
        "/v1/chat/completions": {"model": "gpt", "messages": [{"role": "developer", "content": "b"}, *CHAT], "seed": 2},
        "/v1/completions": {"prompt": ["a", "b"], "temperature": 0, "max_tokens": 5, "presence_penalty": 2},
    }
    lines = [{"custom_id": url[4], "method": "POST", "url": url, "body": body} for url, body in bodies.items()]
    prompts = [
        {"messages": [{"role": "system", "content": "b"}, *CHAT], "do_sample": True, "top_k": 0, "seed": 2},
        *({"prompt": text, "max_new_tokens": 5, "transform": tx.presence_penalty(2)} for text in "ab"),
    ]
    records = run("generate", model, "--max-new-tokens", 8, "--json", stdin=jsonl(lines)).records
    assert by_place(records) == expected(prompts)
    assert {record["metadata"]["url"] for record in records if record["prompt_index"]} == {"/v1/completions"}


def test_a_job_that_was_cut_anywhere_resumes_to_the_results_of_an_unbroken_one(run, model):
    Path("in.jsonl").write_bytes(jsonl(LINES))
    prompts = ["the cat", {"prompt": "the cat", "num_return_sequences": 2}, LINES[2], "a"]
    unbroken = expected(prompts, do_sample=True, seed=3)
    assert unbroken[0, 0] != unbroken[1, 0]
    ran = run("generate", model, *JOB)
    assert (ran.status, ran.out, by_place(saved())) == (0, "", unbroken)

    lines = sorted(OUT.read_bytes().splitlines(keepends=True))
    two = b"".join(lines[:2])  # It has one of the second prompt's two results.
    cuts = [(b"", lines[0][:5]), (two, lines[2][:-9]), (two, b"\0\0"), (two[:-1], b""), (b"".join(lines), b"")]
    for kept, broken in [*cuts, (b"".join(lines[2:]), b"")]:
        OUT.write_bytes(kept + broken)
        assert run("generate", model, *JOB, "--resume").status == 0
        assert by_place(saved()) == unbroken
        assert OUT.read_bytes().startswith(kept)
    assert {path.name for path in Path().iterdir()} == {"in.jsonl", "out.jsonl"}


def test_only_what_is_missing_is_run(run, model):
    Path("in.jsonl").write_bytes(jsonl(LINES))
    run("generate", model, *JOB, "--resume")
    OUT.write_bytes(jsonl(record for record in saved() if record["prompt_index"] != 3))
    shutil.copytree(model, "moved")
    assert "1/1" in run("generate", "moved", *JOB, "--resume", "--progress", "--batch-size", 2).err


def test_results_are_never_overwritten_or_mixed(run, model, monkeypatch):
    def refused(*flags):
        before, ran = OUT.read_bytes(), run("generate", model, *JOB, *flags)
        assert (ran.status, OUT.read_bytes()) == (1, before)
        return ran.err

    Path("in.jsonl").write_bytes(jsonl(LINES))
    run("generate", model, *JOB)
    OUT.write_bytes(OUT.read_bytes()[:-9])
    assert "pass --resume" in refused()
    for flags in (["--seed", 4], ["--top-p", 0.5], ["--stop", "x"], ["--include-prompt"]):
        assert "line 1: this result is from other settings" in refused("--resume", *flags)
    for lines in (LINES[::-1], LINES[:3], [*LINES[:3], {"prompt": "a", "top_k": 3}]):
        Path("other.jsonl").write_bytes(jsonl(lines))
        assert "another input" in refused("--resume", "--input", "other.jsonl")
    with OUT.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in refused("--resume")

    pipe = pipeline("small")
    weights, structure = jax.tree.flatten(pipe.model)
    weights[-1] = weights[-1].at[..., -1].add(1)
    configured, tokenizer = copy.copy(pipe.model), copy.deepcopy(pipe.tokenizer)
    config = json.loads(configured.origin.config) | {"layer_norm_epsilon": 0.1}
    configured.origin = dataclasses.replace(configured.origin, config=json.dumps(config))
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    for parts in (
        (structure.unflatten(weights), pipe.tokenizer),
        (configured, pipe.tokenizer),
        (pipe.model, tokenizer),
    ):
        monkeypatch.setattr(jaxgen.Pipeline, "from_pretrained", lambda _, parts=parts: jaxgen.Pipeline(*parts))
        assert "another model" in refused("--resume")
    for foreign in (b"notes", jsonl(LINES), b'{"prompt_index": 0\n'):
        OUT.write_bytes(foreign)
        assert "line 1: it is no result" in refused("--resume")


def test_a_file_of_the_first_format_is_resumed_only_on_the_users_word(run, model):
    Path("in.jsonl").write_bytes(jsonl(LINES))
    lines = (Path(__file__).parents[1] / "released/results.jsonl").read_bytes().splitlines(keepends=True)
    OUT.write_bytes(b"".join(lines))
    assert run("generate", model, *JOB, "--resume").status == 0
    whole = by_place(saved())
    OUT.write_bytes(kept := b"".join(lines[:2]))
    assert "add --same-model" in run("generate", model, *JOB, "--resume").err
    assert "other settings" in run("generate", model, *JOB, "--resume", "--same-model", "--seed", 4).err
    assert run("generate", model, *JOB, "--resume", "--same-model").status == 0
    assert OUT.read_bytes().startswith(kept)
    assert by_place(saved()).keys() == whole.keys()


def test_a_write_that_fails_names_the_file(run, model):
    Path("in.jsonl").write_bytes(jsonl(LINES))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        ran = run("generate", model, *JOB)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (ran.status, ran.err) == (1, "jaxgen: error: [Errno 27] File too large: 'out.jsonl'\n")


def test_the_prompts_of_one_batch_line_draw_as_on_the_server(run, model):
    line = {"url": "/v1/completions", "body": {"prompt": ["a", "a"], "seed": 1, "max_tokens": 8}}
    records = run("generate", model, "--json", stdin=jsonl([line])).records
    assert by_place(records) == expected(["a", "a"], do_sample=True, top_k=0, seed=1)


def test_a_bad_line_is_found_before_any_work(run, model):
    Path("in.jsonl").write_bytes(jsonl([*LINES, {"prompt": "a " * 70}]))
    assert "in.jsonl, line 5" in run("generate", model, *JOB).err
    assert OUT.read_bytes() == b""


def test_scores_resume_too(run, model):
    texts, command = ["the cat", "b é", "sat on"], ["score", model, "--output", OUT, "--resume"]
    run(*command, stdin="\n".join(texts).encode())
    OUT.write_bytes(OUT.read_bytes()[:-9])
    assert run(*command, stdin="\n".join(texts).encode()).status == 0
    assert [(record["prompt_index"], record["total_logprob"]) for record in saved()] == [
        (index, pytest.approx(one.total_logprob, rel=1e-5)) for index, one in enumerate(pipeline("small").score(texts))
    ]

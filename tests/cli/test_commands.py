"""The two commands, run in this process and compared with the pipeline."""

import copy
import json
import math
import re
import sys
from pathlib import Path

import jax
import pytest
from support.text.spelling import checkpoint, pipeline, reciting

import jaxgen

LINES = ["the cat", "b é", "sat on the mat"]
TEXT = "".join(f"{line}\n" for line in LINES)
JSONL = "".join(json.dumps({"prompt": line}, ensure_ascii=False) + "\n" for line in LINES)
SHORT = ["--max-new-tokens", 8]


@pytest.fixture
def model():
    return checkpoint("small").folder


@pytest.fixture
def recites(monkeypatch):
    """Makes any model's name load a model that spells the given answers."""
    return lambda scripts: monkeypatch.setattr(jaxgen.Pipeline, "from_pretrained", lambda _: reciting("small", scripts))


def test_one_prompt_streams(run, recites, monkeypatch):
    recites({"a": " the 😀\n cat"})
    writes = []
    monkeypatch.setattr("jaxgen.cli._generate.write", writes.append)
    assert run("generate", "model", "--max-new-tokens", 16, "a").status == 0
    assert writes == [" the", " ", "😀", "\n", " cat", "", "\n"]


def test_scores_are_visible_without_a_terminal(run, model):
    [[result]] = pipeline("small")("a", max_new_tokens=8).generations
    ran = run("generate", model, "a", *SHORT, "--show-scores")
    pairs = zip(result.token_texts, result.logprobs, strict=True)
    assert (ran.out, ran.err) == ("".join(f"{text}[{math.exp(logprob):.2f}]" for text, logprob in pairs) + "\n", "")


def test_on_a_terminal_scores_are_coloured_and_the_text_cannot_steer_it(run, recites, monkeypatch):
    recites({"a": " the\x1b"})
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert run("generate", "model", "a", *SHORT).out == " the\\x1b\n"
    out = run("generate", "model", "a", *SHORT, "--show-scores", "--bad-words", "</s>").out
    assert out.startswith("\x1b[32m the\x1b[0;2m[1.00]\x1b[0m\x1b[32m\\x1b")
    assert run("score", "model", "--prompt", "a", " cat", "--show-scores").out.count("\x1b[31m cat") == 1
    monkeypatch.setenv("NO_COLOR", "1")
    assert run("generate", "model", "a", *SHORT, "--show-scores").out == " the[1.00]\\x1b[1.00][1.00]\n"


def test_beams_are_ranked(run, model):
    [results] = pipeline("small")("a", max_new_tokens=8, num_beams=3, num_return_sequences=2).generations
    Path("beams.json").write_text('{"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 30}')
    lines = run("generate", model, "a", "--config", "beams.json", *SHORT).out.splitlines()
    texts = [result.text.replace("\\", "\\\\") for result in results]
    assert lines == [f"1. ({results[0].score:.3f}) {texts[0]}", f"2. ({results[1].score:.3f}) {texts[1]}"]


def test_json_has_a_line_for_each_result(run, model):
    flags = "--do-sample --top-p .9 --num-return-sequences 2 --seed 4 --batch-size 2 --json --progress"
    ran = run("generate", model, *SHORT, *flags.split(), stdin=TEXT.encode())
    call = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "seed": 4, "batch_size": 2}
    expected = [
        {"prompt_index": index, "sequence_index": n, "prompt": LINES[index], **result.to_dict()}
        for index, results in pipeline("small").as_completed(LINES, max_new_tokens=8, **call)
        for n, result in enumerate(results)
    ]
    assert ran.records == expected
    assert len(expected) == 6
    assert "3/3" in ran.err


def test_many_prompts_give_one_line_each_in_order(run, recites):
    recites({"a": " the cat sat\n on the", "b": "", "the": " mat"})
    ran = run("generate", "model", *SHORT, "--batch-size", 2, stdin=b"a\nb\nthe\nb\n")
    assert (ran.status, ran.out, ran.err) == (0, " the cat sat\\n on the\n\n mat\n\n", "")


def test_stop_strings_take_escapes(run, recites):
    recites({"a": " the cat\n on"})
    assert (
        run("generate", "model", "a", *SHORT, "--stop", r"t\n", "--stop", "x", "--include-prompt").out == "a the ca\n"
    )


def test_flags_reach_the_pipeline(run, model, monkeypatch):
    calls = []
    monkeypatch.setattr(jaxgen.Pipeline, "as_completed", lambda *call, **options: calls.append((*call, options)) or [])
    Path("schema.json").write_text('{"type": "boolean"}', encoding="utf-16")
    flags = (
        "--json --chat --dtype bfloat16 --no-do-sample --early-stopping never --suppress-tokens 5,6 --eos-token-id 7 "
        "--bad-words-ids [[8,9]] --top-k 5.0 --json-schema schema.json --prompt-lookup-num-tokens 3 "
        "--guidance-scale 2 --negative-prompt b"
    )
    assert run("generate", model, *flags.split(), "--", "-a").status == 0
    assert run("generate", model, "a", "--json", "--draft-model", model, "--num-assistant-tokens", 2).status == 0
    assert run("generate", model, "a", "--json", "--quantize", "int8", "--regex", "a+", "--early-stopping").status == 0
    (pipe, prompts, options), (_, _, drafted), (quantized, _, last) = calls
    assert prompts == [[{"role": "user", "content": "-a"}]]
    assert options == {
        "progress": False, "generation_config": {}, "do_sample": False, "early_stopping": "never", "top_k": 5,
        "suppress_tokens": [5, 6], "eos_token_id": [7], "bad_words_ids": [[8, 9]], "json_schema": {"type": "boolean"},
        "prompt_lookup_num_tokens": 3, "include_prompt": False, "guidance_scale": 2.0,
        "negative_prompt": [{"role": "user", "content": "b"}],
    }  # fmt: skip
    assert (type(drafted["draft"]), drafted["draft"].num_tokens) == (jaxgen.decode.DraftModel, 2)
    assert (last["regex"], last["early_stopping"]) == ("a+", True)
    assert "bfloat16" in dtypes(pipe.model)
    assert "int8" in dtypes(quantized.model)


def dtypes(model):
    return {leaf.dtype.name for leaf in jax.tree.leaves(model)}


def test_choices(run, model):
    assert run("generate", model, "a", *SHORT, "--choices", "the cat", "no").out in ("the cat\n", "no\n")


FILES = {
    "clean.txt": TEXT.encode(),
    "bom.txt": TEXT.encode("utf-8-sig"),
    "joined.txt": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "notepad.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "unmarked.txt": TEXT.encode("utf-16-be"),
    "gaps.txt": ("\n" + TEXT.replace("\n", "\n\n \t\n")).encode(),
    "unended": TEXT.rstrip().encode(),
    "clean.jsonl": JSONL.encode(),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "strings.jsonl": "\n".join(map(json.dumps, LINES)).encode(),
    "text.ndjson": JSONL.replace("prompt", "text").encode("utf-8-sig"),
    "sniffed": JSONL.encode(),
    "array.json": json.dumps([{"prompt": line} for line in LINES], indent=2).encode(),
    "sniffed-array": json.dumps(LINES).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_read_as_people_save_them(run, recites, name):
    recites({})
    Path(name).write_bytes(FILES[name])
    records = run("generate", "model", "--input", name, *SHORT, "--json").records
    assert [(record["prompt_index"], record["prompt"]) for record in records] == list(enumerate(LINES))


def test_only_line_ends_end_a_prompt(run, recites):
    recites({})
    lines = ['{"a": 1} ', "  b\u2028c\x0cd"]
    ran = run("generate", "model", *SHORT, "--json", "--input-format", "text", stdin="\n".join(lines).encode())
    assert [record["prompt"] for record in ran.records] == lines


def test_json_lines_may_be_chats_and_keep_their_other_keys(run, recites):
    recites({})
    chat = [{"role": "user", "content": "a"}]
    lines = f"{json.dumps({'id': 7, 'messages': chat})}\n{json.dumps(chat)}\n"
    first, second = run("generate", "model", *SHORT, "--json", stdin=lines.encode()).records
    assert (first["prompt"], first["metadata"], second["prompt"]) == (chat, {"id": 7}, chat)


TOOL = {"type": "function", "function": {"name": "add"}}


@pytest.fixture
def with_tools(monkeypatch):
    """Makes any model's name load one whose template shows what it is given."""
    pipe = reciting("small", {})
    tok = copy.deepcopy(pipe.tokenizer)
    tok.chat_template = "{{ tools[0].function.name if tools }}/{{ mood }}/{{ messages[0].content }}"
    monkeypatch.setattr(jaxgen.Pipeline, "from_pretrained", lambda _: jaxgen.Pipeline(pipe.model, tok))
    return jaxgen.Pipeline(pipe.model, tok)


@pytest.mark.parametrize("tools", [[TOOL], TOOL, {"tools": [TOOL]}])
def test_tools_and_template_variables_come_from_flags(run, with_tools, tools):
    Path("tools.json").write_text(json.dumps(tools, indent=2), encoding="utf-16")
    for value in ("tools.json", json.dumps(tools)):
        flags = "--chat", "--tools", value, "--chat-template-kwargs", '{"mood": "b"}'
        assert run("generate", "model", "a", *SHORT, "--include-prompt", *flags).out.startswith("add/b/a")
    [record] = run("score", "model", "--prompt", "a", " cat", "--json", "--top-logprobs", 2, *flags).records
    [expected] = with_tools.score(with_tools.tokenizer.encode("add/b/a")[1:], " cat", top_logprobs=2)
    assert (record["logprobs"], record["top_texts"]) == (expected.logprobs, expected.top_texts)


def test_a_line_may_have_its_own_tools_and_parts_and_token_ids(run, with_tools):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    lines = [
        {"messages": parts, "tools": [TOOL], "chat_template_kwargs": {"mood": "b"}},
        {"messages": parts, "tools": None},
        {"prompt": with_tools.tokenizer.encode("the cat")},
    ]
    stdin = "\n".join(map(json.dumps, lines)).encode()
    records = run("generate", "model", "--max-new-tokens", 0, "--include-prompt", "--json", stdin=stdin).records
    assert {record["prompt_index"]: record["text"] for record in records} == {0: "add/b/a", 1: "//a", 2: "<s> the cat"}


def test_score(run, model):
    pipe = pipeline("small")
    [one] = pipe.score("the cat")
    figures = f"logprob {one.total_logprob:.3f}\tperplexity {one.perplexity:.2f}\ttokens 2"
    assert run("score", model, "the cat").out == f"{figures}\tthe cat\n"

    pairs = "".join(json.dumps({"prompt": "a", "continuation": line}) + "\n" for line in LINES)
    for flags, stdin, expected in (
        (["--window", 3, "--stride", 1], TEXT, pipe.score(LINES, window=3, stride=1)),
        (["--prompt", "a"], TEXT, pipe.score("a", LINES)),
        ([], pairs, pipe.score("a", LINES)),
        (["--chat"], pairs, pipe.score([{"role": "user", "content": "a"}], LINES)),
    ):
        records = run("score", model, "--json", *flags, stdin=stdin.encode()).records
        assert [record["logprobs"] for record in records] == [result.logprobs for result in expected]
        assert [record["prompt_index"] for record in records] == [0, 1, 2]


@pytest.mark.parametrize("command", [["generate", *SHORT, "--batch-size", 2], ["score", "--prompt", "a"]])
def test_a_prompt_that_is_too_long_is_named_by_its_line_after_the_results_before_it(run, recites, command):
    recites({})
    Path("in.txt").write_text("\n" + TEXT + "a " * 70 + "\nb\n")
    ran = run(command[0], "model", *command[1:], "--input", "in.txt", "--json")
    assert (ran.status, sorted(record["prompt_index"] for record in ran.records)) == (1, [0, 1, 2])
    assert re.fullmatch(r"jaxgen: error: in\.txt, line 5: .* the model has 64 positions\n", ran.err)


def test_warnings_take_one_line(run, recites):
    recites({"a": " cat"})
    ran = run("generate", "model", "a", *SHORT, "--temperature", 0.5)
    assert (ran.status, ran.out) == (0, " cat\n")
    assert re.fullmatch(r"jaxgen: warning: Greedy ignores temperature=0\.5.*\n", ran.err)


def test_a_result_that_ends_in_an_error_is_pointed_out(run, recites):
    recites({})
    everything = ",".join(map(str, range(pipeline("small").model.vocab_size)))
    assert (
        "the prompt: a result ended early" in run("generate", "model", "a", *SHORT, "--suppress-tokens", everything).err
    )


@pytest.mark.parametrize(
    ("command", "stdin", "status", "message"),
    [
        ("", None, 2, "required: {generate,chat,score,transcribe,serve}"),
        ("generat MODEL a", None, 2, "invalid choice: 'generat'"),
        ("generate", None, 2, "required: MODEL"),
        ("generate MODEL", None, 2, "there is no prompt"),
        ("generate MODEL a b", None, 2, "unexpected argument 'b'"),
        (
            "generate MODEL a --max_new_tokens 3",
            None,
            2,
            "unknown flag --max_new_tokens; did you mean --max-new-tokens?",
        ),
        ("generate MODEL a --top-k 2.5", None, 2, "--top-k: must be a whole number, got '2.5'"),
        ("generate MODEL a --top-p nan", None, 2, "--top-p: must be a number"),
        ("generate MODEL a --batch-size 0", None, 2, "--batch-size: must be a whole number of at least 1"),
        ("generate MODEL a --regex a --choices b", None, 2, "--choices: not allowed with argument --regex"),
        ("generate MODEL a --num-assistant-tokens 2", None, 2, "needs --draft-model"),
        ("generate MODEL a --input a.txt", None, 2, "not both"),
        ("score MODEL a --chat", None, 2, "pass the message as --prompt"),
        ("generate MODEL a --do-sample --top-p 2", None, 1, "got 2.0 (--top-p)"),
        ("generate MODEL a --max-new-tokens 99", None, 1, "the prompt: its 2 tokens and 99 new ones"),
        ("generate MODEL a --regex (", None, 1, "("),
        ("generate ./nowhere a", None, 1, "./nowhere is not a folder"),
        ("generate . a", None, 1, "has no config.json"),
        ("generate MODEL a --config none.json", None, 1, "there is no none.json"),
        ("generate MODEL a --json-schema none.json", None, 1, "there is no file none.json"),
        ("generate MODEL a --tools none.json", None, 1, "there is no file none.json"),
        ("generate MODEL a --tools [{}", None, 1, "--tools is not valid JSON: it breaks off"),
        ("generate MODEL a --tools [3]", None, 1, "--tools: item 1 must be an object"),
        ("generate MODEL a --chat-template-kwargs []", None, 1, "--chat-template-kwargs must be a JSON object"),
        ('generate MODEL a --tools {"name":"f"}', None, 1, "the prompt: it is not a chat"),
        ("generate MODEL a --top-logprobs 2", None, 2, "--top-logprobs needs --json"),
        ("generate MODEL a --tgt-lang fr", None, 1, "tokenizers with language tokens"),
        ("generate MODEL --chat", b'{"prompt": "a", "tools": "[]"}', 1, "line 1: tools must be a list"),
        ("generate MODEL", b'{"prompt": "a", "Tools": []}', 1, 'line 1: it has the key "Tools"; write "tools"'),
        ("generate MODEL --input none.txt", None, 1, "--input none.txt cannot be read: No such file"),
        ("generate MODEL --input .", None, 1, "--input . cannot be read: Is a directory"),
        ("generate MODEL", b"\n \n", 1, "standard input holds no prompt"),
        ("generate MODEL", "a\r\nb\r\ncafé".encode("cp1252"), 1, "line 3: the byte 0xe9 is not UTF-8"),
        ("generate MODEL", b"text\nmore\0", 1, "line 2: it holds a zero byte"),
        ("generate MODEL", b'{"prompt": "a"}\n\n{"prompt": ', 1, "line 3: not valid JSON"),
        ("generate MODEL", b'["a",\n 5]', 1, "standard input, item 2: prompt must be a string"),
        ("generate MODEL", b'{"promt": "a"}', 1, 'line 1: it needs exactly one of "prompt"'),
        ("generate MODEL", b'{"prompt": null}', 1, "line 1: prompt must be a string or a list of chat messages"),
        ("generate MODEL", b'{"prompt": "a", "top_k": "1"}', 1, "line 1: top_k must be a whole number"),
        ("generate MODEL", b'{"prompt": "a", "n": 0}', 1, "line 1: n must be a whole number from 1"),
        ("generate MODEL", b'{"prompt": "a", "seed": "x"}', 1, "line 1: seed must be"),
        ("generate MODEL", b'{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', 1, "max_tokens and max_new_"),
        ("generate MODEL", b'{"prompt": "a", "response_format": {"type": "xml"}}', 1, "response_format.type must"),
        ("generate MODEL", b'{"url": "/v1/embeddings", "body": {"input": "a"}}', 1, "line 1: url must be"),
        ("generate MODEL", b'{"custom_id": 1, "body": {"prompt": "a", "best_of": 2}}', 1, "line 1: best_of is not"),
        ("generate MODEL", b'{"custom_id": 1, "body": {"prompt": "a", "prompt_logprobs": 0}}', 1, "use jaxgen score"),
        ("serve MODEL --api-key=", None, 2, "--api-key or JAXGEN_API_KEY is empty"),
        ("serve MODEL --host=", None, 2, "--host is empty"),
        ("serve MODEL --port 70000", None, 1, "cannot listen on --host 127.0.0.1 --port 70000"),
        ("serve MODEL --port 0 --top-p 2", None, 1, "got 2.0 (--top-p)"),
        ("generate MODEL a --resume", None, 2, "--resume needs --output"),
        ("generate MODEL a --output .", None, 1, "--output must be a file"),
        ("generate MODEL a --output none/out", None, 1, "--output none/out cannot be written: No such file"),
        ("score MODEL", b'{"prompt": "a", "continuation": "b"}\n"c"', 1, "line 2: either every line"),
        ("score MODEL --prompt a", b'{"prompt": "a", "continuation": "b"}', 1, "--prompt cannot be used"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(run, model, command, stdin, status, message):
    ran = run(*(model if word == "MODEL" else word for word in command.split()), stdin=stdin)
    assert (ran.status, ran.out) == (status, "")
    assert re.fullmatch(f"jaxgen: error: .*{re.escape(message)}.*\n", ran.err)

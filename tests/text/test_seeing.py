"""What a person is shown: the log, progress bars, notebooks, reprs, and hints for usual mistakes."""

import html.parser
import logging
import re

import jax
import jax.numpy as jnp
import pytest
import transformers
from support import toys
from support.text.spelling import pipeline

import jaxgen
from jaxgen import decode, models
from jaxgen._core.programs import Program


def test_the_log_says_what_is_compiled_and_what_differs(caplog):
    @Program
    def _scaled(values, function, *, times):
        return function(values) * times

    sine, cosine = map(jax.tree_util.Partial, (jnp.sin, jnp.cos))
    with caplog.at_level(logging.DEBUG, "jaxgen"):
        for size, function, times in ((2, sine, 1), (2, sine, 1), (3, sine, 1), (3, sine, 2), (3, cosine, 2)):
            _scaled(jnp.zeros(size), function, times=times)
    info, debug = ([x.message for x in caplog.records if x.levelname == level] for level in ("INFO", "DEBUG"))
    assert len(info) == 4
    assert re.fullmatch(r"Compiled scaled in \d+\.\d\d s, for values: float32\[2\]; times: 1", info[0])
    assert [line.partition(", ")[2] for line in debug] == [
        "values has float32[3] for float32[2]",
        "times was 1, and is 2",
        "function has another class, function or static field",
    ]


def test_the_bar_moves_with_the_tokens_and_says_when_it_is_compiling(capsys, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", iter(range(10**6)).__next__)  # So that every change is drawn.
    pipeline("small")(["a", "b"], max_new_tokens=10, eos_token_id=[], transform=lambda x, _: x, progress=True)
    shown = capsys.readouterr().err
    assert "compiling" in shown
    assert len(set(re.findall(r"(\d+)%[^\r]* 0/2 prompts", shown))) > 5
    assert re.search(r"100%.* 2/2 prompts, 20 tokens, [\d.]+ tokens/s", shown.split("\r")[-1])


def test_check_model_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", iter(range(10**6)).__next__)
    jaxgen.testing.check_model(models.from_function(lambda table, tokens: table[tokens], jnp.eye(16)), progress=True)
    assert re.search(r"comparisons, up to beams", capsys.readouterr().err)


def test_a_notebook_shows_the_prompts_as_text():
    attack = "<script>1</script>$x$&amp;"
    out = pipeline("small")([attack, [{"role": "user", "content": attack}]], max_new_tokens=3)
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(out._repr_html_())
    assert tags == {"div", "small", "span"}
    assert attack in texts
    assert f"user: {attack}" in texts
    assert all(results[0]._repr_html_() in out._repr_html_() for results in out.generations)


def test_reprs_are_short_and_useful():
    pipe, model = pipeline("small"), toys.transformer()
    with pipe.engine(cache_tokens=256) as engine:
        assert repr(engine) == "<Engine: 0 running, 0 waiting, 0 of 256 cache tokens in use>"
    assert repr(decode.Engine(model, batch_size=1, cache_tokens=256)).startswith("<Engine: 0 running")
    assert repr(model) == str(model) == "<llama with 2 blocks: 0.1 MB of float32, a vocabulary of 24>"
    assert repr(models.intervene(model, lambda x, *_: x)) == f"<Intervened of {model!r}>"
    assert repr(toys.trigram(toys.trigram_table(4))) == "<FunctionModel: 0.0 MB of float32, a vocabulary of 4>"
    assert re.fullmatch(r"<Pipeline of <.{20,200}>, with \w+>", repr(pipe))
    assert repr(decode.prefill(model, [[5, 6, 7], [8]])).startswith("<Prefix: 2 rows of [3 1] tokens, in 512 slots")


def branching(logits, context):
    return logits if context.length.max() > 2 else -logits


@pytest.mark.parametrize(
    ("arguments", "for_pipeline", "for_generate"),
    [
        ({"n": 3}, "did you mean 'num_return_sequences'", r"strategy=decode.Sample\(3\)"),
        ({"max_tokens": 3}, *["did you mean 'max_new_tokens'"] * 2),
        ({"transform": lambda input_ids, scores: scores}, *["finds the ids in context.tokens"] * 2),
        ({"transform": transformers.TopKLogitsWarper(2)}, *["finds the ids in context.tokens"] * 2),
        ({"transform": branching}, *["branching has a Python `if`.*jnp.where"] * 2),
    ],
)
def test_the_mistakes_of_someone_from_elsewhere_get_the_right_hint(arguments, for_pipeline, for_generate):
    with pytest.raises((TypeError, ValueError), match=for_pipeline):
        pipeline("small")("a", max_new_tokens=2, **arguments)
    with pytest.raises(TypeError, match=for_generate):
        decode.generate(toys.transformer(), [5], max_new_tokens=2, **arguments)

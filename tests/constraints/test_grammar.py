"""Grammars, against `lark` and against a search of all short texts."""

import functools
import itertools

import jax
import jax.numpy as jnp
import lark
import numpy as np
import pytest
from support import toys
from support.requests import assert_as_alone, run
from support.text import spelling
from support.text.constrained import babbler, text_of, tokenizer, toy_tokenizer

import jaxgen
from jaxgen import constraints, decode
from jaxgen import transforms as tx
from jaxgen.constraints._grammar import parsers
from jaxgen.decode import FinishReason

SUMS = 'start: item\nitem: /[a-z]/ | "é" | "(" item (" + " item)? ")"'
BRACKETS = 'start: pair\npair: "x" | "(" pair ")" | "(" pair pair ")"'
PIECES = ["(", ")", "x", "((", "x)", "))", ")(", "y"]
KEY = {"key": jax.random.key(0)}


@functools.cache
def matches(longest):
    if longest < 1:
        return set()
    inner = matches(longest - 2)
    both = (a + b for a, b in itertools.product(inner, repeat=2))
    return {"x", *(f"({text})" for text in itertools.chain(inner, both) if len(text) <= longest - 2)}


def allowed_after(rule, tokens, vocab):
    """By `score`, which shows every position."""
    model = toys.trigram(np.zeros((vocab,) * 3, np.float32))
    logits = decode.score(model, [[1]], [tokens], transform=rule, eos_token_id=0, return_logits="processed").logits
    return np.isfinite(logits)[0]


@pytest.mark.parametrize("text", [BRACKETS, 'root ::= pair\npair ::= "x" | "(" pair pair? ")"'], ids=["lark", "gbnf"])
def test_the_allowed_tokens_equal_a_search_of_all_texts(text):
    rule, whole = constraints.grammar(toy_tokenizer(*PIECES), text), matches(17)
    starts = {match[:end] for match in whole for end in range(len(match) + 1)}
    paths = [[*path, 1] for path in itertools.product(range(1, 9), repeat=3)]
    for path, allowed in zip(paths, allowed_after(rule, paths, 10), strict=True):
        for count in range(4):
            so_far = "".join(PIECES[token - 1] for token in path[:count])
            expected = [so_far in whole, *(so_far + piece in starts for piece in PIECES), False]
            assert allowed[count].tolist() == expected, so_far


WAYS = {
    "samples": {"strategy": decode.Sample(16)},
    "beams": {"strategy": decode.StochasticBeam(16)},
    "lookup": {"strategy": decode.Sample(16), "draft": decode.PromptLookup(2)},
}


@pytest.mark.parametrize(("name", "way"), [("bytes", "samples"), ("fallback", "beams"), ("fallback", "lookup")])
def test_every_finished_result_parses_and_the_others_say_length(name, way):
    words, parser = tokenizer(name), lark.Lark(SUMS)
    rules = tx.chain(
        tx.sequence_bias({(words.convert_tokens_to_ids("(" if name == "bytes" else "<0x28>"),): 1.0}),
        constraints.grammar(words, SUMS),
    )
    made = decode.generate(babbler(name), [[5]], max_new_tokens=10, transform=rules, **WAYS[way], **KEY)
    for tokens, reason in zip(made.tolist()[0], made.finish_reason[0].tolist(), strict=True):
        assert reason == (FinishReason.STOP if tokens[-1] == words.eos_token_id else FinishReason.LENGTH)
        assert reason == FinishReason.LENGTH or parser.parse(text_of(words, tokens))
    assert FinishReason.STOP in np.asarray(made.finish_reason) and made.lengths.max() > 3


def test_a_first_token_counts_without_the_space_that_it_loses():
    words = tokenizer("fallback")
    rule = constraints.grammar(words, 'start: "yes no"')
    made = decode.generate(
        babbler("fallback"), [[5]], max_new_tokens=9, transform=rule, strategy=decode.Sample(16), **KEY
    )
    assert {text_of(words, tokens) for tokens in made.tolist()[0]} == {"yes no"}
    assert any(words.convert_ids_to_tokens(tokens[0]).startswith("▁") for tokens in made.tolist()[0])


def test_jit_a_draft_model_score_and_a_forgotten_parser_give_the_same(monkeypatch):
    model, rule = babbler("bytes"), constraints.grammar(tokenizer("bytes"), 'start: (/[a-z]/ "," /[0-9]/)+ "."')
    generate = functools.partial(decode.generate, max_new_tokens=12, strategy=decode.Sample(3), **KEY)
    made = generate(model, [[5]], transform=rule)
    toys.assert_same(jax.jit(generate)(model, jnp.array([[5]]), transform=rule), made)
    other = model.replace(rows=model.rows[::-1])
    toys.assert_same(generate(model, [[5]], transform=rule, draft=decode.DraftModel(other, 2)), made)
    monkeypatch.setattr(parsers, "_KEPT_PER_ROW", 0)
    monkeypatch.setattr(rule.parsers, "_kept", 0)
    toys.assert_same(generate(model, [[5]], transform=rule), made)

    def scores(model):
        return decode.score(model, [[5]], made.tokens, target_mask=made.mask, transform=rule).token_scores

    np.testing.assert_allclose(scores(model), made.token_scores, atol=1e-5)
    assert np.isfinite(jax.grad(lambda model: scores(model).sum())(model).rows).all()


def test_a_parser_reads_each_token_once_and_is_not_copied(monkeypatch):
    rule, made = constraints.grammar(tokenizer("bytes"), "start: (/[a-z]/ /[0-9]/)+"), []
    make = parsers._Parser
    monkeypatch.setattr(parsers, "_Parser", lambda *given: made.append(make(*given)) or made[-1])
    options = {"max_new_tokens": 600, "eos_token_id": (), "strategy": decode.Sample(2), **KEY}
    assert decode.generate(babbler("bytes"), [[5]], transform=rule, **options).lengths.tolist() == [[600, 600]]
    assert [parser.consumed for parser in made] == [599, 599]


@pytest.mark.parametrize("mesh", [None, pytest.param((2, 2), id="mesh")])
def test_requests_with_different_grammars_share_a_program_and_others_call_no_host(mesh, tmp_path, monkeypatch):
    words, model = toy_tokenizer(*PIECES), toys.transformer(num_hidden_layers=1)
    jaxgen.save_model(model, tmp_path)
    options = {"input_ids": [5], "max_new_tokens": 6, "eos_token_id": 0, "strategy": decode.Sample(2), **KEY}
    asked = [{"transform": constraints.grammar(words, text), **options} for text in (BRACKETS, 'start: ("y" "x"*)+')]
    engine = decode.Engine(
        jaxgen.load_model(tmp_path, mesh=mesh and jax.make_mesh(mesh, ("data", "model"))), batch_size=4
    )
    groups = []
    updates = run(engine, [*asked, options], each_step=lambda step: groups.append(len(engine._runner._groups)))
    assert_as_alone(model, [*asked, options], updates)
    assert max(groups) == 2
    monkeypatch.setattr(parsers.Parsers, "masks", None)
    assert_as_alone(model, [options], run(engine, [options]))


def test_a_pipeline_applies_it_after_a_thought_and_takes_the_other_new_arguments():
    pipe, words = spelling.pipeline("small"), spelling.tokenizer("small")
    options = {"max_new_tokens": 24, "do_sample": True, "seed": 0, "num_return_sequences": 4}
    penalties = {"dry": {"multiplier": 1, "breakers": ["("]}, "presence_penalty": 0.5, "xtc": (0.5, 0.1)}
    results = pipe("a", grammar=BRACKETS, **options, **penalties).generations[0]
    finished = [result.text for result in results if result.finish_reason == "stop"]
    assert finished and all(map(lark.Lark(BRACKETS).parse, finished))
    closing = words.convert_tokens_to_ids("END")
    rule = tx.thinking_budget(3, closing, answer=constraints.grammar(words, 'start: "yes" | "no"'))
    for result in pipe("a", transform=rule, **options).generations[0]:
        assert words.decode(result.tokens[result.tokens.index(closing) + 1 : -1]) in ("yes", "no")
    (pruned,) = pipe("a", prune_when=decode.low_confidence(100.0, 2), max_new_tokens=5).generations[0]
    assert (pruned.finish_reason, pruned.finished, len(pruned.tokens)) == ("pruned", False, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start: nothing", "unknown name"),
        ('start: "a" |( ', "llguidance refuses"),
        ("root ::= missing", "GBNF"),
        ("start: " + '"a"' * 2**17, "the limit is 262,144"),
        ("start: /((a{1,999}){1,999}){1,999}b/ & /((.{1,998}){1,997}){1,996}c/", "llguidance refuses"),
    ],
    ids=range(5),
)
def test_a_bad_grammar_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        constraints.grammar(tokenizer("bytes"), text)


def test_a_slow_grammar_and_several_hosts_are_refused(monkeypatch):
    rule = constraints.grammar(tokenizer("bytes"), SUMS)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ValueError, match="several hosts"):
        rule.check(tx.Setup(1000, (0,), 1))
    monkeypatch.setattr(parsers, "MOST_SECONDS", 0)
    with pytest.raises(ValueError, match="limit of 0 seconds"):
        constraints.grammar(tokenizer("bytes"), "root ::= " + " | ".join(f'"{n}"' for n in range(20000)))

"""Stop strings in the compiled loop, against a search of the text that the tokenizer decodes."""

import jax
import numpy as np
import pytest
from support.text import families
from support.text.spelling import as_joined, ids, reciting, tokenizer

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.text import stop_strings

LENGTH = 12
POOLS = {
    "gpt2": "a b ab ba aba abababab é 😀 龘 龘a",
    "small": "a b the END D. é 😀 龘",
    "gemma": "a das Haus ß 😀",
    "marian-separate": "das Haus ist 2020 ja",
}
verdicts = jax.jit(lambda stop, context: stop(context))


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("is_continued", [True, False])
def test_the_token_that_completes_a_stop_string_is_found(name, is_continued):
    tok = tokenizer(name) if name in ("gpt2", "small") else families.tokenizer(name)
    rng, words = np.random.default_rng(0), POOLS[name].split()
    units = [tok(text_target=text, add_special_tokens=False).input_ids for w in words for text in (w, f" {w}")]
    prompt = units[0] if is_continued else [tok.eos_token_id]
    units += [[tok.eos_token_id], *([[len(tok) + 9]] if name == "gpt2" else [])]
    before, found = tok.decode(prompt, skip_special_tokens=True), 0
    for _ in range(8 if name == "gpt2" else 40):
        rows = [[token for at in rng.choice(len(units), LENGTH) for token in units[at]][:LENGTH] for _ in range(8)]
        texts = [[_whole(tok, prompt + row[:end]).removeprefix(before) for end in range(1, LENGTH + 1)] for row in rows]
        cuts = [(row[-1], rng.integers(len(row[-1]) // 2 + 1)) for row in texts[:3]]
        # Marian shows a space only with the word after it.
        stops = [stop for text, at in cuts if (stop := text[at : at + rng.integers(1, 7)].rstrip())]
        expected = [[any(stop in text for stop in stops) for text in row] for row in texts]

        new = np.broadcast_to(np.arange(1, LENGTH + 1), (8, LENGTH))
        tokens = np.broadcast_to(np.array([prompt + row for row in rows])[:, None], (8, LENGTH, len(prompt) + LENGTH))
        context = tx.Context(tokens, new + len(prompt), new, new, np.zeros(0, np.int32))
        actual = np.asarray(verdicts(stop_strings(tok, stops), context))
        np.testing.assert_array_equal(np.maximum.accumulate(actual, axis=1), expected, err_msg=str(stops))
        found += np.any(expected, axis=1).sum()
    assert found > 20


def _whole(tok, tokens):
    """The text up to the last whole character."""
    while tok.convert_ids_to_tokens(tokens[-1]) in (None, "") or (
        "<0x" in tok.convert_ids_to_tokens(tokens[-1]) and "\ufffd" in tok.decode(tokens)
    ):
        tokens = tokens[:-1]
    return tok.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("strategy", [decode.Greedy(), decode.Beam(2, length_penalty=0)], ids=["greedy", "beam"])
def test_under_jit_it_ends_where_the_pipeline_does_and_new_strings_compile_nothing(strategy, compilations):
    pipe = reciting("small", {"a": [*ids("small", "the cat 😀 END."), 3, *ids("small", "sat")]})
    prompt = np.array([pipe.tokenizer("a").input_ids])
    run = jax.jit(
        lambda stop: decode.generate(pipe.model, prompt, max_new_tokens=16, strategy=strategy, stop_when=stop)
    )
    cases = ["t 😀", ["x", "ND", "on"], "<tool>", ". sat", "a the", " the cat 😀 E"]
    expected = [pipe("a", max_new_tokens=16, stop=stop).generations[0][0].tokens for stop in cases]
    assert len(set(map(len, expected))) == 5
    run(stop_strings(pipe.tokenizer, []))
    compilations.clear()
    assert [run(stop_strings(pipe.tokenizer, stop)).tolist()[0][0] for stop in cases] == expected
    assert not compilations


def test_the_pipeline_refills_its_batch_under_stop_strings():
    scripts = {"a": " the cat sat on the mat the cat sat on the mat END", "b": " END on", "the": " on END"}
    pipe, prompts = reciting("small", scripts), ["a", "b", "the", "b", "the"]
    expected = pipe(prompts, max_new_tokens=16, stop="END")
    completed = list(pipe.as_completed(prompts, max_new_tokens=16, stop="END", batch_size=2))
    assert [index for index, _ in completed] == [1, 2, 3, 4, 0]
    assert [results[0].text for _, results in sorted(completed)] == [row[0].text for row in expected.generations]


@pytest.mark.parametrize(("answer", "stop"), [("the cat . sat on", " ."), ("the cat . sat on", "cat.")])
def test_the_pipelines_own_text_decides_where_the_bytes_differ_from_it(answer, stop):
    pipe = reciting("t5", [(ids("t5", "A"), ids("t5", answer))], generation_config={"max_new_tokens": 12})
    out = pipe(["A", "A"], stop=stop, batch_size=1)
    assert as_joined(out) == as_joined(pipe(["A", "A"], stop=stop))
    assert out.generations[0][0].text == " the cat. sat on".partition(stop)[0]

"""A session gives the pipeline's results, and feeds the model each token once."""

import jax
import pytest
from flax import nnx
from support import toys
from support.checkpoints import tuned
from support.own_models import mixer
from support.text import families
from support.text.counted import counted, fed
from support.text.spelling import as_joined, ids, joined, reciting, tokenizer

import jaxgen
from jaxgen.text import PromptError

NEW = 4
CONFIG = {"max_new_tokens": NEW, "eos_token_id": []}
START = list(range(4, 16))


@pytest.fixture(scope="module")
def pipe():
    return counted(families.pipeline("llama", CONFIG))


def checked(session, pipe, prompt, **arguments):
    """The session's first result, which must be the pipeline's, and the tokens that the model was fed for it."""
    out, count = fed(session, prompt, **arguments)
    expected = pipe(prompt, **arguments)
    assert as_joined(out) == as_joined(expected)
    assert out.generations[0][0].logprobs == pytest.approx(expected.generations[0][0].logprobs, abs=1e-4)
    return out.generations[0][0], count


def test_a_chat_feeds_each_token_once_and_an_edit_only_what_follows_it():
    def prompt_ids(chat):
        return tokenizer("small").apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    plain = jaxgen.Pipeline(toys.transformer(vocab_size=len(tokenizer("small")), eos_token_id=2), tokenizer("small"))
    pipe, chat, total = counted(plain), [], 0
    session = pipe.session()
    # Answers that have only one spelling, so that their text encodes back to their tokens.
    call = {"regex": "[x-z]{3}", "suppress_tokens": pipe.tokenizer.convert_tokens_to_ids("▁"), "max_new_tokens": 8}
    for question in ("the cat", "sat on", "the mat"):
        chat.append({"role": "user", "content": question})
        result, count = checked(session, pipe, chat, **call)
        assert result.cached_tokens == (total and total + 1)
        total += count
        assert total == len(prompt_ids(chat)) + len(result.tokens) - 1
        chat.append({"role": "assistant", "content": result.text})

    chat[2:] = [{"role": "user", "content": "sat a"}]
    result, count = checked(session, pipe, chat, **call)
    assert result.cached_tokens == prompt_ids(chat).index(ids("small", "a")[0], len(prompt_ids(chat[:1])))
    assert count == len(prompt_ids(chat)) - result.cached_tokens + len(result.tokens) - 1


def test_a_stream_is_kept_even_if_its_last_chunk_is_the_last_thing_asked_for(pipe):
    session, tokens = pipe.session(), []
    for chunk in session.stream(START):
        tokens += chunk.tokens
        if chunk.finish_reason:
            break
    assert checked(session, pipe, [*START, *tokens, 9])[0].cached_tokens == len(START) + NEW


def test_a_result_that_a_stop_string_ended_is_kept():
    pipe = reciting("small", {"a": " the cat sat on the mat"}, generation_config={"max_new_tokens": 8})
    session = pipe.session()
    assert checked(session, pipe, "a", stop="sat")[0].text == " the cat "
    result, _ = checked(session, pipe, "a the cat sat on")
    assert (result.text, result.cached_tokens) == (" the mat", 5)


def test_the_same_prompt_a_shorter_one_another_one_and_a_reset(pipe):
    session = pipe.session()
    cached = [checked(session, pipe, prompt)[0].cached_tokens for prompt in (START, START, START[:5], [9, 8], [9, 8])]
    assert cached == [0, 12, 5, 0, 2]
    session.reset()
    assert checked(session, pipe, [9, 8])[0].cached_tokens == 0
    assert pipe([9, 8]).generations[0][0].cached_tokens == 0


def test_with_several_results_or_prompts_their_start_is_kept(pipe):
    session = pipe.session()
    assert checked(session, pipe, START, num_beams=2)[0].cached_tokens == 0
    assert checked(session, pipe, [[*START, 5, 6], [*START, 5, 7]])[0].cached_tokens == 12
    assert joined(session.stream([*START, 5, 8])) == as_joined(pipe([*START, 5, 8]))
    assert checked(session, pipe, [*START, 5, 9])[0].cached_tokens == 13


def test_scoring_uses_what_is_kept_and_leaves_it(pipe):
    session, answers = pipe.session(), [" yes", " the house"]
    result, _ = checked(session, pipe, START)
    scored, count = fed(session.score, START, answers)
    assert count == sum(len(one.tokens) for one in scored)
    for one, expected in zip(scored, pipe.score(START, answers), strict=True):
        assert one.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert checked(session, pipe, START + result.tokens)[0].cached_tokens == len(START) + NEW
    session.score([9, 8, 7], answers)
    assert checked(session, pipe, [9, 8, 7, 6])[0].cached_tokens == 3


def fails(logits, context):
    raise KeyError


def test_a_call_that_fails_or_is_left_takes_nothing_from_the_session(pipe):
    session = pipe.session()
    history = START + checked(session, pipe, START)[0].tokens
    with pytest.raises(PromptError):
        session([*START[:3], -1])
    with pytest.raises(KeyError):
        session([*START[:3], 9], transform=fails)
    next(left := session.stream([*history, 9], suppress_tokens=list(range(259))))
    left.close()
    assert checked(session, pipe, [*history, 10])[0].cached_tokens == len(history)


@pytest.mark.parametrize("kind", ["recurrent", "window"])
def test_a_cache_that_cannot_go_back_goes_on_or_reads_again(kind):
    pipe = jaxgen.Pipeline(mixer(kind), tokenizer("small"), CONFIG)
    session = pipe.session()
    history = START + checked(session, pipe, START)[0].tokens
    assert checked(session, pipe, [*history, 9])[0].cached_tokens == len(history)
    assert checked(session, pipe, [*START[:6], 20])[0].cached_tokens == 0


def test_an_encoder_decoder_reads_again():
    pipe = families.pipeline("t5", CONFIG)
    session = pipe.session()
    assert [checked(session, pipe, text)[0].cached_tokens for text in ("the cat", "the cat sat")] == [0, 0]
    assert session.score("the cat", "the") == pipe.score("the cat", "the")


def test_new_weights_read_again():
    pipe = families.pipeline("llama", CONFIG)
    pipe.model = jax.tree.map(lambda weight: weight, pipe.model)
    session = pipe.session()
    before, _ = checked(session, pipe, START)
    nnx.update(pipe.model, nnx.state(tuned(pipe.model)))
    after, _ = checked(session, pipe, START)
    assert after.cached_tokens == 0
    assert after.logprobs != before.logprobs

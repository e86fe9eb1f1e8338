"""Whatever has happened since a cache was kept, a session answers as a fresh call does."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toys
from support.checkpoints import tuned
from support.own_models import Counting, mixer
from support.text import families
from support.text.spelling import tokenizer

import jaxgen
from jaxgen import decode, models

CONFIG = {"max_new_tokens": 5, "eos_token_id": []}
START = list(range(4, 16))


def checked(session, pipe, prompt, **arguments):
    result, expected = (run(prompt, **arguments).generations[0][0] for run in (session, pipe))
    assert (result.tokens, result.finish_reason) == (expected.tokens, expected.finish_reason)
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    return result


def pipe_of(model):
    return jaxgen.Pipeline(jax.tree.map(lambda weight: weight, model), tokenizer("small"), CONFIG)


@functools.cache
def windowed():
    return toys.transformer(model_type="gemma3_text", sliding_window=8, head_dim=8, sliding_window_pattern=2)


turns = st.tuples(st.sampled_from([1, 3, 14, 99, 99, 99]), st.integers(0, 9), st.booleans(), st.booleans())


@pytest.mark.parametrize("kind", ["window", "state"])
@settings(max_examples=10)
@given(st.lists(turns, min_size=3, max_size=6))
def test_any_turns_edits_drafts_and_new_weights(kind, turns):
    pipe, history = pipe_of(windowed() if kind == "window" else mixer("full", "recurrent")), START
    session = pipe.session()
    for kept, added, has_draft, is_trained in turns:
        history = history[-60:][:kept] + [5, 6, 7][: added % 4] * (1 + added // 4)
        if is_trained and not added % 3:
            pipe.model = jax.tree.map(lambda weight: np.asarray(weight) * 1.02, pipe.model)
        draft = decode.PromptLookup(3) if has_draft and kind == "window" else None
        history = history + checked(session, pipe, history, draft=draft).tokens


def test_a_window_that_has_wrapped_starts_afresh_under_a_draft():
    model, draft = windowed(), {"draft": decode.PromptLookup(4), "max_new_tokens": 6, "eos_token_id": ()}
    cut = decode.prefill(model, [START * 3]).truncate(1)
    turn = decode.generate(model, [[5, 6]], prefix=cut, return_prefix=True, **draft)
    whole = [START[0], 5, 6, *turn.tolist()[0][0], 7]
    toys.assert_same(
        decode.generate(model, [[7]], prefix=turn.prefix, **draft), decode.generate(model, [whole], **draft)
    )


def test_weights_that_change_while_a_stream_is_open():
    pipe = pipe_of(families.pipeline("llama").model)
    session, before = pipe.session(), pipe(START).generations[0][0].tokens
    chunks = session.stream(START)
    first = next(chunks)
    nnx.update(pipe.model, nnx.state(tuned(pipe.model)))
    assert [token for chunk in (first, *chunks) for token in chunk.tokens] == before
    assert checked(session, pipe, START + before).cached_tokens == 0


class Knob(nnx.Module):
    def __init__(self):
        self.strength = 0.0


def steer(knobs, vector, module, hidden, layer, positions):
    return hidden + knobs["strength"] + vector + module.strength


@pytest.mark.parametrize("change", ["dict", "array", "attribute"])
def test_an_intervention_that_is_changed_in_place(change):
    knobs, vector, module = {"strength": 0.0}, np.zeros(32, np.float32), Knob()
    model = models.intervene(toys.transformer(), jax.tree_util.Partial(steer, knobs, vector, module))
    pipe = jaxgen.Pipeline(model, tokenizer("small"), CONFIG)
    session = pipe.session()
    history = START + checked(session, pipe, START).tokens
    assert checked(session, pipe, history).cached_tokens == len(history)
    knobs["strength"], vector[7], module.strength = (0.5 * (change == name) for name in ("dict", "array", "attribute"))
    assert checked(session, pipe, history).cached_tokens == 0


def test_a_session_goes_on_after_greedy_copies():
    pipe = pipe_of(toys.transformer())
    session = pipe.session()
    with pytest.warns(UserWarning, match="copies"):
        checked(session, pipe, START, num_return_sequences=2)
    assert checked(session, pipe, [*START, 5]).cached_tokens == len(START)


THINKING = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think></think>{% endif %}"
)


def test_a_template_that_rewrites_the_last_turn_costs_a_window_only_that_turn():
    size = {"vocab_size": len(tokenizer("small")), "sliding_window": 8, "num_hidden_layers": 1}
    pipe, options = pipe_of(toys.transformer(model_type="mistral", **size)), {"chat_template": THINKING}
    session, chat, history = pipe.session(), [], 0
    for question in ("the cat", "sat on", "the mat"):
        chat.append({"role": "user", "content": question})
        assert checked(session, pipe, chat, chat_template_kwargs=options).cached_tokens >= history
        history = len(pipe.tokenizer.apply_chat_template(chat, **options)["input_ids"])
        chat.append({"role": "assistant", "content": "the cat"})


@pytest.mark.filterwarnings("ignore")
def test_a_plain_wrapper_round_dynamic_rope_shares_no_start():
    rope = {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "dynamic", "factor": 8.0}}
    inner = toys.random_model(toys.config("llama", num_hidden_layers=1, **rope), scale=0.25)
    pipe, prompts = pipe_of(Counting(inner)), [START * 3 + [5], START * 6]
    for prompt, (result,) in zip(prompts, pipe(prompts).generations, strict=True):
        alone = decode.generate(inner, prompt, **CONFIG)
        assert (result.cached_tokens, result.tokens) == (0, alone.tolist()[0][0])
        np.testing.assert_allclose(result.logprobs, alone.logprobs[0, 0], atol=1e-4)

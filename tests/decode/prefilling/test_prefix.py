"""A prefix gives what the joined prompt gives. The joined prompts are compared with transformers elsewhere."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toys
from support.grids import grid
from support.oracles.searches import STRATEGIES
from support.own_models import Counting, count_fed, mixer

from jaxgen import decode
from jaxgen import transforms as tx

KEY = jax.random.key(0)
HISTORY = tx.chain(tx.repetition_penalty(1.5), tx.no_repeat_ngram(2))
START, PROMPTS = [5, 6, 7, 8, 9, 10, 11], [[12, 13, 14, 15, 16], [], [17]]
JOINED = [START + prompt for prompt in PROMPTS]

MODELS = {
    "full": toys.transformer,
    "window": functools.partial(toys.transformer, model_type="mistral", sliding_window=3),
    "hybrid": functools.partial(mixer, "full", "window", "recurrent"),
    "function": lambda: toys.trigram(toys.trigram_table(toys.VOCAB), eos_token_id=toys.EOS),
}
SETTINGS = {"max_new_tokens": 6, "transform": HISTORY, "key": KEY}


def without_prefix(result):
    return result.replace(prefix=None)


def rows_of(prefix):
    return [row[:length] for row, length in zip(prefix.tokens.tolist(), prefix.lengths.tolist(), strict=True)]


def size_of(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@st.composite
def cut_prompts(draw):
    """Two prompts, each in the same number of pieces. Any piece may be empty."""
    pieces, rows = draw(st.integers(2, 4)), []
    for _ in range(2):
        tokens = draw(st.lists(st.integers(0, toys.VOCAB - 1), min_size=1, max_size=24))
        cuts = sorted(draw(st.lists(st.integers(0, len(tokens)), min_size=pieces - 1, max_size=pieces - 1)))
        rows.append([tokens[start:end] for start, end in itertools.pairwise([0, *cuts, len(tokens)])])
    return rows


CASES = list(itertools.product(MODELS, STRATEGIES))
QUICK = [("hybrid", "sample"), ("hybrid", "beam"), ("full", "beam"), ("window", "greedy"), ("function", "sample")]


@pytest.mark.parametrize(("kind", "strategy"), grid(CASES, QUICK))
@settings(max_examples=10)
@given(cut_prompts())
def test_a_prompt_may_be_cut_anywhere(kind, strategy, rows):
    model, prefix, options = MODELS[kind](), None, {**SETTINGS, "strategy": STRATEGIES[strategy]}
    *starts, last = map(list, zip(*rows, strict=True))
    for pieces in starts:
        prefix = decode.prefill(model, pieces, prefix=prefix)
    whole = [list(itertools.chain(*row)) for row in rows]
    toys.assert_same(decode.generate(model, last, prefix=prefix, **options), decode.generate(model, whole, **options))


@pytest.mark.parametrize(
    ("kind", "strategy"), grid(CASES, [("hybrid", "sample"), ("hybrid", "beam"), ("function", "greedy")])
)
def test_one_row_serves_a_batch_and_a_returned_prefix_goes_on(kind, strategy):
    model, options = MODELS[kind](), {**SETTINGS, "strategy": STRATEGIES[strategy]}
    shots, expected = decode.prefill(model, [START]), decode.generate(model, JOINED, **options)
    toys.assert_same(decode.generate(model, PROMPTS, prefix=shots, **options), expected)

    turn = decode.generate(model, PROMPTS, prefix=shots, return_prefix=True, **options)
    toys.assert_same(without_prefix(turn), expected)
    history = [prompt + new for prompt, results in zip(JOINED, turn.tolist(), strict=True) for new in results]
    assert rows_of(turn.prefix) == history
    targets = [[4, 5, 6]] * len(history)
    toys.assert_same(decode.score(model, None, targets, prefix=turn.prefix), decode.score(model, history, targets))


def test_every_way_to_run_takes_a_prefix():
    model, options = MODELS["hybrid"](), {**SETTINGS, "strategy": decode.Sample(3)}
    expected = decode.generate(model, JOINED, return_prefix=True, **options)
    targets = [[4, 5]] * 9
    after = decode.score(model, None, targets, prefix=expected.prefix)
    shots = decode.prefill(model, [START])

    state = decode.init(model, PROMPTS, prefix=shots, return_prefix=True, **options)
    for _ in range(6):
        state, _ = decode.step(model, state)
    compiled = jax.jit(functools.partial(decode.generate, return_prefix=True, **options))
    for result in (
        decode.finalize(state),
        decode.stream(model, PROMPTS, prefix=shots, return_prefix=True, **options).result(),
        compiled(model, **toys.padded(PROMPTS), prefix=shots),
    ):
        toys.assert_same(without_prefix(result), without_prefix(expected))
        toys.assert_same(decode.score(model, None, targets, prefix=result.prefix), after)

    for prefix, returns in ((shots, False), (shots.take([0, 0, 0]), True)):
        many = dict(decode.generate_many(model, PROMPTS, batch_size=2, prefix=prefix, return_prefix=returns, **options))
        assert len(many) == 3
        for index, result in many.items():
            toys.assert_same(without_prefix(result), toys.row(without_prefix(expected), index))
            if returns:
                scores = decode.score(model, None, targets[:3], prefix=result.prefix)
                np.testing.assert_allclose(scores.logprobs, after.logprobs[3 * index :][:3], atol=1e-4)


def test_beams_that_were_stepped_leave_their_results_for_the_next_call_to_read():
    model = MODELS["hybrid"]()
    state = decode.init(model, JOINED, max_new_tokens=3, strategy=STRATEGIES["beam"], return_prefix=True)
    prefix = decode.finalize(decode.step(model, decode.step(model, state)[0])[0]).prefix
    targets = [[4, 5]] * 6
    expected = decode.score(model, rows_of(prefix), targets)
    toys.assert_same(jax.jit(decode.score)(model, None, jnp.array(targets), prefix=prefix), expected)


@pytest.mark.parametrize("candidates", [[[4, 5], [6], [7, 8, 9]], [[[4, 5], [6]]] * 3], ids=["one each", "two each"])
def test_scoring_after_a_prefix(candidates):
    model = MODELS["hybrid"]()
    scores = decode.score(model, PROMPTS, candidates, prefix=decode.prefill(model, [START]), transform=HISTORY)
    toys.assert_same(scores, decode.score(model, JOINED, candidates, transform=HISTORY))


def test_with_no_targets_every_token_after_a_prefix_is_scored():
    model = MODELS["full"]()
    scores = decode.score(model, [[4, 5, 6], [7, 8, 9]], prefix=decode.prefill(model, [START, []]))
    whole = decode.score(model, [[*START, 4, 5, 6], [7, 8, 9]]).logprobs
    np.testing.assert_allclose(scores.logprobs, [whole[0, -3:], whole[1, :3]], atol=1e-5)
    assert scores.mask.tolist() == [[True] * 3, [False, True, True]]


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_gradients_through_a_prefix_are_those_through_the_joined_prompt(kind):
    targets = [[[4, 5], [6]]] * 3

    def through_prefix(model):
        return decode.score(model, PROMPTS, targets, prefix=decode.prefill(model, [START])).total_logprob.sum()

    def joined(model):
        return decode.score(model, JOINED, targets).total_logprob.sum()

    ours, expected = (jax.jit(jax.grad(loss))(MODELS[kind]()) for loss in (through_prefix, joined))
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(expected))
    toys.assert_same(ours, expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("hybrid", {"strategy": decode.Sample()}),
        ("window", {"draft": decode.PromptLookup(3, 1)}),
        ("full", {"strategy": decode.Beam(2)}),
    ],
    ids=["sample", "draft", "beam"],
)
def test_three_turns_with_a_tool_run_under_one_scan(kind, options):
    model, tools = MODELS[kind](), np.array([[[4, 5], [6, 7]], [[8, 9], [10, 11]], [[4, 5], [14, 15]]])
    options = {"max_new_tokens": 5, "key": KEY, **options}

    @jax.jit
    def turns(model, prefix):
        def turn(prefix, tool):
            result = decode.generate(model, tool, prefix=prefix, return_prefix=True, **options)
            return result.prefix, result.lengths

        return jax.lax.scan(turn, prefix, tools)

    history = [START, START[:2]]
    prefix, _ = turns(model, decode.prefill(model, history, capacity=40))
    for tool in tools.tolist():
        history = [row + more for row, more in zip(history, tool, strict=True)]
        history = [
            row + new for row, (new,) in zip(history, decode.generate(model, history, **options).tolist(), strict=True)
        ]
    assert rows_of(prefix) == history


def test_under_jit_a_row_that_fills_its_capacity_ends_there():
    run = jax.jit(functools.partial(decode.generate, max_new_tokens=8, capacity=9, eos_token_id=()))
    result = run(MODELS["function"](), **toys.padded([START, START[:2], START * 2]))
    assert result.lengths[:, 0].tolist() == [2, 7, 0]
    assert result.finish_reason[:, 0].tolist() == [decode.FinishReason.LENGTH] * 2 + [decode.FinishReason.ERROR]


@pytest.mark.parametrize("own", [False, True], ids=["lookup", "model"])
def test_drafts_go_on_from_a_prefix_whose_ring_has_wrapped(own):
    model = MODELS["window"]()
    draft = decode.DraftModel(model, 3) if own else decode.PromptLookup(3, 1)
    options = {"max_new_tokens": 12, "strategy": decode.Sample(2), "transform": tx.temperature(0.3), "key": KEY}
    shots, expected = decode.prefill(model, [START]), decode.generate(model, JOINED, **options)
    toys.assert_same(decode.generate(model, PROMPTS, prefix=shots, draft=draft, **options), expected)
    with decode.stream(model, PROMPTS, prefix=shots, draft=draft, return_prefix=True, **options) as steps:
        list(itertools.islice(steps, 5))
    prefix, targets = steps.result().prefix, [[4, 5]] * 6
    assert max(prefix.lengths) == len(JOINED[0]) + 5
    toys.assert_same(decode.score(model, None, targets, prefix=prefix), decode.score(model, rows_of(prefix), targets))


def test_a_result_that_ended_in_an_error_goes_on_only_with_a_new_token():
    def dead_end(logits, context):
        return jnp.where(context.num_generated[..., None] == 2, -jnp.inf, logits)

    model = mixer("recurrent")
    turn = decode.generate(model, [START], max_new_tokens=4, transform=dead_end, eos_token_id=(), return_prefix=True)
    assert turn.finish_reason.tolist() == [[decode.FinishReason.ERROR]]
    expected = decode.score(model, [[*START, *turn.tolist()[0][0], 4]], [[5]])
    toys.assert_same(decode.score(model, [[4]], [[5]], prefix=turn.prefix), expected)
    with pytest.raises(ValueError, match="row 0 of input_ids has no real token"):
        decode.generate(model, prefix=turn.prefix, max_new_tokens=1)


def test_each_token_is_fed_once():
    model, options = Counting(mixer("full")), {"max_new_tokens": 4, "eos_token_id": (), "return_prefix": True}

    def chat():
        turn = decode.generate(model, [START], **options)
        return decode.generate(model, [[4, 5, 6]], prefix=turn.prefix, **options).prefix

    prefix, fed = count_fed(chat)
    assert fed == prefix.lengths[0] - 1 == 7 + 4 + 3 + 4 - 1
    # Each question feeds the last token of the prefix, as well as its own and all but the last of its answer.
    options = {"max_new_tokens": 4, "eos_token_id": (), "prefix": prefix}
    assert count_fed(lambda: decode.generate(model, [[4, 5]] * 8, **options))[1] == 8 * (1 + 2 + 3)
    assert count_fed(lambda: decode.score(model, [[4, 5]], [[[6, 7]] * 4], prefix=prefix))[1] == 2 + 4 * 2


def test_take_and_truncate():
    model, targets = MODELS["full"](), [[4, 5]] * 3
    prefix = decode.prefill(model, JOINED)
    cut = prefix.take([2, 0, 0]).truncate([8, 3, 1])
    assert rows_of(cut) == [JOINED[2], START[:3], START[:1]]
    assert not np.asarray(cut.tokens)[1, 3:].any()
    toys.assert_same(decode.score(model, None, targets, prefix=cut), decode.score(model, rows_of(cut), targets))
    toys.assert_same(decode.score(model, None, targets, prefix=prefix), decode.score(model, JOINED, targets))


def test_a_ring_is_truncated_only_while_it_holds_the_window():
    model = MODELS["window"]()
    for tokens, length in ((START[:4], 2), (START, 6), (START, 0)):
        cut = decode.prefill(model, [tokens]).truncate(length)
        expected = decode.score(model, [[*tokens[:length], 9]], [[4, 5]])
        toys.assert_same(decode.score(model, [[9]], [[4, 5]], prefix=cut), expected)
    with pytest.raises(ValueError, match=r"row 0 cannot be truncated to 5 tokens: the ring .* has wrapped"):
        decode.prefill(model, [START]).truncate(5)
    traced = jax.jit(decode.Prefix.truncate)(decode.prefill(model, [START]), 5)
    assert np.isnan(decode.score(model, [[9]], [[4, 5]], prefix=traced).total_logprob).all()


def test_a_prefix_of_one_row_is_held_once():
    model = toys.transformer(head_dim=64)
    prefix = decode.prefill(model, [[5] * 2000])
    assert size_of(decode.init(model, [[6, 7]] * 32, prefix=prefix, max_new_tokens=8)) < 3 * size_of(prefix)


@pytest.mark.parametrize(
    "options", [{}, {"strategy": decode.Beam(3)}, {"draft": decode.PromptLookup(3)}], ids=["greedy", "beam", "draft"]
)
def test_a_window_does_not_grow_with_the_budget(options):
    def cache_size(model, budget):
        run = functools.partial(decode.init, input_ids=[START], max_new_tokens=budget, **options)
        return size_of(jax.eval_shape(run, model)._memory)

    assert cache_size(MODELS["window"](), 2000) == cache_size(MODELS["window"](), 20)
    assert cache_size(MODELS["full"](), 2000) > 20 * cache_size(MODELS["full"](), 20)


def test_bad_prefixes_are_refused_before_anything_compiles(compilations):
    model = toys.transformer("gpt2")
    one, two, full = (
        decode.prefill(model, *rows, **more)
        for rows, more in (([[START]], {}), ([[START] * 2], {}), ([[START]], {"capacity": 10}))
    )
    recurrent = decode.prefill(mixer("recurrent"), [START])
    others = [toys.transformer("gpt2", **change) for change in ({"n_embd": 16}, {"dtype": "bfloat16"}, {"n_head": 2})]
    t5 = toys.transformer("t5")
    run = functools.partial(decode.generate, max_new_tokens=4)
    compilations.clear()
    for call, message in [
        *((functools.partial(run, other, [[4]], prefix=one), "a model of another shape or dtype") for other in others),
        (lambda: run(model, [[4]] * 3, prefix=two), "the prefix has 2 rows for 3 prompts"),
        (lambda: decode.generate_many(model, [[4]] * 3, prefix=two, batch_size=2, max_new_tokens=1), "2 rows for 3"),
        (lambda: run(model, [[4]], prefix=full), "would take 12 tokens; capacity is 10"),
        (lambda: decode.prefill(model, [START], prefix=full), "would take 14 tokens; capacity is 10"),
        (lambda: run(model, [[4] * 50], prefix=one), "would take 61 positions, and the model has 60"),
        (lambda: decode.prefill(model, [[4] * 54], prefix=one), "would take 61 positions"),
        (lambda: run(model, [[4]], prefix=one, max_length=8), r"max_length \(8\) leaves no room after a prompt of 8"),
        (lambda: run(t5, [[4]], prefix=one), "a prefix is for decoders"),
        (lambda: run(t5, [[4]], return_prefix=True), "return_prefix is for decoders"),
        (lambda: decode.prefill(t5, [[4]]), "prefill is for decoders"),
        (lambda: one.truncate(8), "row 0 has 7 tokens, so it cannot be truncated to 8"),
        (lambda: two.truncate([1, 2, 3]), "one for each of the prefix's 2 rows"),
        (lambda: recurrent.truncate(3), "RecurrentCache has no rewind"),
        (lambda: two.take([2]), "rows holds 2, and the prefix has 2 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match=r"prefix must be a decode\.Prefix"):
        run(model, [[4]], prefix=[START])
    assert not compilations

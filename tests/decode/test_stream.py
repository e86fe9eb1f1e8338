import concurrent.futures
import gc
import itertools
import sys
import threading

import jax
import numpy as np
import pytest
from support import toys
from support.oracles.searches import STRATEGIES, logprobs_along

from jaxgen import decode
from jaxgen import transforms as tx
from jaxgen.decode import FinishReason

PROMPTS = [[1], [2, 0], [0, 1, 2], [4, 4]]
END, PAD, BUDGET = 3, 99, 10

every_strategy = pytest.mark.parametrize("name", STRATEGIES)
beams = pytest.mark.parametrize("name", [name for name in STRATEGIES if "beam" in name])


def table_of(seed):
    return toys.trigram_table(8, seed, scale=2.5)


def stream(name, seed=0, table=None, **changes):
    model = toys.trigram(table_of(seed) if table is None else table, eos_token_id=END, pad_token_id=PAD)
    arguments = {"max_new_tokens": BUDGET, "strategy": STRATEGIES[name], "key": jax.random.key(seed), **changes}
    return decode.stream(model, PROMPTS, **arguments)


def without_end(seed=0):
    table = table_of(seed)
    table[..., END] = -np.inf
    return table


def common_start(sequences):
    columns = zip(*sequences, strict=False)
    return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]


@every_strategy
def test_each_step_extends_the_last(name):
    for seed in range(6):
        steps = list(stream(name, seed))
        assert [step.index for step in steps] == list(range(len(steps)))
        assert [step.finished.all() for step in steps] == [False] * (len(steps) - 1) + [True]
        for last, step in zip([None, *steps], steps, strict=False):
            assert step.sequences.shape == (len(PROMPTS), STRATEGIES[name].width, step.index + 1)
            assert all(type(field) in (int, list, np.ndarray) for field in vars(step).values())
            np.testing.assert_array_equal(step.sequences[..., -1], step.tokens)
            np.testing.assert_array_equal(step.mask, step.tokens != PAD)
            assert not step.logprobs[~step.mask].any() and not step.token_scores[~step.mask].any()
            assert step.finished[~step.mask].all()
            for row, n in np.argwhere(step.mask):
                along = logprobs_along(table_of(seed), PROMPTS[row], step.sequences[row, n].tolist())
                actual = step.logprobs[row, n], step.token_scores[row, n], step.totals[row, n]
                np.testing.assert_allclose(actual, [along[-1], along[-1], along.sum()], atol=1e-4)
                if last is not None:
                    parent = step.parents[row, n]
                    assert not last.finished[row, parent]
                    np.testing.assert_array_equal(step.sequences[row, n, :-1], last.sequences[row, parent])
            if "beam" in name:
                assert END not in step.sequences
            else:
                assert (step.parents == np.arange(step.parents.shape[1])).all()
                ended = (step.sequences == END).any(axis=-1) | (step.index == BUDGET - 1)
                np.testing.assert_array_equal(step.finished, ended)


@every_strategy
def test_committed_tokens_are_final(name):
    early = 0
    for seed in range(12):
        run = stream(name, seed)
        steps, out = list(run), run.result()
        for row, prompt in enumerate(PROMPTS):
            results = [tokens for tokens in out.tolist()[row] if tokens]
            committed = [step.committed[row].tolist() for step in steps]
            assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(committed))
            for step, tokens in zip(steps, committed, strict=True):
                along = logprobs_along(table_of(seed), prompt, tokens)
                np.testing.assert_allclose(step.committed_logprobs[row], along, atol=1e-5)
                if step.finished[row].all():
                    assert tokens == common_start(results)
                else:
                    early += len(tokens)
    assert early


@every_strategy
def test_with_nothing_finished_the_common_start_of_the_live_hypotheses_is_committed(name):
    for step in list(stream(name, table=without_end()))[:-1]:
        for sequences, committed in zip(step.sequences, step.committed, strict=True):
            assert committed.tolist() == common_start(sequences.tolist())


@beams
def test_a_search_that_dies_commits_all_of_its_result(name):
    table = np.full((8, 8, 8), -np.inf, np.float32)
    table[:, :5, 5:7] = [0, -1]
    run = stream(name, table=table)
    steps, out = list(run), run.result()
    assert (np.asarray(out.finish_reason) == FinishReason.ERROR).all()
    assert [results[0] for results in out.tolist()] == [tokens.tolist() for tokens in steps[-1].committed] == [[5]] * 4


@every_strategy
def test_result_runs_what_is_left(name):
    whole, partial = stream(name), stream(name)
    assert len(whole) == BUDGET
    list(whole), next(partial)
    toys.assert_same(partial.result(), whole.result(), atol=0)
    toys.assert_same(partial.result(), stream(name).result(), atol=0)
    assert list(partial) == []


@every_strategy
def test_after_close_the_result_is_what_was_made(name):
    with stream(name, table=without_end()) as run:
        *_, last = itertools.islice(run, 4)
    assert list(run) == []
    out = run.result()
    assert out.tokens.shape[-1] == BUDGET
    for row, results in enumerate(out.tolist()):
        assert results[0] == last.sequences[row, 0 if name == "sample" else last.totals[row].argmax()].tolist()
        assert all(tokens in last.sequences[row].tolist() for tokens in results if tokens)
    assert (np.asarray(out.finish_reason)[np.asarray(out.lengths) > 0] == FinishReason.LENGTH).all()


@every_strategy
def test_finish_ends_a_prompt_and_leaves_the_others(name):
    run, untouched = (stream(name, table=without_end()) for _ in range(2))
    *_, last = itertools.islice(run, 3)
    run.finish(np.broadcast_to(np.arange(4)[:, None] == 1, last.mask.shape))
    after = next(run)
    assert after.finished[1].all() and not after.mask[1].any()
    out, expected = run.result(), untouched.result()
    assert out.tolist()[1][0] in last.sequences[1].tolist()
    assert np.asarray(out.finish_reason)[1, 0] == FinishReason.STOP
    assert after.committed[1].tolist() == common_start([tokens for tokens in out.tolist()[1] if tokens])
    for row in (0, 2, 3):
        toys.assert_same(toys.row(out, row), toys.row(expected, row), atol=0)


def test_finish_ends_one_sample():
    run, untouched = (stream("sample", table=without_end()) for _ in range(2))
    next(run), next(run)
    run.finish(np.arange(12).reshape(4, 3) == 4)
    expected = untouched.result().tolist()
    expected[1][1] = expected[1][1][:2]
    assert run.result().tolist() == expected


@beams
def test_finish_of_only_some_beams_changes_nothing(name):
    run, untouched = (stream(name, table=without_end()) for _ in range(2))
    step = next(run)
    run.finish(np.broadcast_to(np.arange(step.mask.shape[1]) == 0, step.mask.shape))
    toys.assert_same(run.result(), untouched.result(), atol=0)


def test_finishing_everything_ends_the_stream():
    run = stream("greedy", table=without_end())
    run.finish(next(run).mask)
    assert list(run) == []
    assert run.result().lengths.tolist() == [[1]] * 4


def test_a_bad_mask_for_finish_is_named():
    with pytest.raises(ValueError, match=r"shaped like a step's tokens, \(4, 1\)"):
        stream("greedy").finish([True] * 4)


def test_a_budget_of_nothing_yields_nothing():
    run = stream("beam", max_new_tokens=0)
    assert len(run) == 0 and list(run) == []
    assert run.result().tokens.shape == (4, 2, 0)


def test_writing_to_a_step_changes_nothing_later():
    run, untouched = stream("greedy"), stream("greedy")
    for step, expected in zip(run, untouched, strict=True):
        toys.assert_same(vars(step) | {"index": None}, vars(expected) | {"index": None}, atol=0)
        for array in jax.tree.leaves(vars(step) | {"index": None}):
            array[...] = 0


class Offset(tx.Transform):
    start: jax.Array

    def init(self, context):
        return self.start

    def __call__(self, logits, context=None):
        return logits + context.state[..., None]


def test_a_stream_does_not_consume_the_callers_arrays():
    start, keys = jax.numpy.ones((4, 1)), jax.random.split(jax.random.key(0), 4)
    stream("greedy", transform=Offset(start), key=keys).result()
    assert not start.is_deleted() and not keys.is_deleted()


def cached_stream(prompt):
    return decode.stream(toys.transformer(), prompt, max_new_tokens=12, strategy=decode.Beam(2), eos_token_id=())


def test_interleaved_streams_share_nothing():
    expected = [cached_stream(prompt).result() for prompt in ([5, 6], [9])]
    runs = [cached_stream(prompt) for prompt in ([5, 6], [9])]
    assert len(list(zip(*runs, strict=True))) == 12
    toys.assert_same([run.result() for run in runs], expected, atol=0)


def test_two_threads_share_one_model():
    barrier = threading.Barrier(2, timeout=300)

    def in_lockstep(prompt):
        run = cached_stream(prompt)
        for _ in run:
            barrier.wait()
        return run.result()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(in_lockstep, ([5, 6], [9])))
    toys.assert_same(results, [cached_stream(prompt).result() for prompt in ([5, 6], [9])], atol=0)


def test_breaking_out_or_closing_frees_the_cache():
    def caches():
        return sum(array.ndim == 5 for array in jax.live_arrays())

    gc.collect()
    before = caches()
    for _ in cached_stream([5]):
        assert caches() > before
        break
    assert caches() == before

    with pytest.raises(KeyError), cached_stream([5]) as run:
        next(run)
        raise KeyError
    assert caches() == before
    assert run.result().lengths.tolist() == [[1]]


def test_a_stream_inside_jit_is_refused():
    with pytest.raises(TypeError, match="stream runs from Python"):
        jax.jit(lambda: stream("greedy"))()


@pytest.mark.parametrize("keeps_prefix", [False, True])
def test_an_interruption_at_any_line_loses_nothing(keeps_prefix):
    model, prompts = toys.transformer(), [[5, 6, 7]]
    options = {"max_new_tokens": 5, "eos_token_id": (), "return_prefix": keeps_prefix}
    ((whole,),) = decode.stream(model, prompts, **options).result().tolist()

    def step_until(steps, limit):
        """Takes a step, with a KeyboardInterrupt at this line of the stream's and the programs' code."""
        lines = iter(range(limit))

        def trace(frame, event, argument):
            if not frame.f_code.co_filename.endswith(("_stream.py", "_programs.py")) or frame.f_code.co_name[0] == "<":
                return None
            if event == "line" and frame.f_code.co_name != "get" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            next(steps)
        finally:
            sys.settrace(None)

    for limit in itertools.count():
        steps = decode.stream(model, prompts, **options)
        next(steps), next(steps)
        try:
            step_until(steps, limit)
            break
        except KeyboardInterrupt:
            steps.close()
        result = steps.result()
        ((made,),) = result.tolist()
        assert made in (whole[:2], whole[:3])
        if keeps_prefix:
            after = decode.generate(model, prefix=result.prefix, **options).tolist()[0][0]
            assert after[: 5 - len(made)] == whole[len(made) :]
    assert limit > 20

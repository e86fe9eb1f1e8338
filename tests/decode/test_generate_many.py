import gc
import itertools

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen import transforms as tx

KEY = jax.random.key(3)
TRIGRAM = toys.trigram(toys.trigram_table(8))

CASES = {
    "sampling": ("llama", {"strategy": decode.Sample(2), "transform": tx.repetition_penalty(1.3), "top_logprobs": 2}),
    "beams": ("t5", {"strategy": decode.Beam(3, 2)}),
    "draft": ("gpt2", {"draft": decode.PromptLookup(3)}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_result_is_that_of_its_prompt_alone(case):
    kind, options = CASES[case]
    model, rng = toys.transformer(kind), np.random.default_rng(0)
    # In the first case a later prompt makes the batch grow while its other rows are running.
    prompts = [rng.integers(0, toys.VOCAB, n).tolist() for n in [3, 9, 1, 40 if case == "sampling" else 6, 5, 12, 2]]
    budgets = [16, 2, 9, 14, 0, 1, 11]
    many = decode.generate_many(model, prompts, batch_size=3, max_new_tokens=budgets.__getitem__, key=KEY, **options)
    results = dict(many)
    assert list(results) != sorted(results) == list(range(7))
    for index, result in results.items():
        key = jax.random.fold_in(KEY, index)[None]
        alone = decode.generate(model, prompts[index], max_new_tokens=budgets[index], key=key, **options)
        toys.assert_same(result, alone)


def test_slots_grow_for_a_later_budget_and_keys_may_come_from_a_function():
    budgets, sample = [20, 3, 70], decode.Sample()
    many = decode.generate_many(
        TRIGRAM, [[1]] * 3, batch_size=2, max_new_tokens=budgets.__getitem__, key=jax.random.key, strategy=sample
    )
    results = dict(many)
    keys = jax.vmap(jax.random.key)(np.arange(3))
    whole = decode.generate(TRIGRAM, [[1]] * 3, max_new_tokens=70, key=keys, strategy=sample).tolist()
    assert [results[i].tolist()[0][0] for i in range(3)] == [whole[i][0][: budgets[i]] for i in range(3)]


def test_an_endless_input_is_read_as_rows_come_free_and_nothing_piles_up(compilations):
    read = itertools.count()
    results = decode.generate_many(TRIGRAM, ([1 + index % 7] for index in read), batch_size=4, max_new_tokens=3)

    def live_arrays_after(count):
        assert sum(1 for _ in itertools.islice(results, count)) == count
        gc.collect()
        return len(jax.live_arrays())

    before = live_arrays_after(20)
    compilations.clear()
    assert live_arrays_after(200) == before
    assert not compilations
    assert next(read) <= 220 + 4


def failing_source():
    yield from ([1], [2])
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("prompts", "error", "message"),
    [
        ([[1], [2], [1, 99], [3]], ValueError, "prompt 2: .* is 99"),
        ([[1], [2], [], [3]], ValueError, "prompt 2: .*no real token"),
        ([[1], [2], "text"], TypeError, "prompt 2: .*tokenize"),
        ([[1], [2], [[1], [2]]], ValueError, "prompt 2: .*one sequence"),
        ([[1], [2], [1] * 30], ValueError, "prompt 2: .*33 tokens, and capacity is 32"),
        (failing_source(), OSError, "disk"),
    ],
)
def test_a_bad_prompt_is_reported_after_the_results_before_it(prompts, error, message):
    results = []
    with pytest.raises(error, match=message):
        results.extend(decode.generate_many(TRIGRAM, prompts, batch_size=4, max_new_tokens=3, capacity=32))
    assert [(index, result.lengths.item()) for index, result in results] == [(0, 3), (1, 3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transform": tx.top_p([0.5, 0.9])}, "top_p has one value per prompt"),
        ({"strategy": decode.Beam(2, length_penalty=[1.0, 2.0])}, "length_penalty has one value per prompt"),
        ({"strategy": decode.Sample()}, "pass key"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_new_tokens": None}, "pass max_new_tokens"),
    ],
)
def test_bad_arguments_raise_at_the_call(arguments, message):
    with pytest.raises(ValueError, match=message):
        decode.generate_many(TRIGRAM, [[1], [2]], **{"batch_size": 2, "max_new_tokens": 3, **arguments})


def test_no_prompts_give_no_results():
    assert list(decode.generate_many(TRIGRAM, [], batch_size=2, max_new_tokens=3)) == []


def test_beams_of_a_one_token_prompt_share_a_batch_with_longer_ones():
    model, prompts = toys.transformer(num_hidden_layers=1), [[5], [6], [7] * 70]
    options = {"max_new_tokens": 3, "strategy": decode.Beam(2), "transform": lambda logits, context: logits}
    results = dict(decode.generate_many(model, prompts, batch_size=2, **options))
    assert [results[index].tolist()[0] for index in range(3)] == decode.generate(model, prompts, **options).tolist()

"""`after` and `thinking_budget`, against their definitions in plain Python, on every sequence of a small vocabulary."""

import itertools

import jax
import numpy as np
import pytest
from support import toys

from jaxgen import decode
from jaxgen import transforms as tx

VOCAB, END, LENGTH = 4, 0, 6
MODEL = toys.trigram(toys.trigram_table(VOCAB), eos_token_id=END)
EVERY = np.array(list(itertools.product(range(VOCAB), repeat=LENGTH)))


class Countdown(tx.Transform):
    """Writes 3 twice and then ends. It checks that its state and its context begin together."""

    takes_padding, fewest_tokens = True, 2

    def init(self, context):
        return context.length

    def __call__(self, logits, context=None):
        wanted = jax.numpy.where(context.length - context.state < 2, 3, END)
        agrees = context.length - context.state == context.num_generated
        agrees &= (context.num_generated == 0) | (context.last_token == 3) | (context.last_token == END)
        return jax.numpy.where((np.arange(VOCAB) == wanted[..., None]) & agrees[..., None], logits, -np.inf)


def counts_down(tokens):
    return tokens == [3, 3, *[END] * LENGTH][: len(tokens)]


def find(tag, tokens):
    """Where the first occurrence ends."""
    return next((end for end in range(len(tag), len(tokens) + 1) if tokens[end - len(tag) : end] == tag), None)


def allowed(transform):
    # The prompt ends like the tags begin, which must not count.
    scores = decode.score(
        MODEL, [[2, 1]], EVERY[None], transform=transform, generation_config={"max_new_tokens": LENGTH}
    )
    return np.isfinite(scores.token_scores[0]).all(axis=-1).tolist()


@pytest.mark.parametrize("tag", [[2], [1, 1, 2]])
def test_after_begins_at_the_first_occurrence(tag):
    expected = [(end := find(tag, row)) is None or counts_down(row[end:]) for row in EVERY.tolist()]
    assert allowed(tx.after(tag, Countdown())) == expected


def test_a_budget_alone_only_forces_the_closing_tag_and_holds_for_all_thoughts_together():
    def is_allowed(row):
        left, thought = 1, None
        for token in row:
            if thought is None:
                thought = [] if token == 3 else None
            elif len(thought) >= left and token != (2 if thought[-1:] == [1] else 1):  # A begun tag is finished.
                return False
            elif (thought := [*thought, token])[-2:] == [1, 2]:
                left, thought = left - len(thought[:-2]), None
        return True

    assert allowed(tx.thinking_budget(1, [1, 2], opening=3)) == list(map(is_allowed, EVERY.tolist()))


@pytest.mark.parametrize(("budget", "opening", "gap"), [(None, [], [1]), (1, [], []), (5, [1, 1], [])])
def test_the_answer_follows_the_thought_and_fits(budget, opening, gap):
    def is_allowed(row):
        if row[: len(opening)] != opening:
            return counts_down(row)
        rest = row[len(opening) :]
        end = find([2], rest)
        if end is None or END in rest[:end] or end - 1 > (budget or LENGTH):
            return False
        answer = rest[end + len(gap) :]
        return rest[end : end + len(gap)] == gap and len(answer) >= 2 and counts_down(answer)

    found = allowed(tx.thinking_budget(budget, 2, opening=opening, gap=gap, answer=tx.chain(Countdown())))
    assert found == list(map(is_allowed, EVERY.tolist()))
    assert sum(found) > 2


def test_each_request_of_an_engine_has_its_own_budget():
    engine, results = decode.Engine(MODEL, batch_size=4), {}
    for budget in range(3):
        rules = tx.chain(tx.sequence_bias({(2,): -50.0}), tx.thinking_budget(budget, 2, answer=Countdown()))
        engine.submit([1], max_new_tokens=LENGTH, transform=rules)
    while engine.pending:
        results |= {update.ticket: update.result.tolist()[0][0] for update in engine.step() if update.result}
    assert [results[ticket][budget:] for budget, ticket in enumerate(sorted(results))] == [[2, 3, 3, END]] * 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tx.after([], tx.top_k(1)), "at least one token"),
        (lambda: tx.after([9], tx.top_k(1)), "after's ids"),
        (lambda: tx.thinking_budget(-1, 2), "thinking_budget must be at least 0"),
        (lambda: tx.thinking_budget(1, END), "holds an end id"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        decode.generate(MODEL, [[1]], max_new_tokens=2, transform=make())

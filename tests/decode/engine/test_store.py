"""Which starts are worth sharing, and what the store of prefixes keeps."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jaxgen.decode._engine.store import SHORTEST_START, Store, common_length, shared_starts
from support import toys
from support.own_models import Counting, count_fed, mixer
from support.requests import assert_as_alone, result_of, run

from jaxgen import decode
from jaxgen.decode._prefilling.feed import completed

PARTS = [np.random.default_rng(size).integers(4, 8, size).tolist() for size in (60, 50, 40)] + [[1], [2]]
rows = st.lists(
    st.lists(st.sampled_from(PARTS), min_size=1, max_size=4).map(lambda parts: [*itertools.chain(*parts)]), max_size=20
)


@given(rows)
def test_a_start_is_shared_and_no_long_one_is_missed(rows):
    for index, starts in enumerate(shared_starts(rows)):
        common = {0} | {common_length(rows[index], other) for at, other in enumerate(rows) if at != index}
        assert set(starts) <= common
        assert max(common) - max(starts, default=0) < SHORTEST_START
        assert all(later - earlier >= SHORTEST_START for earlier, later in itertools.pairwise((0, *starts)))


@given(rows)
def test_a_prefix_holds_the_start_that_was_asked_for_and_few_are_kept(rows):
    model = toys.trigram(toys.trigram_table(8))
    shelf = Store(3).shelf_for(model)
    for row, starts in zip(rows, shared_starts(rows), strict=True):
        prefix, length, known = completed(shelf.prefill(model, row, starts))
        assert length >= max((known, *starts))
        assert row[:length] == ([] if prefix is None else prefix.tokens.tolist()[0][: prefix.lengths.item()])
        assert len(shelf._entries) <= 3


@pytest.mark.parametrize("kinds", [("full",), ("window", "recurrent")], ids=["attention", "window and state"])
def test_a_later_turn_or_sample_is_fed_only_what_is_new_whichever_request_came_between(kinds):
    model, options = Counting(mixer(*kinds)), {"max_new_tokens": 4, "eos_token_id": ()}
    engine, first = decode.Engine(model, batch_size=2), {"input_ids": PARTS[0], **options}
    answer = result_of(run(engine, [first, {"input_ids": PARTS[1], **options}])[0]).tolist()[0][0]
    for asked, new in (({"input_ids": PARTS[0] + answer + [9, 9], **options}, 2), (first, 0)):
        updates, fed = count_fed(lambda asked=asked: run(engine, [asked]))
        assert fed == new + 4
        assert_as_alone(model, [asked], updates)

"""The scheduler, its rows and its pages, with no model."""

import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from jaxgen.decode._engine.scheduler import PageTable, Scheduler, Seats


@dataclasses.dataclass(eq=False)
class Task:
    length: int
    budget: int
    can_pause: bool
    steps: int = 0

    def shares_with(self, other):
        return 0

    @property
    def cost(self):
        return self.length + (self.steps if self.can_pause else self.budget)


tasks = st.builds(Task, st.integers(1, 50), st.integers(1, 50), st.booleans())


@given(st.lists(tasks, max_size=30), st.integers(1, 6), st.integers(100, 300))
def test_the_limits_hold_requests_start_in_order_and_all_finish(waiting, batch_size, cache_tokens):
    scheduler, started = Scheduler(batch_size, cache_tokens), {}
    scheduler.waiting.extend(waiting)
    for _ in range(sum(task.budget for task in waiting)):
        started |= dict.fromkeys(scheduler.admit(4))
        assert all(task.can_pause for task in scheduler.overflow())
        assert len(scheduler.running) <= batch_size
        assert scheduler.free_tokens >= 0
        for task in list(scheduler.running):
            task.steps += 1
            if task.steps == task.budget:
                scheduler.remove(task)
    assert list(started) == waiting
    assert all(task.steps == task.budget for task in waiting)


def test_the_newest_request_is_paused_and_is_the_first_to_come_back():
    scheduler, (old, new, later) = Scheduler(2, 100), (Task(40, 50, True) for _ in range(3))
    scheduler.waiting.extend([old, new, later])
    assert scheduler.admit(0) == [old, new]
    old.steps = new.steps = 11
    assert list(scheduler.overflow()) == [new]
    assert scheduler.admit(0) == []
    scheduler.remove(old)
    assert scheduler.admit(0) == [new, later]


def test_rows_grow_at_once_and_shrink_after_a_while():
    seats = Seats({4})
    seats.add("abcdefghi")
    assert seats.size == 12
    for owner in "abcdfh":
        del seats.rows[owner]
    *waited, index = (seats.shrink() for _ in range(4))
    assert waited == [None] * 3
    assert (index.tolist(), seats.rows) == ([4, 6, 8, 0], {"e": 0, "g": 1, "i": 2})
    assert seats.add("x") is None
    assert seats.rows["x"] == 3


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 900)), max_size=80))
def test_pages_keep_their_contents_and_the_pool_follows_the_tokens(changes):
    table, pool, held = PageTable(32, 10**9), [], {}
    for owner, more in changes:
        if more < 200:
            table.release(owner)
            held.pop(owner, None)
        else:
            held[owner] = held.get(owner, 0) + more
        before = {owner: len(pages) for owner, pages in table.pages.items()}
        if (index := table.reserve(held, may_shrink=True)) is not None:
            pool = [pool[at] if at < len(pool) else None for at in index]
        for owner, pages in table.pages.items():
            assert len(pages) == -(-held[owner] // 32)
            for number, page in enumerate(pages):
                if number >= before.get(owner, 0):
                    pool[page] = owner, number
        rows, starts = table.table({owner: owner for owner in held}).tolist()
        assert all(row == -1 or pool[at] == (row, starts[at] // 32) for at, row in enumerate(rows))
        assert len(rows) - rows.count(-1) == sum(map(len, table.pages.values()))
        assert 32 * table.size <= max(1.6 * sum(held.values()), 4096)


def test_a_size_that_is_not_compiled_must_be_worth_it():
    seats = Seats(compiled := {16})
    seats.add("abcdefg")
    assert seats.size == 16
    assert [seats.shrink() is None for _ in range(48)] == [True] * 47 + [False]
    assert (seats.size, compiled) == (8, {8, 16})

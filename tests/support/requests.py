"""Runs requests through an engine, and holds each to what `generate` gives it alone."""

import collections

import numpy as np

from jaxgen import decode
from support import toys


def assert_no_page_is_lost(engine):
    for cohort in engine._runner._cohorts.values():
        if cohort.pool is not None:
            table = cohort.pool.table
            assert sorted(table._free + [page for pages in table.pages.values() for page in pages]) == [
                *range(table.size)
            ]
            assert table.pages.keys() == cohort.seats.rows.keys()
            assert all(len(layer._keys) == table.size for layer in cohort.pool.layers)


def run(engine, requests, arrivals=(), cancellations=None):
    """Each request's updates. Request i arrives before step `arrivals[i]`, and is cancelled so many steps later."""
    arrivals, cancellations = [*arrivals, *[0] * len(requests)][: len(requests)], cancellations or {}
    tickets, updates, step = {}, collections.defaultdict(list), 0
    while engine.pending or len(tickets) < len(requests):
        for index, request in enumerate(requests):
            if arrivals[index] == step:
                tickets[index] = engine.submit(**request)
            if index in cancellations and arrivals[index] + cancellations[index] == step:
                engine.cancel(tickets[index])
        for update in engine.step():
            updates[update.ticket].append(update)
        assert_no_page_is_lost(engine)
        step += 1
        assert step < 10_000
    assert not engine._runner._cohorts
    assert not engine._runner._groups
    return [updates[tickets[index]] for index in range(len(requests))]


def result_of(updates):
    """The result in a request's last update, which its updates must add up to."""
    *earlier, last = updates
    if last.error is not None:
        raise last.error
    assert all(update.result is None and update.error is None for update in earlier)
    for n, tokens in enumerate(last.result.tolist()[0]):
        assert [token for update in updates for token in update.tokens[n]] == tokens
        logprobs = [logprob for update in updates for logprob in update.logprobs[n]]
        np.testing.assert_array_equal(np.float32(logprobs), np.asarray(last.result.logprobs)[0, n, : len(tokens)])
    return last.result


def assert_as_alone(model, requests, updates):
    for request, own in zip(requests, updates, strict=True):
        toys.assert_same(result_of(own).replace(prefix=None), decode.generate(model, **request).replace(prefix=None))

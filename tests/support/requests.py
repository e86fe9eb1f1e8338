"""Runs requests through an engine, and holds each to what `generate` gives it alone."""

import collections

import numpy as np

from jaxgen import decode
from support import toys


def assert_no_page_is_lost(pages, sequences):
    """Each page is free, kept or held, and counts exactly those that hold it."""
    holders = collections.Counter(page for one in sequences for page in one.pages)
    holders.update(page.source for page in pages._awaiting_source)
    assert all(page.users == count for page, count in holders.items())
    for shard in range(pages.shards):
        assert not any(page.users or page.parent is None for page in pages._kept[shard])
        taken = [page.index for page in (*holders, *pages._kept[shard]) if page.shard == shard]
        assert sorted(taken + pages._free[shard]) == list(range(pages.size))
    known = {page for siblings in pages._children.values() for page in siblings}
    assert known <= {*holders, *(page for kept in pages._kept for page in kept)}


def assert_sound(engine):
    runner, stats = engine._runner, engine.stats()
    if runner._admission is not None:
        assert_no_page_is_lost(runner._admission.pages, [one for job in runner.running for one in job.sequences])
        assert stats.used_tokens + stats.kept_tokens <= stats.cache_tokens or stats.running == 1


def run(engine, requests, arrivals=(), cancellations=None, each_step=lambda step: None):
    """Each request's updates. Request i arrives before step `arrivals[i]`, and is cancelled so many steps later."""
    arrivals, cancellations = [*arrivals, *[0] * len(requests)][: len(requests)], cancellations or {}
    tickets, updates, step = {}, collections.defaultdict(list), 0
    while engine.pending or len(tickets) < len(requests):
        for index, request in enumerate(requests):
            if arrivals[index] == step:
                tickets[index] = engine.submit(**request)
            if index in cancellations and arrivals[index] + cancellations[index] == step:
                engine.cancel(tickets[index])
        each_step(step)
        for update in engine.step():
            updates[update.ticket].append(update)
        assert_sound(engine)
        step += 1
        assert step < 10_000
    assert not engine._runner._admission.batches
    assert not engine._runner._groups
    assert engine.stats().used_tokens == 0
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

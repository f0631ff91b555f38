"""Pools and their budget, with no model."""

import random
from collections import Counter

import numpy as np
import pytest

from kvmem_core.cache.pages import Seal
from kvmem_core.cache.pool import Pool, PoolSet
from tests.cache.fake import Slots, pages_of


def memory_of(budget, *sizes):
    return PoolSet([Pool(Slots(size)) for size in sizes], budget)


def test_pages_keep_their_bytes_through_growth_and_trimming():
    memory, rng, held = memory_of(400, 4, 10), random.Random(0), {}
    for step in range(2000):
        pool = rng.choice(memory.pools)
        if rng.random() < 0.55:
            fits = memory.used + pool.page_bytes <= memory.budget
            assert memory.provide(Counter({pool: 1})) == fits
            if fits:
                held[page := pool.take()] = pool.storage.rows[page.slot] = step % 256
        elif held:
            memory.release([page := rng.choice(list(held))])
            del held[page]
        if step % 97 == 0:
            memory.trim()
            assert memory.allocated == memory.used
        memory.check(held)
    assert all((page.pool.storage.rows[page.slot] == value).all() for page, value in held.items())


def test_spare_slots_are_taken_back_only_beyond_the_tolerated_waste():
    memory = memory_of(100, 10, 10)
    first, second = memory.pools
    first.resize(10)
    assert not memory.provide(Counter({second: 1}), tolerated_waste=100)
    assert memory.provide(Counter({second: 1}), tolerated_waste=99)


def test_a_spare_share_saves_resizes_and_outlasts_a_rest():
    memory = PoolSet([used := Pool(Slots(10)), unused := Pool(Slots(10))], 10_000, 1 / 20)
    capacities = set()
    for _ in range(45):
        memory.provide(Counter({used: 1}))
        used.take()
        capacities.add(used.capacity)
    memory.relax()
    assert capacities == {used.capacity} == {52} and not unused.capacity


def test_a_device_that_refuses_is_asked_for_the_least_and_then_reported():
    memory = memory_of(10_000, 1)
    (pool,) = memory.pools
    pool.storage.limit = 8
    assert memory.provide(Counter({pool: 8})) and pool.capacity == 8
    pages = [pool.take() for _ in range(8)]
    assert not memory.provide(Counter({pool: 1}))
    memory.check(pages)


def test_a_key_names_one_page_for_as_long_as_anyone_holds_it():
    memory = memory_of(100, 1)
    (pool,) = memory.pools
    memory.provide(Counter({pool: 2}))
    first = memory.publish(pool.take(), b"key")
    assert memory.publish(pool.take(), b"key") is first and memory.used == 1
    memory.release([first])
    assert memory.index == {b"key": first}
    memory.release([first])
    assert not memory.index and not memory.used


def test_a_page_whose_sealing_failed_cannot_be_found():
    pages = pages_of()
    (exact,), (packed,) = pages.exact, pages.packed
    pages.provide(Counter({exact: 1, packed: 1}))
    target = pages.publish(packed.take(), b"key")
    packed.storage.rows = np.zeros((0, 0))
    with pytest.raises((IndexError, ValueError)):
        pages.seal([Seal(0, exact.take(), pages.hold(target))])
    assert not pages.index
    pages.check([target])

"""Atomic updates of shared memory, and what the simulator's race detector makes of them."""

import numpy as np
import pytest

from numba_fa.language.memory import ptr
from numba_fa.language.threads import SimulationError, shared_memory, sync_block, thread_index
from numba_fa.ptx.atomics import add_shared, exchange_shared, raise_shared

from ..probes import Arrays, Probe, probe

CONFIG = Probe(np.int32, threads=64, shared_bytes=8)
VALUES = np.random.default_rng(0).integers(1, 1000, 64, dtype=np.int32)


def updating_kernel(config: Probe, arrays: Arrays):
    thread, words = thread_index(), shared_memory(np.int32)
    if thread < 2:
        words[thread] = 0
    sync_block()
    arrays.target[thread] = add_shared(words, int(arrays.source[thread]))
    raise_shared(ptr(words, 1), int(arrays.source[thread]))
    sync_block()
    if thread < 2:
        arrays.target[64 + thread] = words[thread]


def test_each_addition_gets_a_range_of_its_own(backend):
    *starts, total, largest = probe(backend, updating_kernel, CONFIG, VALUES, (66,))
    order = np.argsort(starts)
    assert [*np.take(starts, order), total] == [0, *np.cumsum(VALUES[order])]
    assert largest == VALUES.max()


def linking_kernel(config: Probe, arrays: Arrays):
    thread, words = thread_index(), shared_memory(np.int32)
    if thread == 0:
        words[0] = -1
    sync_block()
    arrays.target[thread] = exchange_shared(words, thread)
    sync_block()
    if thread == 0:
        arrays.target[64] = words[0]


def test_exchanges_lose_no_value(backend):
    assert sorted(probe(backend, linking_kernel, CONFIG, VALUES, (65,))) == [*range(-1, 64)]


def hasty_kernel(config: Probe, arrays: Arrays):
    words = shared_memory(np.int32)
    if thread_index() == 0:
        words[0] = 0
    sync_block()
    add_shared(words, 1)
    arrays.target[thread_index()] = words[0]


def test_a_plain_read_races_with_an_update():
    with pytest.raises(SimulationError, match="missing barrier"):
        probe("simulator", hasty_kernel, CONFIG, VALUES, (64,))

"""Ctrl-C inside a compiled loop must stay a KeyboardInterrupt."""

import signal

import numpy as np
import pytest

from gpuanom.model.keys import KeyIndex
from gpuanom.neighbors.clusters.hierarchy import build_hierarchy

COUNT = 2_000_000


def adding_keys(rng):
    keys = rng.integers(1, 2**63, COUNT, np.uint64)
    return lambda: KeyIndex(keys)


def building_a_hierarchy(rng):
    order, repeats = rng.permutation(COUNT).astype(np.int32), np.ones(COUNT, np.int32)
    weights = np.arange(1.0, COUNT)
    return lambda: build_hierarchy(order[:-1], order[1:], weights, repeats, 5)


@pytest.mark.parametrize("prepare", [adding_keys, building_a_hierarchy])
def test_an_interrupt_is_not_turned_into_another_error(prepare, rng):
    work = prepare(rng)
    work()  # to compile it
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            while True:
                work()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)

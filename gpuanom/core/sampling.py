"""Counter-based random numbers, and samples of row positions.

A number depends on its key and its counter alone, so threads, batches and devices never change a model.
"""

import numpy as np
from numba import njit
from numba.extending import register_jitable

from gpuanom.core.quantiles import virtual_row_count


@register_jitable
def draw(key: np.uint64, counter: int) -> np.uint64:
    """64 random bits (SplitMix64), which can also be the key of a further sequence."""
    bits = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@register_jitable
def below(key: np.uint64, counter: int, count: int) -> np.int64:
    """A random integer in range(count)."""
    return np.int64(draw(key, counter) % np.uint64(count))


@register_jitable
def fraction(key: np.uint64, counter: int) -> np.float64:
    """A random number in (0, 1) of 24 bits, so that its product with a float32 is exact."""
    return np.float64((draw(key, counter) >> np.uint64(40)) | np.uint64(1)) * 2.0**-24


@njit(nogil=True, cache=True)
def keys(seed: int, purpose: int, first: int, count: int) -> np.ndarray:
    """Keys `first` to `first + count` of one of a seed's independent sequences."""
    sequence = draw(draw(np.uint64(seed), 0), purpose)
    out = np.empty(count, np.uint64)
    for index in range(count):
        out[index] = draw(sequence, first + index)
    return out


@njit(nogil=True, cache=True)
def sample_positions(sample_keys: np.ndarray, size: int, count: int, replace: bool) -> np.ndarray:
    """For each key, `size` positions in range(count), in a time that does not depend on `count`."""
    out = np.empty((len(sample_keys), size), np.int64)
    slots = 4
    while slots < 4 * size and size < count and not replace:
        slots *= 2
    seen = np.empty(slots, np.int64)
    for sample, key in enumerate(sample_keys):
        seen[:] = -1
        for index in range(size):
            if replace:
                out[sample, index] = below(key, index, count)
            elif size == count:
                out[sample, index] = index
            else:
                # Floyd's algorithm: the newest candidate cannot have been taken yet.
                newest = count - size + index
                position = below(key, index, newest + 1)
                if not _add(seen, position):
                    position = newest
                    _add(seen, position)
                out[sample, index] = position
    return out


@njit(inline="always")
def _add(seen: np.ndarray, position: int) -> bool:
    slot = ((position * 0x2545F4914F6CDD1D) >> 24) & (len(seen) - 1)
    while seen[slot] >= 0 and seen[slot] != position:
        slot = (slot + 1) & (len(seen) - 1)
    is_new = seen[slot] < 0
    seen[slot] = position
    return is_new


class Population:
    """The rows that samples are drawn from. A weight counts as that many repeats of its row."""

    def __init__(self, n_rows: int, weights: np.ndarray | None = None) -> None:
        self.size = n_rows if weights is None else virtual_row_count(weights)
        self._ends = None if weights is None else np.cumsum(weights)

    def sample(self, sample_keys: np.ndarray, size: int, replace: bool = False) -> np.ndarray:
        """One sample of row positions for each key."""
        positions = sample_positions(sample_keys, size if replace else min(size, self.size), self.size, replace)
        if self._ends is None:
            return positions
        # Each sample has its own offset, so that rows lighter than one repeat are drawn too.
        offsets = ((sample_keys[:, None] >> np.uint64(54)) + 0.5) / 1024
        places = (positions + offsets) * (self._ends[-1] / self.size)
        return np.searchsorted(self._ends, np.minimum(places, self._ends[-1]))

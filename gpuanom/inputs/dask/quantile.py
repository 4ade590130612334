"""The exact quantile of a Dask collection, in bounded memory.

Floats become integers of the same order. A pass counts the values by those integers' leading bits, using as
many bits as keep the histogram small; the next pass looks only inside the bins that hold the quantile.
Two passes settle a billion values.
"""

from typing import Any, NamedTuple

import dask
import numpy as np

from gpuanom.core.quantiles import interpolate, neighbouring_ranks
from gpuanom.device import to_host
from gpuanom.inputs.dask.collections import blocks_of

MOST_BINS = 1 << 17
_FAN_IN = 8


class _Histogram(NamedTuple):
    shift: int  # the trailing bits that bins ignore
    bins: np.ndarray  # ascending
    counts: np.ndarray


def exact_quantile(values: Any, fraction: float) -> float:
    blocks, low, high = blocks_of(values), -(2**63), 2**63 - 1
    histogram = _histogram(blocks, low, high)
    *ranks, share = neighbouring_ranks(int(histogram.counts.sum()), fraction)
    skipped = 0
    while True:
        first, last = np.searchsorted(np.cumsum(histogram.counts), np.array(ranks) - skipped, "right")
        if not histogram.shift:
            below, above = _flipped(histogram.bins[[first, last]]).view(np.float64)
            return interpolate(below, above, share)
        skipped += int(histogram.counts[:first].sum())
        low, high = (
            int(histogram.bins[first]) << histogram.shift,
            ((int(histogram.bins[last]) + 1) << histogram.shift) - 1,
        )
        histogram = _histogram(blocks, low, high)


def _flipped(bits: np.ndarray) -> np.ndarray:
    """Between a float's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ ((bits >> 63) & (2**63 - 1))


def _histogram(blocks: list[Any], low: int, high: int) -> _Histogram:
    parts = [dask.delayed(_of_block)(block, low, high, MOST_BINS) for block in blocks]
    while len(parts) > 1:
        parts = [dask.delayed(_merged)(MOST_BINS, *parts[at : at + _FAN_IN]) for at in range(0, len(parts), _FAN_IN)]
    return parts[0].compute()


def _of_block(block: Any, low: int, high: int, most_bins: int) -> _Histogram:
    keys = _flipped(np.ascontiguousarray(to_host(getattr(block, "values", block))).view(np.int64))
    keys = np.sort(keys[(keys >= low) & (keys <= high)])
    return _coarsened(0, keys, np.ones(len(keys), np.int64), most_bins)


def _merged(most_bins: int, *parts: _Histogram) -> _Histogram:
    shift = max(part.shift for part in parts)
    bins = np.concatenate([part.bins >> (shift - part.shift) for part in parts])
    order = np.argsort(bins, kind="stable")
    return _coarsened(shift, bins[order], np.concatenate([part.counts for part in parts])[order], most_bins)


def _coarsened(shift: int, bins: np.ndarray, counts: np.ndarray, most_bins: int) -> _Histogram:
    """Join equal neighbours in sorted `bins`, after dropping the fewest bits that leave at most `most_bins`."""
    if not len(bins):
        return _Histogram(shift, bins, counts)
    differences = (bins[1:] ^ bins[:-1]).view(np.uint64)
    dropped = int(np.partition(differences, -most_bins)[-most_bins]).bit_length() if len(bins) > most_bins else 0
    starts = np.append(0, np.flatnonzero(differences >> np.uint64(dropped)) + 1)
    return _Histogram(shift + dropped, bins[starts] >> dropped, np.add.reduceat(counts, starts))

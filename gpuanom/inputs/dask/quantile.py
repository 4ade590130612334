"""The exact flagging threshold of a Dask collection of scores, in bounded memory.

Floats become integers of the same order. A pass counts the values by those integers' leading bits, using as
many bits as keep the histogram small; the next pass looks only inside the bins that hold the quantile.
Two passes settle a billion values.
"""

from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed

from gpuanom.core.quantiles import flags_tied_rows, halfway_below, interpolate, neighbouring_ranks
from gpuanom.device import to_host
from gpuanom.inputs.dask.collections import blocks_of

MOST_BINS = 1 << 17
_FAN_IN = 8


class _Histogram(NamedTuple):
    shift: int  # the trailing bits that bins ignore
    bins: np.ndarray  # ascending
    counts: np.ndarray


class _Tie(NamedTuple):
    """All the rows that share one score."""

    score: float
    below: int  # the number of rows with a lower score
    tied: int


def exact_threshold(scores: Any, contamination: float) -> float:
    """`flagging_threshold` of the scores in a Dask array or series."""
    blocks = blocks_of(scores)
    overview = _histogram(blocks, -(2**63), 2**63 - 1)
    total = int(overview.counts.sum())
    *ranks, share = neighbouring_ranks(total, 1 - contamination)
    low, high = _at_ranks(blocks, overview, ranks)
    cut = interpolate(low.score, high.score, share)
    for score, below, tied in (low, high):
        if score == cut and flags_tied_rows(contamination, below, tied, total - below - tied):
            return halfway_below(cut, _at_ranks(blocks, overview, [below - 1])[0].score)
    return cut


def _at_ranks(blocks: list[Delayed], histogram: _Histogram, ranks: list[int]) -> list[_Tie]:
    """The scores at these ascending ranks, starting from a histogram of all the scores."""
    skipped = 0
    while True:
        found = np.searchsorted(np.cumsum(histogram.counts), np.array(ranks) - skipped, "right")
        belows = [skipped + int(histogram.counts[:index].sum()) for index in found]
        if not histogram.shift:
            scores = _flipped(histogram.bins[found]).view(np.float64)
            return list(map(_Tie, scores.tolist(), belows, histogram.counts[found].tolist()))
        first, last = histogram.bins[found[[0, -1]]].tolist()
        skipped = belows[0]
        histogram = _histogram(blocks, first << histogram.shift, ((last + 1) << histogram.shift) - 1)


def _flipped(bits: np.ndarray) -> np.ndarray:
    """Convert a float's bits to an integer that sorts as the float does, or convert back."""
    return bits ^ ((bits >> 63) & (2**63 - 1))


def _histogram(blocks: list[Delayed], low: int, high: int) -> _Histogram:
    parts = [dask.delayed(_of_block)(block, low, high, MOST_BINS) for block in blocks]
    while len(parts) > 1:
        parts = [dask.delayed(_merged)(MOST_BINS, *parts[at : at + _FAN_IN]) for at in range(0, len(parts), _FAN_IN)]
    return parts[0].compute()


def _of_block(block: Any, low: int, high: int, most_bins: int) -> _Histogram:
    scores = to_host(getattr(block, "values", block)) + 0.0  # turns -0.0 into 0.0, so that the two tie
    keys = _flipped(scores.view(np.int64))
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

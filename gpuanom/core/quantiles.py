"""Quantiles and flagging thresholds, defined once so that arrays and Dask collections agree to the last bit."""

import math
import warnings

import numpy as np

_LARGE_TIE = 0.025  # A smaller block of tied rows may well be one repeated error.


def neighbouring_ranks(count: int, fraction: float) -> tuple[int, int, float]:
    """The two ranks that a quantile lies between, and its share of the way from the first to the second."""
    place = fraction * (count - 1)
    return math.floor(place), math.ceil(place), place - math.floor(place)


def interpolate(low: float, high: float, share: float) -> float:
    return float(low if low == high or math.isinf(high) else min(low + share * (high - low), high))


def virtual_row_count(weights: np.ndarray) -> int:
    """The number of rows that the weights stand for. Whole-number weights are counts of repeats."""
    return min(max(round(float(weights.sum())), int(np.count_nonzero(weights))), 2**52)


def weighted_quantile(values: np.ndarray, fraction: float, weights: np.ndarray | None = None) -> float:
    """NumPy's linear quantile of `values`, each repeated as often as its weight says."""
    count = len(values) if weights is None else virtual_row_count(weights)
    low, high, share = neighbouring_ranks(count, fraction)
    if weights is None:
        parted = np.partition(values, high)
        return interpolate(parted[: low + 1].max(), parted[high], share)
    order = np.argsort(values)
    ends = np.cumsum(weights[order])
    first, second = values[order[np.searchsorted(ends, (np.array([low, high]) + 0.5) * (ends[-1] / count))]]
    return interpolate(first, second, share)


def flagging_threshold(scores: np.ndarray, contamination: float, weights: np.ndarray | None = None) -> float:
    """The score above which about the share `contamination` of the rows lie. `scores` must hold no NaN.

    This is the quantile at `1 - contamination`, so a contamination of 0 gives the largest score. If the quantile
    falls inside a block of tied scores and `flags_tied_rows` says so, the threshold moves below that block.
    """
    if weights is not None:
        scores, weights = scores[weights > 0], weights[weights > 0]
    if not contamination:
        return float(scores.max())
    cut = weighted_quantile(scores, 1 - contamination, weights)
    sides = scores < cut, scores == cut, scores > cut
    if weights is None:
        counts = [float(np.count_nonzero(side)) for side in sides]
    else:
        counts = [float(weights[side].sum() / (weights.sum() / virtual_row_count(weights))) for side in sides]
    return halfway_below(cut, scores[sides[0]].max()) if flags_tied_rows(contamination, *counts) else cut


def flags_tied_rows(contamination: float, below: float, tied: float, above: float) -> bool:
    """Whether to flag the rows that tie at the quantile, given how many rows lie below, at and above it.

    They are flagged if that brings the flagged count nearer, as a ratio, to the wanted count. That is always so when
    no row lies above them. They are not if no row lies below them, or if they are the ordinary majority.
    """
    count = below + tied + above
    if tied <= 1 or not below or (above and tied > count / 2):
        return False
    flags = above * (above + tied) < (contamination * count) ** 2
    if flags and tied / count > max(_LARGE_TIE, 3 * contamination):
        warnings.warn(
            f"{tied / count:.0%} of the rows tie at the threshold, so all of them are flagged, although "
            f"`contamination` is {contamination:g}. The columns may have too few different values to tell rows apart. "
            "With a `contamination` of 0, only rows stranger than all of these are flagged.",
            stacklevel=2,
        )
    return flags


def halfway_below(score: float, next_lower: float) -> float:
    """A threshold that flags `score` and not `next_lower`, even if they are adjacent floats or `score` is infinite."""
    middle = next_lower / 2 + score / 2
    return float(middle if next_lower <= middle < score else next_lower)

"""What is usual in each column of the fitting sample, and histograms on bins that follow from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from gpuanom.core.fences import FENCE_SAMPLE_ROWS, FLOAT32_ROUNDING, side_fences
from gpuanom.core.model_file import State
from gpuanom.core.sorted_columns import SortedColumns, by_blocks
from gpuanom.model.quantile_bins import CUTS, MISSING_BIN, count_in_bins, quantile_cuts

# A histogram is BINS equal bins from `low` to `high`, then these three.
BINS = 32
BELOW, ABOVE, MISSING = range(BINS, BINS + 3)
USUAL_SHARE = 0.998
MOST_CODES = 8
# The arrays that a saved profile must have. The others can be derived from them.
REQUIRED_ARRAYS = "low", "median", "high", "fences", "spread", "negative_share", "shares", "codes"


@dataclass(frozen=True, eq=False)
class Extents:
    """float64 arrays with one entry per number feature, over the sample's finite values."""

    low: np.ndarray  # 0.1% of values are below this, not counting a mass of them past the fence
    median: np.ndarray
    high: np.ndarray  # 0.1% of values are above
    fences: np.ndarray  # (features, 2): the distances below and above the median past which a value is a gross error
    spread: np.ndarray  # the standard deviation after clipping 0.1% at each end, or without if that is 0

    @classmethod
    def of(cls, sample: np.ndarray, noise: float = 0.0) -> Self:
        """A distance from the median of less than `noise` may be an artefact of how the values were computed."""
        return cls(*by_blocks(lambda own: _extents(sample[:, own], noise)[0], sample.shape))


@dataclass(frozen=True, eq=False)
class Profile(Extents):
    """Besides what scoring needs, what reasons, the report and the verdict compare with."""

    negative_share: np.ndarray
    shares: np.ndarray  # (features, BINS + 3): the sample's histogram, each row summing to 1
    codes: np.ndarray  # (features, 2, MOST_CODES): a column's values and their shares if it has few; otherwise NaN
    cuts: np.ndarray  # (features, CUTS): the bounds of bins at the column's quantiles
    cut_shares: np.ndarray  # (features, CUTS + 1): the sample's share in each of those bins, then its missing share

    @classmethod
    def of(cls, sample: np.ndarray, noise: float = 0.0) -> Self:
        described = by_blocks(lambda own: _describe(sample[:, own], noise), sample.shape)
        (low, median, high, sides, spread, negative_share, codes, cuts), rows = described, np.arange(len(sample))
        shares = histograms(sample, rows, low, high) / len(sample)
        cut_shares = count_in_bins(sample, rows, cuts)[0] / len(sample)
        return cls(low, median, high, sides, spread, negative_share, shares, codes, cuts, cut_shares)

    @classmethod
    def from_state(cls, state: State, count: int) -> Self:
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(REQUIRED_ARRAYS, (count,))
        shapes |= {"fences": (count, 2), "shares": (count, BINS + 3), "codes": (count, 2, MOST_CODES)}
        arrays = {name: state.array(name, "f8", shape) for name, shape in shapes.items()}
        if "cuts" in state.arrays:
            cuts, shares = state.array("cuts", "f8", (count, CUTS)), state.array("cut_shares", "f8", (count, CUTS + 1))
            state.require((cuts[:, -1] == np.inf).all(), "cuts")
        else:
            cuts, shares = _bins_from_histogram(arrays["low"], arrays["high"], arrays["shares"])
        return cls(**arrays, cuts=np.array(cuts), cut_shares=shares)

    def to_state(self) -> State:
        return State(dict(vars(self)))


@np.errstate(over="ignore")
def _extents(sample: np.ndarray, noise: float) -> tuple[tuple[np.ndarray, ...], SortedColumns]:
    """The arrays of `Extents`, and the sorted values."""
    ordered = SortedColumns(sample.T)
    median, counts = ordered.medians, ordered.counts
    sides = side_fences(np.ascontiguousarray(sample[:: -(-len(sample) // FENCE_SAMPLE_ROWS)].T), median, noise)
    (low, high), (below, above) = _usual_range(ordered, np.zeros_like(counts), counts), sides.T
    starts, stops = ordered.search(median - below), ordered.search(median + above, "right")
    # Otherwise a sentinel in 0.2% of rows would pass for usual, and set the scale.
    is_far = (stops > starts) & ((median / 2 - low / 2 > below) | (high / 2 - median / 2 > above))
    low, high = np.where(is_far, _usual_range(ordered, starts, stops), (low, high))
    is_flat = high / 2 == low / 2
    least, greatest = np.where(is_flat, (ordered.at(np.zeros_like(counts)), ordered.at(counts)), (low, high))
    return (low, median, high, sides, _deviation(ordered, least, median, greatest)), ordered


def _describe(sample: np.ndarray, noise: float) -> tuple[np.ndarray, ...]:
    extents, ordered = _extents(sample, noise)
    low, _, high, *_ = extents
    negative_share = ordered.search(np.zeros(len(low))) / np.maximum(ordered.counts, 1)
    return *extents, negative_share, _codes(ordered), quantile_cuts(ordered, low, high)


@np.errstate(all="ignore")
def _bins_from_histogram(low: np.ndarray, high: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A version 1 profile has no quantiles, so the edges of its histogram stand in for them."""
    start, stop = low[:, None], high[:, None]
    edges = np.setdiff1d(np.arange(1, BINS), [21, 27])  # There is room for all but two.
    scale, under, over = BINS / (stop / 2 - start / 2) / 2, start, stop
    for _ in range(80):  # Bisection finds the edges to the last bit, since many whole numbers may lie on one.
        middle = under / 2 + over / 2
        is_over = (middle - start) * scale >= edges
        under, over = np.where(is_over, under, middle), np.where(is_over, middle, over)
    cuts, cut_shares = np.full((len(low), CUTS), np.inf), np.zeros((len(low), CUTS + 1))
    most = np.where(high > low, high / 1024 - low / 1024, np.inf)
    below, above = np.minimum(FLOAT32_ROUNDING * np.abs([low, high]), most)
    first, last = low - below, high + above
    inner = np.where(stop > start, under, last[:, None])  # A constant column's values are all in the first bin.
    cuts[:, :-2] = np.column_stack([np.nextafter(first, -np.inf), inner, last]).repeat(2, axis=1)
    inside = np.add.reduceat(shares[:, :BINS], np.append(0, edges), axis=1)
    cut_shares[:, :-2:2] = np.column_stack([shares[:, BELOW], inside, shares[:, ABOVE]])
    cut_shares[:, MISSING_BIN] = shares[:, MISSING]
    return cuts, cut_shares


def _codes(ordered: SortedColumns) -> np.ndarray:
    """A few small whole numbers are more likely to be codes than amounts."""
    out = np.full((len(ordered.counts), 2, MOST_CODES), np.nan)
    starts = [np.zeros_like(ordered.counts)]
    for _ in range(MOST_CODES):
        starts.append(ordered.search(ordered.at(starts[-1]), "right"))
    values, repeats = ordered.at(np.column_stack(starts[:-1])), np.diff(starts, axis=0).T
    distinct = np.count_nonzero(repeats, axis=1)
    are_codes = (starts[-1] == ordered.counts) & (distinct > 1) & (distinct <= ordered.counts / 10)
    is_kept = (are_codes & np.isin(values, np.arange(-1, 100)).all(axis=1))[:, None] & (repeats > 0)
    out[:, 0][is_kept], out[:, 1][is_kept] = values[is_kept], repeats[is_kept] / ordered.values.shape[1]
    return out


def _usual_range(ordered: SortedColumns, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tails = np.rint((1 - USUAL_SHARE) / 2 * (stops - starts)).astype(np.int64)
    return ordered.at(starts + tails), ordered.at(stops - 1 - tails)


def _deviation(ordered: SortedColumns, lows: np.ndarray, medians: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """The standard deviation after clipping. It is found in units of the range, since 1e200 or 1e-200 has no square."""
    units, values = highs / 2 - lows / 2, ordered.values.clip(lows[:, None], highs[:, None])
    values /= 2
    values -= medians[:, None] / 2
    values /= np.where(units, units, 1)[:, None]
    deviations = [own[:count].std() if count else 0 for own, count in zip(values, ordered.counts, strict=True)]
    return np.array(deviations) * units * 2


@njit(nogil=True, cache=True, error_model="numpy")
def histograms(X: np.ndarray, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Counts of shape (columns, BINS + 3) over these rows of `X`."""
    counts = np.zeros((X.shape[1], BINS + 3), np.int64)
    values, bins = np.empty(len(rows)), np.empty(len(rows), np.uint8)
    for column in range(X.shape[1]):
        for index in range(len(rows)):  # a loop of its own, so that the cache misses overlap
            values[index] = X[np.uint64(rows[index]), column]
        start, stop = low[column], high[column]
        scale = BINS / (stop / 2 - start / 2) / 2 if stop > start else 0.0
        for index in range(len(rows)):  # without branches, so that it is vectorised
            value = values[index]
            place = (value - start) * scale
            place = place if place < BINS - 1 else BINS - 1.0
            place = BELOW if value < start else ABOVE if value > stop else place
            bins[index] = np.int32(place if value == value else MISSING)
        for own in bins:
            counts[column, own] += 1
    return counts

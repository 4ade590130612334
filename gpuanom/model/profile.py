"""What is usual in each column of the fitting sample, and histograms on bins that follow from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from gpuanom.core import fences
from gpuanom.core.model_file import State
from gpuanom.core.threads import parallel_map
from gpuanom.model.quantile_bins import CUTS, MISSING_BIN, ROUNDING, count_in_bins, quantile_cuts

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
        return cls(*_by_figure(parallel_map(lambda column: _extent(column, noise)[0], sample.T)))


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
        described = parallel_map(lambda column: _describe(column, noise), sample.T)
        low, median, high, sides, spread = _by_figure([figures for figures, *_ in described])
        negative_share = np.array([share for _, share, *_ in described], np.float64)
        codes = np.reshape([codes for *_, codes, _ in described], (-1, 2, MOST_CODES))
        cuts, rows = np.reshape([cuts for *_, cuts in described], (-1, CUTS)), np.arange(len(sample))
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


def _by_figure(extents: list[tuple[float, ...]]) -> tuple[np.ndarray, ...]:
    low, median, high, below, above, spread = np.reshape(extents, (-1, 6)).T.astype(np.float64, order="C")
    return low, median, high, np.column_stack([below, above]), spread


def _describe(column: np.ndarray, noise: float) -> tuple[tuple[float, ...], float, np.ndarray, np.ndarray]:
    figures, ordered = _extent(column, noise)
    negative_share = int(np.searchsorted(ordered, 0)) / max(len(ordered), 1)
    return figures, negative_share, _codes(ordered, len(column)), quantile_cuts(ordered, figures[0], figures[2])


def _extent(column: np.ndarray, noise: float) -> tuple[tuple[float, ...], np.ndarray]:
    """A column's entries in `Extents`, and its sorted finite values."""
    column = column.astype(np.float64)
    ordered = fences.sorted_finite(column)
    if not len(ordered):
        return (0,) * 6, ordered
    median, (low, high) = fences.median(ordered), _usual_range(ordered)
    below, above = fences.side_fences(column[:: -(-len(column) // fences.FENCE_SAMPLE_ROWS)], median, noise)
    ordinary = ordered[np.searchsorted(ordered, median - below) : np.searchsorted(ordered, median + above, "right")]
    if len(ordinary) and (median / 2 - low / 2 > below or high / 2 - median / 2 > above):
        low, high = _usual_range(ordinary)  # or a sentinel in 0.2% of rows would pass for usual, and set the scale
    spread = _deviation(np.clip(ordered, low, high), median) or _deviation(ordered, median)
    return (low, median, high, below, above, spread), ordered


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
    first, last = low - np.minimum(ROUNDING * np.abs(low), most), high + np.minimum(ROUNDING * np.abs(high), most)
    inner = np.where(stop > start, under, last[:, None])  # A constant column's values are all in the first bin.
    cuts[:, :-2] = np.column_stack([np.nextafter(first, -np.inf), inner, last]).repeat(2, axis=1)
    inside = np.add.reduceat(shares[:, :BINS], np.append(0, edges), axis=1)
    cut_shares[:, :-2:2] = np.column_stack([shares[:, BELOW], inside, shares[:, ABOVE]])
    cut_shares[:, MISSING_BIN] = shares[:, MISSING]
    return cuts, cut_shares


def _codes(ordered: np.ndarray, n_rows: int) -> np.ndarray:
    """A few small whole numbers are more likely to be codes than amounts."""
    out, starts = np.full((2, MOST_CODES), np.nan), np.append(0, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)
    if 1 < len(starts) <= min(MOST_CODES, len(ordered) / 10) and np.isin(ordered[starts], np.arange(-1, 100)).all():
        out[:, : len(starts)] = ordered[starts], np.diff(starts, append=len(ordered)) / n_rows
    return out


def _usual_range(ordered: np.ndarray) -> tuple[float, float]:
    tail = round((1 - USUAL_SHARE) / 2 * len(ordered))
    return ordered[tail], ordered[-1 - tail]


def _deviation(ordered: np.ndarray, median: float) -> float:
    """In units of the range, since the squares of 1e200 or 1e-200 do not exist."""
    unit = ordered[-1] / 2 - ordered[0] / 2
    return float(((ordered / 2 - median / 2) / unit).std() * unit * 2) if unit else 0.0


@njit(nogil=True, cache=True, error_model="numpy")
def histograms(X: np.ndarray, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Counts of shape (columns, BINS + 3) over these rows of `X`."""
    counts = np.zeros((X.shape[1], BINS + 3), np.int64)
    values = np.empty(len(rows))
    for column in range(X.shape[1]):
        for index in range(len(rows)):  # a loop of its own, so that the cache misses overlap
            values[index] = X[rows[index], column]
        start, stop = low[column], high[column]
        scale = BINS / (stop / 2 - start / 2) / 2 if stop > start else 0.0
        for value in values:
            if start <= value <= stop:
                place = (value - start) * scale
                counts[column, int(place) if place < BINS else BINS - 1] += 1
            else:
                counts[column, BELOW if value < start else ABOVE if value > stop else MISSING] += 1
    return counts

"""The coordinates in which neighbours are searched: scaled exactly, so that no squared distance overflows."""

import math
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device, to_host
from gpuanom.device.denormals import without_denormals
from gpuanom.errors import InputError

METRICS = ("euclidean", "manhattan", "chebyshev", "cosine")
# The norms that the kernels measure with, numbered as `Norm` in distance.cuh. A "reduced" distance is what a kernel
# computes: the square of a Euclidean distance, or a Manhattan or Chebyshev distance itself.
EUCLIDEAN, MANHATTAN, CHEBYSHEV = range(3)

# Exponents of two, for 4-byte and for 8-byte values. The fitted rows are scaled to just under the first limit.
# Seen from beyond the second, they all lie at the same distance, to within rounding. So a query that far out is
# scaled down, and its distances are stretched back afterwards.
_FITTED_LIMIT = {4: 28, 8: 440}
_QUERY_LIMIT = {4: 54, 8: 496}
# For a value this many powers of two below the largest, the gap to the next float can still be squared.
_RANGE = {4: 64, 8: 880}


@dataclass(frozen=True)
class Space:
    """Rows times `2**exponent`, as `dtype`. Under "cosine", unit vectors, which Euclidean distance orders alike."""

    metric: str
    dtype: np.dtype
    exponent: int

    @classmethod
    def fit(cls, X: Array, metric: str, precise: bool, device: Device) -> tuple["Space", Array]:
        """The space for these rows, and their points in it. `precise` asks for float64 whatever `X` is."""
        xp = device.xp
        dtype = np.dtype("f8") if precise else X.dtype
        X, peak = _prepared(X, metric, xp)
        top = math.frexp(peak)[1]
        sizes = xp.abs(X)
        if ((sizes < math.ldexp(1, top - _RANGE[dtype.itemsize])) & (sizes > 0)).any():
            dtype = np.dtype("f8")
            if np.median(to_host(sizes.max(axis=1))) < math.ldexp(1, top - _RANGE[8]):
                raise InputError(
                    f"X holds a value of size {peak:.3g}, over 1e264 times that of most rows; no floating-point type "
                    "holds the distances of both. Remove or clip such values."
                )
        space = cls(metric, dtype, _FITTED_LIMIT[dtype.itemsize] - top)
        return space, space._scaled(X, space.exponent, xp)

    @property
    def norm(self) -> int:
        return {"manhattan": MANHATTAN, "chebyshev": CHEBYSHEV}.get(self.metric, EUCLIDEAN)

    @property
    def largest_coordinate(self) -> float:
        return 2.0 ** _FITTED_LIMIT[self.dtype.itemsize]

    def embed(self, X: Array, device: Device) -> tuple[Array, Array | None]:
        """Points for query rows, and the power of two by which each one's distances must be stretched, if any is."""
        xp = device.xp
        X, peak = _prepared(X, self.metric, xp)
        limit = _QUERY_LIMIT[self.dtype.itemsize]
        if not peak or math.frexp(peak)[1] + self.exponent <= limit:
            return self._scaled(X, self.exponent, xp), None
        peaks = xp.abs(X).max(axis=1).astype("f8")
        stretch = xp.where(peaks > 0, xp.maximum(xp.frexp(peaks)[1] + (self.exponent - limit), 0), 0).astype("i4")
        return self._scaled(X, self.exponent - stretch[:, None], xp), stretch

    def distances(self, reduced: Array, device: Device) -> Array:
        """Turn the searches' reduced distances, in place, into the metric's times `2**distance_exponent`."""
        return device.xp.sqrt(reduced, out=reduced) if self.metric == "euclidean" else reduced

    @property
    def distance_exponent(self) -> int:
        # One minus the cosine is half the squared distance of the unit vectors.
        return 2 * self.exponent + 1 if self.metric == "cosine" else self.exponent

    def _scaled(self, X: Array, exponent: int | Array, xp: ModuleType) -> Array:
        wide = X.astype(np.promote_types(X.dtype, self.dtype), copy=False)
        points = times_power_of_two(wide, exponent, xp).astype(self.dtype, order="C", copy=False)
        points += 0  # -0.0 becomes 0.0, so that equal rows have equal bits
        return points


def times_power_of_two(values: Array, exponent: int | Array, xp: ModuleType) -> Array:
    """Exact, short of overflow or underflow, which pass without a warning."""
    with np.errstate(over="ignore", under="ignore"):
        if isinstance(exponent, int) and abs(exponent) < 126:
            return values * 2.0**exponent
        return xp.ldexp(values, np.int32(exponent) if isinstance(exponent, int) else exponent)


def sum_columns(matrix: Array) -> Array:
    """Row sums, added in one order whatever the matrix's height and layout, which `sum` does not promise."""
    total = matrix[:, 0].astype("f8")
    for column in range(1, matrix.shape[1]):
        total += matrix[:, column]
    return total


def _prepared(X: Array, metric: str, xp: ModuleType) -> tuple[Array, float]:
    """The rows before scaling, and their largest magnitude."""
    X = without_denormals(X, xp)
    peak = float(xp.abs(X).max())
    if not math.isfinite(peak):
        raise InputError(
            f"X contains {'NaN' if xp.isnan(X).any() else 'infinity'}, which has no distance to other rows. "
            "Fill or drop such values, or use a table job (gpuanom.score), which handles them."
        )
    if metric != "cosine":
        return X, peak
    peaks = xp.abs(X).max(axis=1).astype("f8")
    zero = peaks == 0
    # A zero row gets a direction of its own, at right angles to every other.
    directions = xp.concatenate([X / (peaks + zero)[:, None], zero[:, None].astype("f8")], axis=1)
    directions /= xp.sqrt(sum_columns(directions * directions))[:, None]
    return directions, 1.0

"""scikit-learn's six density kernels, as functions of distance over bandwidth that are 1 at 0."""

import math
from types import ModuleType

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.neighbors.search.space import CHEBYSHEV, EUCLIDEAN, MANHATTAN

# In the order of `Shape` in kernel_sums.cu.
KERNELS = ("gaussian", "exponential", "tophat", "epanechnikov", "linear", "cosine")
GAUSSIAN, EXPONENTIAL, TOPHAT, EPANECHNIKOV, LINEAR, COSINE = range(len(KERNELS))


def is_compact(kernel: str) -> bool:
    """Whether the kernel is 0 from one bandwidth on."""
    return KERNELS.index(kernel) >= TOPHAT


def log_kernel(kernel: str, ratios: Array, xp: ModuleType) -> Array:
    if kernel == "gaussian":
        return ratios * ratios / -2
    if kernel == "exponential":
        return -ratios
    inside = xp.minimum(ratios, 1)
    if kernel == "cosine":
        values = xp.cos(inside * (np.pi / 2))
    else:
        values = 1 - {"tophat": 0 * inside, "epanechnikov": inside * inside, "linear": inside}[kernel]
    return xp.log(values * (ratios < 1))


def log_volume(kernel: str, columns: int) -> float:
    """The log of the kernel's integral over Euclidean space, at a bandwidth of 1."""
    log_sphere = math.log(2) + columns / 2 * math.log(math.pi) - math.lgamma(columns / 2)
    return log_sphere + _log_moment(kernel, columns - 1)


def standard_deviation(kernel: str, columns: int, norm: int = EUCLIDEAN) -> float:
    """Along one column, at a bandwidth of 1."""
    # One over the mean square of a coordinate of a random vector of length 1.
    divisor = {EUCLIDEAN: columns, MANHATTAN: columns * (columns + 1) / 2, CHEBYSHEV: 3 * columns / (columns + 2)}[norm]
    return math.sqrt(math.exp(_log_moment(kernel, columns + 1) - _log_moment(kernel, columns - 1)) / divisor)


def random_offsets(kernel: str, norm: int, shape: tuple[int, int], random: np.random.RandomState) -> np.ndarray:
    """Rows drawn from the "gaussian" or the "tophat" kernel, at a bandwidth of 1. Each is a direction and a length."""
    count, columns = shape
    if norm == EUCLIDEAN:
        directions, power = random.standard_normal(shape), 2.0
    elif norm == MANHATTAN:
        directions, power = random.laplace(size=shape), 1.0
    else:
        directions, power = random.uniform(-1, 1, shape), math.inf
    if kernel == "gaussian":
        lengths = np.sqrt(random.chisquare(columns, (count, 1)))
    else:
        lengths = random.uniform(size=(count, 1)) ** (1 / columns)
    return directions * (lengths / np.linalg.norm(directions, power, axis=1, keepdims=True))


def _log_moment(kernel: str, power: int) -> float:
    """The log of the integral of `r**power * kernel(r)` over positive r."""
    if kernel == "gaussian":
        return (power - 1) / 2 * math.log(2) + math.lgamma((power + 1) / 2)
    if kernel == "exponential":
        return math.lgamma(power + 1)
    if kernel == "cosine":
        # The series of sin(pi u / 2), integrated against (1 - u)**power. Its terms fall from the first.
        total, term = 0.0, math.pi / 2 / ((power + 1) * (power + 2))
        for step in range(3, 43, 2):
            total, term = total + term, -term * (math.pi / 2) ** 2 / ((power + step) * (power + step + 1))
        return math.log(total)
    taper = {"tophat": 1, "epanechnikov": 2 / (power + 3), "linear": 1 / (power + 2)}[kernel]
    return math.log(taper / (power + 1))

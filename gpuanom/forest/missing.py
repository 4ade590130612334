"""Scoring with a side for missing values at each split, as a forest from scikit-learn has.

The traversals know nothing of this. Each column is given to them in three copies, which differ only in what a missing
value becomes, and each split cuts the copy that sends a missing value its way.
"""

from collections.abc import Callable

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.forest.score_cpu import CpuScorer
from gpuanom.forest.score_cuda import GpuScorer
from gpuanom.forest.trees import Trees

# The last copy serves an infinite cut, which parts the missing values from all others, infinities included.
_LOWEST_IF_MISSING, _HIGHEST_IF_MISSING, _ONLY_WHETHER_MISSING = range(3)
_COPIES = 3


def median_goes_right(trees: Trees) -> np.ndarray:
    """The side that each split gives a missing value in a forest that was grown here, where it is scaled to 0."""
    return trees.cuts < 0


class RoutingScorer:
    def __init__(
        self,
        trees: Trees,
        scaling: np.ndarray,
        missing_goes_right: np.ndarray,
        device: Device,
        new_scorer: Callable[[Trees, np.ndarray], CpuScorer | GpuScorer],
    ) -> None:
        parts_missing = missing_goes_right & (trees.cuts == np.inf)
        copies = np.select(
            [parts_missing, missing_goes_right], [_ONLY_WHETHER_MISSING, _HIGHEST_IF_MISSING], _LOWEST_IF_MISSING
        )
        columns = (trees.columns + len(scaling) * copies[:, None]).astype(np.int32)
        routed = trees._replace(cuts=np.where(parts_missing, np.float32(0), trees.cuts), columns=columns)
        self._scorer, self._xp = new_scorer(routed, np.tile(scaling, (_COPIES, 1))), device.xp

    def score(self, X: Array) -> Array:
        return self._scorer.score(self._copies(X))

    def explain(self, X: Array) -> Array:
        return self._scorer.explain(self._copies(X)).reshape(len(X), _COPIES, X.shape[1]).sum(axis=1)

    def _copies(self, X: Array) -> Array:
        xp, infinity = self._xp, X.dtype.type(np.inf)
        missing = xp.isnan(X)
        copies = [xp.where(missing, *values) for values in ((-infinity, X), (infinity, X), (infinity, -infinity))]
        return xp.ascontiguousarray(xp.concatenate(copies, axis=1))

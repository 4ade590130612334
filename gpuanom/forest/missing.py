"""Scoring with a side for missing values at each split, as a forest from scikit-learn has.

The traversals know nothing of this. They are given each column twice: first with a missing value as the lowest of all,
and then as the highest. Each split cuts the copy that sends a missing value its way.
"""

from collections.abc import Callable

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.forest.score_cpu import CpuScorer
from gpuanom.forest.score_cuda import GpuScorer
from gpuanom.forest.trees import Trees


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
        columns = (trees.columns + len(scaling) * missing_goes_right[:, None]).astype(np.int32)
        self._scorer, self._xp = new_scorer(trees._replace(columns=columns), np.tile(scaling, (2, 1))), device.xp

    def score(self, X: Array) -> Array:
        return self._scorer.score(self._doubled(X))

    def explain(self, X: Array) -> Array:
        return self._scorer.explain(self._doubled(X)).reshape(len(X), 2, X.shape[1]).sum(axis=1)

    def _doubled(self, X: Array) -> Array:
        xp, missing = self._xp, self._xp.isnan(X)
        copies = [xp.where(missing, X.dtype.type(value), X) for value in (-np.inf, np.inf)]
        return xp.ascontiguousarray(xp.concatenate(copies, axis=1))

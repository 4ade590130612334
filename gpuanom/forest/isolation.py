"""Isolation Forest."""

from typing import Any, Self

from gpuanom.forest.base import Forest
from gpuanom.forest.sklearn_import import imported_state


class IsolationForest(Forest):
    """Scores a row by how few random axis-parallel cuts isolate it (Liu, Ting and Zhou, 2008).

    The anomaly score is ``2 ** (-mean path length / c(max_samples))``. A missing value counts as its column's median.

    Parameters
    ----------
    n_estimators : int, default=100
    max_samples : "auto", int or float, default="auto"
        Rows a tree: at most 256, a count, or a share of the rows.
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to call outliers. "auto" calls a score above 0.5 an outlier and saves
        a pass over the rows.
    max_features : int or float, default=1.0
        The count or share of the columns that each tree may cut.
    bootstrap : bool, default=False
        Whether a tree's rows are drawn with replacement.
    max_depth : int, optional
        At most 255. By default ``ceil(log2(max_samples))``.
    tail_guard : bool, default=False
        Whether a score keeps rising past the sampled range, so that a value a thousand times too large
        outranks one that is just outside.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to fit and score. The trees and the scores are the same on each.
    n_jobs : int, optional
        CPU threads; all cores by default.
    random_state : int or RandomState, optional
    warm_start : bool, default=False
        Whether `fit` keeps the trees it has and adds more, up to `n_estimators`.

    Attributes
    ----------
    max_samples_ : int
    offset_, device_, n_features_in_, feature_names_in_
        As on every detector.
    """

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_samples: str | float = "auto",
        contamination: str | float = "auto",
        max_features: float = 1.0,
        bootstrap: bool = False,
        max_depth: int | None = None,
        tail_guard: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        warm_start: bool = False,
    ) -> None:
        self._set_parameters(locals())

    @classmethod
    def from_sklearn(cls, model: Any, device: str = "auto") -> Self:
        """A forest with the trees and threshold of a fitted `sklearn.ensemble.IsolationForest`.

        Its scores are within 1e-6 of that forest's. It refuses rows with NaN.
        """
        return cls.from_state(imported_state(model), device)

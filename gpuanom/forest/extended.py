"""Extended Isolation Forest."""

from typing import ClassVar

import numpy as np

from gpuanom.detector.parameters import NONE, Constraints, one_of, whole_number
from gpuanom.errors import InputError
from gpuanom.forest.base import Forest
from gpuanom.forest.scaling import SCALE


class ExtendedIsolationForest(Forest):
    """An isolation forest whose cuts lie at random angles (Hariri, Carrasco Kind and Brunner, 2019).

    It has none of the axis-parallel bands and ghost clusters of `IsolationForest`.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees, at most 100,000.
    max_samples : "auto", int or float, default="auto"
        The number of rows sampled per tree, as a count or as a share of the rows. "auto" is at most 256.
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to flag, from 0 to 0.5. With 0, only rows stranger than all of them are flagged.
        "auto" flags scores above 0.5, and saves a pass over the rows.
    extension_level : int, optional
        A cut weighs this many columns and one more. 0 is axis-parallel, and the default is all columns.
    scale : {"range", "none"}, default="range"
        "range" divides each weight by its column's range in the node, so that units do not matter.
        "none" is the paper's rule, under which the column with the largest numbers decides.
    max_features : int or float, default=1.0
        The count or share of the columns that each tree may cut.
    bootstrap : bool, default=False
        Whether a tree's rows are drawn with replacement.
    max_depth : int, optional
        The depth of the trees, at most 255. The default is ``ceil(log2(max_samples))``.
    tail_guard : bool, default=False
        Whether a score keeps rising past the sampled range, so that a value a thousand times too large
        outranks one that is just outside.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to fit and score. The trees and the scores are the same on each.
    n_jobs : int, optional
        The number of CPU threads. The default is all cores.
    random_state : int or RandomState, optional
        The seed. The same seed gives the same forest.
    warm_start : bool, default=False
        Whether `fit` keeps the trees it has and adds more, up to `n_estimators`.

    Attributes
    ----------
    max_samples_ : int
        The number of rows that each tree was grown on.
    offset_ : float
        The opposite of the anomaly score above which a row is flagged.
    device_ : str
        Where the fit ran: "cpu" or "cuda".
    n_features_in_ : int
        The number of fitted columns.
    feature_names_in_ : ndarray of str
        The names of the fitted columns, if they had names.

    Examples
    --------
    >>> import numpy as np
    >>> from gpuanom import ExtendedIsolationForest
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> ExtendedIsolationForest(random_state=0).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    _constraints: ClassVar[Constraints] = Forest._constraints | {
        "extension_level": [NONE, whole_number(0)],
        "scale": [one_of("range", "none")],
    }

    extension_level: int | None
    scale: str

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_samples: str | float = "auto",
        contamination: str | float = "auto",
        extension_level: int | None = None,
        scale: str = "range",
        max_features: float = 1.0,
        bootstrap: bool = False,
        max_depth: int | None = None,
        tail_guard: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
    ) -> None:
        self._set_parameters(locals())

    def _terms(self, n_columns: int, pool_size: int) -> int:
        level = n_columns - 1 if self.extension_level is None else int(self.extension_level)
        if level >= n_columns:
            raise InputError(f"extension_level={level} must be below the number of columns, n_features={n_columns}.")
        terms = min(level + 1, pool_size)
        return terms if terms > 1 else 0

    def _units(self) -> np.ndarray:
        return 1 / self._scaling[:, SCALE] if self.scale == "none" else np.empty(0)

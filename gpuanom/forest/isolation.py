"""Isolation Forest."""

from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from gpuanom.core.model_file import State
from gpuanom.detector.parameters import BOOLEAN, Constraints, whole_number
from gpuanom.device import Device
from gpuanom.errors import InputError
from gpuanom.forest.base import Forest
from gpuanom.forest.sklearn_export import exported_forest
from gpuanom.forest.sklearn_import import SHARED_PARAMETERS, converted_offset, imported_state
from gpuanom.inputs import Rows

if TYPE_CHECKING:
    from sklearn import ensemble
    from sklearn.tree import ExtraTreeRegressor


class IsolationForest(Forest):
    """Scores a row by how few random axis-parallel cuts isolate it (Liu, Ting and Zhou, 2008).

    The anomaly score is ``2 ** (-mean path length / c(max_samples))``. A missing value counts as its column's median.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees, at most 100,000.
    max_samples : "auto", int or float, default="auto"
        The number of rows sampled per tree, as a count or as a share of the rows. "auto" is at most 256.
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to flag, from 0 to 0.5. With 0, only rows stranger than all of them are flagged.
        "auto" flags scores above 0.5, and saves a pass over the rows.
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
    verbose : int, default=0
        Accepted for compatibility with scikit-learn, and ignored.

    Attributes
    ----------
    max_samples_ : int
        The number of rows that each tree was grown on.
    estimators_ : list of sklearn.tree.ExtraTreeRegressor
        The trees of `to_sklearn`, converted on first use. Changing them does not change this forest.
    estimators_features_ : list of ndarray
        The columns that each of `estimators_` takes, which is all of them.
    estimators_samples_ : list of ndarray
        The positions of the rows that each tree was grown on. Model files and pickles do not keep them.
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
    >>> from gpuanom import IsolationForest
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> IsolationForest(random_state=0).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    _constraints: ClassVar[Constraints] = Forest._constraints | {"verbose": [whole_number(0), BOOLEAN]}

    _converted_trees: list["ExtraTreeRegressor"]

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
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self._set_parameters(locals())

    @classmethod
    def from_sklearn(cls, model: "ensemble.IsolationForest", device: str = "auto") -> Self:
        """Take over the trees and the threshold of a fitted scikit-learn forest.

        Parameters
        ----------
        model : sklearn.ensemble.IsolationForest
            The fitted forest. A subclass is refused.
        device : {"auto", "cpu", "cuda"}, default="auto"
            Where to score.

        Returns
        -------
        IsolationForest
            A fitted forest whose scores are within 1e-6 of those of `model`, on rows with NaN too.

        Examples
        --------
        >>> from sklearn import ensemble
        >>> from gpuanom import IsolationForest
        >>> theirs = ensemble.IsolationForest(random_state=0).fit([[0], [1], [2]] * 20 + [[30]])
        >>> IsolationForest.from_sklearn(theirs).predict([[1], [30]])
        array([ 1, -1])
        """
        return cls.from_state(imported_state(model), device)

    def to_sklearn(self) -> "ensemble.IsolationForest":
        """Convert this fitted forest to scikit-learn's, which converters such as skl2onnx take.

        A forest with a tail guard is refused, and so is one with a column whose values float32 cannot tell apart.

        Returns
        -------
        sklearn.ensemble.IsolationForest
            A fitted forest with the same trees and threshold. On rows rounded to float32, as scikit-learn rounds
            them, its scores are within 1e-6 of this forest's.

        Examples
        --------
        >>> from gpuanom import IsolationForest
        >>> forest = IsolationForest(random_state=0).fit([[0], [1], [2]] * 20 + [[30]])
        >>> forest.to_sklearn().predict([[1], [30]])
        array([ 1, -1])
        """
        self._require_fitted()
        labels = list(map(repr, getattr(self, "feature_names_in_", range(self.n_features_in_))))
        sides = self._missing_goes_right()
        model = exported_forest(self._trees, self._scaling, sides, self.max_samples_, self._depth_limit(), labels)
        parameters = self.saved_parameters()
        model.set_params(**{name: parameters[name] for name in SHARED_PARAMETERS}, random_state=self.random_state)
        model.offset_ = converted_offset(self.offset_, self.max_samples_)
        if hasattr(self, "feature_names_in_"):
            model.feature_names_in_ = self.feature_names_in_.copy()
        return model

    @property
    def estimators_(self) -> list["ExtraTreeRegressor"]:
        """The trees of `to_sklearn`, converted on first use."""
        self._require_fitted()
        if (done := len(self._converted_trees)) < len(self._trees.roots):
            try:
                self._converted_trees = self._converted_trees + self.to_sklearn().estimators_[done:]
            except InputError as error:
                raise AttributeError(f"This forest has no estimators_. {error}") from error
        return self._converted_trees

    @property
    def estimators_features_(self) -> list[np.ndarray]:
        """The columns that each of `estimators_` takes. Those trees number the columns as `X` does."""
        self._require_fitted()
        return [np.arange(self.n_features_in_) for _ in self._trees.roots]

    @property
    def estimators_samples_(self) -> list[np.ndarray]:
        """The positions of the rows that each tree was grown on, drawn again from the seed."""
        self._require_fitted()
        if not self._draws or self._draws[0].first:
            raise AttributeError("A forest that was loaded, unpickled or converted has no estimators_samples_.")
        return [positions for draw in self._draws for positions in self._tree_rows(draw)]

    def __dir__(self) -> list[str]:
        """Leaves out what is computed on use, since scikit-learn reads every listed attribute to display a model."""
        return [name for name in object.__dir__(self) if not name.startswith("estimators_")]

    def _fit(self, rows: Rows, device: Device, weights: np.ndarray | None) -> None:
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            self._converted_trees = []
        super()._fit(rows, device, weights)

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._converted_trees = []

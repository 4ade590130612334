"""What the two forests share: sampling, fitting, scoring and saving."""

import math
import warnings
from numbers import Integral
from typing import ClassVar, NamedTuple, Self

import numpy as np
from sklearn.utils import Tags, check_random_state

from gpuanom.core.fences import FENCE_SAMPLE_ROWS
from gpuanom.core.model_file import State
from gpuanom.core.sampling import Population, keys
from gpuanom.core.typing import Array, Data
from gpuanom.detector.base import Detector
from gpuanom.detector.parameters import (
    BOOLEAN,
    NONE,
    RANDOM_STATE,
    Constraints,
    check_product,
    number,
    one_of,
    whole_number,
)
from gpuanom.device import CPU, Device, Gpu
from gpuanom.errors import InputError
from gpuanom.forest.grow import _gpu_grower, grow
from gpuanom.forest.missing import RoutingScorer, median_goes_right
from gpuanom.forest.scaling import CENTER_SAMPLE_ROWS, fit_scaling, scale_rows
from gpuanom.forest.score_cpu import CpuScorer
from gpuanom.forest.score_cuda import GpuScorer
from gpuanom.forest.trees import MAX_DEPTH, Trees, concatenate, paths_of, restore_trees
from gpuanom.inputs import Rows

# The independent random sequences that one seed gives.
_ROWS, _COLUMNS, _CUTS, _CENTERS, _FENCES = range(5)

_MOST_TREES = 100_000
# Limits on the trees times their rows or columns, and on that times the columns that one cut weighs.
_MOST_SAMPLED, _MOST_WEIGHTS = 500_000_000, 10_000_000_000
_FEWEST_USEFUL_ROWS = 3  # trees on fewer rows give every row the score 0.5

_COUNT_OR_SHARE = [whole_number(1), number("a share above 0 and up to 1.0", lambda share: 0 < share <= 1)]


class _Draw(NamedTuple):
    """How one call of `fit` sampled rows for its trees."""

    population: Population
    first: int
    trees: int
    bootstrap: bool


class Forest(Detector):
    """A detector whose model is a set of random trees."""

    n_estimators: int
    max_samples: str | float
    max_features: float
    bootstrap: bool
    max_depth: int | None
    tail_guard: bool
    random_state: int | np.random.RandomState | None
    warm_start: bool

    _constraints: ClassVar[Constraints] = Detector._constraints | {
        "n_estimators": [whole_number(1, _MOST_TREES)],
        "max_samples": [one_of("auto"), *_COUNT_OR_SHARE],
        "max_features": _COUNT_OR_SHARE,
        "bootstrap": [BOOLEAN],
        "max_depth": [NONE, whole_number(1, MAX_DEPTH)],
        "tail_guard": [BOOLEAN],
        "random_state": [NONE, whole_number(0, 2**32 - 1), RANDOM_STATE],
        "warm_start": [BOOLEAN],
    }

    def fit(self, X: Data, y: None = None, sample_weight: Data | None = None) -> Self:
        """Grow the trees on samples of the rows of `X`. If the fit fails, an earlier one is left whole.

        Parameters
        ----------
        X : array, frame, tensor or Dask collection of shape (n_samples, n_features)
            The rows to learn from. A missing value counts as its column's median.
        y : None
            Ignored, as in scikit-learn.
        sample_weight : array of shape (n_samples,), optional
            A weight counts as that many repeats of its row.

        Returns
        -------
        self
            The fitted forest.

        Examples
        --------
        >>> from gpuanom import IsolationForest
        >>> IsolationForest().fit([[0], [1], [9]], sample_weight=[20, 20, 1]).max_samples_
        41
        """
        return self._fit_weighted(X, sample_weight)

    def _fitting_device(self, rows: Rows) -> Device:
        # The sample is small: the CPU has grown its trees before a GPU would have loaded its kernel.
        device = CPU if self.device == "auto" else self.device_for(rows)
        return device if device is CPU or _gpu_grower() else CPU

    def _terms(self, n_columns: int, pool_size: int) -> int:
        """The number of columns that a cut weighs, or 0 for axis-parallel cuts."""
        return 0

    def _units(self) -> np.ndarray:
        """See `Rules.units`."""
        return np.empty(0)

    def _fit(self, rows: Rows, device: Device, weights: np.ndarray | None) -> None:
        population = Population(len(rows), weights)
        earlier = [self._trees] if self.warm_start and self.__sklearn_is_fitted__() else []
        first = len(self._trees.roots) if earlier else 0
        if earlier and not self._needs_more_trees(population):
            return
        if not earlier:
            self._seed = int(check_random_state(self.random_state).randint(2**63 - 1, dtype=np.int64))
            self.max_samples_ = self._sample_size(population.size)
            self._draws: list[_Draw] = []
            self._is_from_sklearn = False
            self._imported_sides: np.ndarray | None = None
        width, count = rows.shape[1], self.n_estimators - first
        pool_size = self._pool_size(width)
        terms = self._terms(width, pool_size)
        self._check_size(pool_size, terms)
        self._draws = [*self._draws, _Draw(population, first, count, self.bootstrap)]
        wanted = [self._tree_rows(self._draws[-1])]
        if not earlier:
            wanted.append(population.sample(keys(self._seed, _CENTERS, 0, 1), CENTER_SAMPLE_ROWS))
        if not earlier and self.tail_guard:
            wanted.append(population.sample(keys(self._seed, _FENCES, 0, 1), FENCE_SAMPLE_ROWS))
        sample, members, profiles = _take(rows, wanted)
        if not earlier:
            self._scaling = fit_scaling(profiles[0], sample, profiles[1] if self.tail_guard else None)
        pools = np.sort(Population(width).sample(keys(self._seed, _COLUMNS, first, count), pool_size))
        cut_keys, depth = keys(self._seed, _CUTS, first, count), self._depth_limit()
        trees = grow(scale_rows(sample, self._scaling), members, pools, cut_keys, depth, terms, self._units(), device)
        if earlier and (trees.columns.shape[1], terms) != (earlier[0].columns.shape[1], earlier[0].weights.shape[1]):
            raise InputError(
                "With warm_start=True, extension_level and max_features must not change the number of columns per cut."
            )
        self._trees: Trees = concatenate([*earlier, trees]) if earlier else trees

    def _tree_rows(self, draw: _Draw) -> np.ndarray:
        """The positions of the rows that each of these trees grows on."""
        tree_keys = keys(self._seed, _ROWS, draw.first, draw.trees)
        return draw.population.sample(tree_keys, self.max_samples_, draw.bootstrap)

    def _depth_limit(self) -> int:
        return int(self.max_depth or math.ceil(math.log2(max(self.max_samples_, 2))))

    def _check_size(self, pool_size: int, terms: int) -> None:
        trees, size = int(self.n_estimators), self.max_samples_
        check_product(_MOST_SAMPLED, "Lower `n_estimators` or `max_samples`.", trees=trees, rows_per_tree=size)
        check_product(_MOST_SAMPLED, "Lower `n_estimators` or `max_features`.", trees=trees, columns_per_tree=pool_size)
        advice = "Lower `n_estimators`, `max_samples` or `extension_level`."
        check_product(_MOST_WEIGHTS, advice, trees=trees, rows_per_tree=size, columns_per_cut=terms)

    def _needs_more_trees(self, population: Population) -> bool:
        grown = len(self._trees.roots)
        if self.n_estimators < grown:
            raise InputError(f"n_estimators={self.n_estimators} is below the {grown} trees that warm_start keeps.")
        if self.n_estimators == grown:
            warnings.warn("Warm-start fitting without increasing n_estimators does not fit new trees.", stacklevel=5)
            return False
        if self._sample_size(population.size) != self.max_samples_:
            raise InputError(f"With warm_start=True, max_samples must stay at {self.max_samples_} rows per tree.")
        return True

    def _sample_size(self, n_rows: int) -> int:
        if isinstance(self.max_samples, str):
            return min(256, n_rows)
        is_count = isinstance(self.max_samples, Integral)
        size = int(self.max_samples) if is_count else max(1, int(self.max_samples * n_rows))
        if size > n_rows:
            message = f"max_samples={size} is more than the {n_rows} rows, so max_samples will be set to n_samples"
            warnings.warn(f"{message} for estimation.", stacklevel=5)
        if size < _FEWEST_USEFUL_ROWS <= n_rows:
            message = (
                f"max_samples={self.max_samples} gives each tree {size} of the {n_rows:,} rows, and such trees score "
                f"every row 0.5. Give each at least {_FEWEST_USEFUL_ROWS} rows, or use 'auto'."
            )
            if not is_count or size == 1:
                raise InputError(message)
            warnings.warn(message, stacklevel=5)
        return min(size, n_rows)

    def _pool_size(self, n_columns: int) -> int:
        if not isinstance(self.max_features, Integral):
            return max(1, int(self.max_features * n_columns))
        if self.max_features > n_columns:
            raise InputError(f"max_features={self.max_features} is above the {n_columns} columns of X.")
        return int(self.max_features)

    def _scorer(self, X: Array, device: Device) -> CpuScorer | GpuScorer | RoutingScorer:
        def new_scorer(trees: Trees, scaling: np.ndarray) -> CpuScorer | GpuScorer:
            forest = trees, paths_of(trees, self.max_samples_), scaling
            return GpuScorer(*forest, device) if isinstance(device, Gpu) else CpuScorer(*forest)

        if not (self._is_from_sklearn and device.xp.isnan(X).any()):
            return self._cached(device, "scorer", lambda: new_scorer(self._trees, self._scaling))
        forest = self._trees, self._scaling, self._missing_goes_right()
        return self._cached(device, "routing scorer", lambda: RoutingScorer(*forest, device, new_scorer))

    def _missing_goes_right(self) -> np.ndarray:
        """For each split. Trees that `warm_start` added to those from scikit-learn follow the usual rule."""
        if self._is_from_sklearn and self._imported_sides is None:
            raise InputError(
                "This forest was converted by gpuanom 0.1, which did not keep where scikit-learn sends NaN. "
                "Convert it again with from_sklearn, or fill in the missing values."
            )
        sides = median_goes_right(self._trees)
        if self._imported_sides is not None:
            sides[: len(self._imported_sides)] = self._imported_sides
        return sides

    def _score(self, X: Array, device: Device) -> Array:
        return self._scorer(X, device).score(X)

    def _explain(self, X: Array, device: Device) -> Array:
        return self._scorer(X, device).explain(X)

    def _auto_threshold(self) -> float:
        return 0.5

    def core_seconds(self, n_rows: int, n_columns: int) -> float:
        return n_rows * 1e-9 * (n_columns + self.n_estimators * (1 + self._terms(n_columns, n_columns)))

    def _state(self) -> State:
        values = {"seed": self._seed, "sample_size": self.max_samples_, "refuses_missing": self._is_from_sklearn}
        sides = {} if self._imported_sides is None else {"missing_goes_right": self._imported_sides.astype("u1")}
        return State(self._trees._asdict() | {"scaling": self._scaling} | sides, values)

    def _restore(self, state: State) -> None:
        self._trees, self._draws = restore_trees(state, self.n_features_in_), []
        self._scaling = state.array("scaling", "f8", (self.n_features_in_, 4))
        self._seed, self.max_samples_ = int(state.values["seed"]), int(state.values["sample_size"])
        self._is_from_sklearn, self._imported_sides = bool(state.values["refuses_missing"]), None
        if "missing_goes_right" in state.arrays:
            self._imported_sides = state.array("missing_goes_right", "u1", (None,)) != 0
            fits = len(self._imported_sides) <= len(self._trees.cuts) and not self._trees.is_oblique
            state.require(fits and self._is_from_sklearn, "sides for missing values")
        state.require(np.isfinite(self._scaling).all() and 0 < self.max_samples_ < 2**31, "scaling or sample size")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _take(rows: Rows, wanted: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Read all samples at once. Returns the trees' rows, each tree's indices into them, and the other samples."""
    for_trees, *others = wanted
    if for_trees.size >= len(rows):
        sample = rows.take(np.arange(len(rows)))
        members = np.sort(for_trees.astype(np.int32))  # sorted rows prefetch well
        return sample, members, [sample[positions[0]] for positions in others]
    taken = rows.take(np.concatenate([positions.ravel() for positions in wanted]))
    sample, *profiles = np.split(taken, np.cumsum([positions.size for positions in wanted[:-1]], dtype=int))
    return sample, np.arange(for_trees.size, dtype=np.int32).reshape(for_trees.shape), profiles

"""What the two forests share: sampling, fitting, scoring and saving."""

import math
import warnings
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval, RealNotInt, StrOptions

from gpuanom.core.fences import FENCE_SAMPLE_ROWS
from gpuanom.core.model_file import State
from gpuanom.core.sampling import Population, keys
from gpuanom.core.typing import Array
from gpuanom.detector.base import Detector
from gpuanom.device import CPU, Device, Gpu
from gpuanom.errors import InputError
from gpuanom.forest.grow import grow
from gpuanom.forest.scaling import CENTER_SAMPLE_ROWS, GUARD_SCALE, fit_scaling, scale_rows
from gpuanom.forest.score_cpu import CpuScorer
from gpuanom.forest.score_cuda import GpuScorer
from gpuanom.forest.trees import MAX_DEPTH, Trees, concatenate, paths_of, restore_trees
from gpuanom.inputs import Rows

# A seed's independent sequences.
_ROWS, _COLUMNS, _CUTS, _CENTERS, _FENCES = range(5)

_COUNT_OR_SHARE = [Interval(Integral, 1, 2**31 - 1, closed="both"), Interval(RealNotInt, 0, 1, closed="right")]


class Forest(Detector):
    n_estimators: int
    max_samples: str | float
    max_features: float
    bootstrap: bool
    max_depth: int | None
    tail_guard: bool
    random_state: Any
    warm_start: bool

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = Detector._parameter_constraints | {
        "n_estimators": [Interval(Integral, 1, None, closed="left")],
        "max_samples": [StrOptions({"auto"}), *_COUNT_OR_SHARE],
        "max_features": _COUNT_OR_SHARE,
        "bootstrap": ["boolean"],
        "max_depth": [None, Interval(Integral, 1, MAX_DEPTH, closed="both")],
        "tail_guard": ["boolean"],
        "random_state": ["random_state"],
        "warm_start": ["boolean"],
    }

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Grow the trees on samples of `X`. A weight counts as that many repeats of its row. `y` is ignored."""
        return self._fit_weighted(X, sample_weight)

    def _terms(self, n_columns: int, pool_size: int) -> int:
        """How many columns a cut weighs; 0 for axis-parallel cuts."""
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
            self._refuses_missing = False
        width, count = rows.shape[1], self.n_estimators - first
        pool_size = self._pool_size(width)
        terms = self._terms(width, pool_size)
        wanted = [population.sample(keys(self._seed, _ROWS, first, count), self.max_samples_, self.bootstrap)]
        if not earlier:
            wanted.append(population.sample(keys(self._seed, _CENTERS, 0, 1), CENTER_SAMPLE_ROWS))
        if not earlier and self.tail_guard:
            wanted.append(population.sample(keys(self._seed, _FENCES, 0, 1), FENCE_SAMPLE_ROWS))
        sample, members, profiles = _take(rows, wanted)
        if not earlier:
            self._scaling = fit_scaling(profiles[0], sample, profiles[1] if self.tail_guard else None)
            self._scaling[:, GUARD_SCALE] *= 2  # the guard starts at the fence, and the table has it at twice that
        pools = np.sort(Population(width).sample(keys(self._seed, _COLUMNS, first, count), pool_size))
        depth = int(self.max_depth or math.ceil(math.log2(max(self.max_samples_, 2))))
        # The sample is small and already here: the host is done with it before a GPU has loaded its kernel.
        grower = CPU if self.device == "auto" else device
        cut_keys = keys(self._seed, _CUTS, first, count)
        trees = grow(scale_rows(sample, self._scaling), members, pools, cut_keys, depth, terms, self._units(), grower)
        if earlier and (trees.columns.shape[1], terms) != (earlier[0].columns.shape[1], earlier[0].weights.shape[1]):
            raise InputError("With warm_start=True, extension_level and max_features must keep a cut's column count.")
        self._trees: Trees = concatenate([*earlier, trees]) if earlier else trees

    def _needs_more_trees(self, population: Population) -> bool:
        grown = len(self._trees.roots)
        if self.n_estimators < grown:
            raise InputError(f"n_estimators={self.n_estimators} is below the {grown} trees that warm_start keeps.")
        if self.n_estimators == grown:
            warnings.warn("Warm-start fitting without increasing n_estimators does not fit new trees.", stacklevel=5)
            return False
        if self._sample_size(population.size) != self.max_samples_:
            raise InputError(f"With warm_start=True, max_samples must stay at {self.max_samples_} rows a tree.")
        return True

    def _sample_size(self, n_rows: int) -> int:
        if isinstance(self.max_samples, str):
            return min(256, n_rows)
        if not isinstance(self.max_samples, Integral):
            return max(1, int(self.max_samples * n_rows))
        if self.max_samples > n_rows:
            warnings.warn(f"max_samples={self.max_samples} is above the {n_rows} rows; using all.", stacklevel=5)
        return min(int(self.max_samples), n_rows)

    def _pool_size(self, n_columns: int) -> int:
        if not isinstance(self.max_features, Integral):
            return max(1, int(self.max_features * n_columns))
        if self.max_features > n_columns:
            raise InputError(f"max_features={self.max_features} is above the {n_columns} columns of X.")
        return int(self.max_features)

    def _scorer(self, X: Array, device: Device) -> CpuScorer | GpuScorer:
        if self._refuses_missing and device.xp.isnan(X).any():
            raise InputError("X contains NaN, which a forest from from_sklearn cannot route as scikit-learn does.")

        def build() -> CpuScorer | GpuScorer:
            forest = self._trees, paths_of(self._trees, self.max_samples_), self._scaling
            return GpuScorer(*forest, device) if isinstance(device, Gpu) else CpuScorer(*forest)

        return self._cached(device, "scorer", build)

    def _score(self, X: Array, device: Device) -> Array:
        return self._scorer(X, device).score(X)

    def _explain(self, X: Array, device: Device) -> Array:
        return self._scorer(X, device).explain(X)

    def _auto_threshold(self) -> float:
        return 0.5

    def core_seconds(self, n_rows: int, n_columns: int) -> float:
        return n_rows * 1e-9 * (n_columns + self.n_estimators * (1 + self._terms(n_columns, n_columns)))

    def _state(self) -> State:
        values = {"seed": self._seed, "sample_size": self.max_samples_, "refuses_missing": self._refuses_missing}
        return State(self._trees._asdict() | {"scaling": self._scaling}, values)

    def _restore(self, state: State) -> None:
        self._trees = restore_trees(state, self.n_features_in_)
        self._scaling = state.array("scaling", "f8", (self.n_features_in_, 4))
        self._seed, self.max_samples_ = int(state.values["seed"]), int(state.values["sample_size"])
        self._refuses_missing = bool(state.values["refuses_missing"])
        state.require(np.isfinite(self._scaling).all() and 0 < self.max_samples_ < 2**31, "scaling or sample size")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _take(rows: Rows, wanted: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """In one read: the trees' rows, each tree's indices into them, and the further samples' rows."""
    for_trees, *others = wanted
    if for_trees.size >= len(rows):
        sample = rows.take(np.arange(len(rows)))
        return sample, for_trees.astype(np.int32), [sample[positions[0]] for positions in others]
    taken = rows.take(np.concatenate([positions.ravel() for positions in wanted]))
    sample, *profiles = np.split(taken, np.cumsum([positions.size for positions in wanted[:-1]], dtype=int))
    return sample, np.arange(for_trees.size, dtype=np.int32).reshape(for_trees.shape), profiles

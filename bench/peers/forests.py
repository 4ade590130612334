"""Other isolation forests, on data in memory."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import joblib
import numpy as np
from sklearn.ensemble import IsolationForest

from bench.case import Rival, Scratch, Workload
from bench.data import in_container, rows_of, training_rows
from gpuanom.core.threads import core_count
from gpuanom.evaluation.timing import Run, finite_scores, measure, require, require_planted_found

Scorer = Callable[[Any], Any]  # rows to anomaly scores

_FEWEST_ROWS_FOR_THREADS, _TUNING_ROWS, _CHECKED_ROWS = 10_000, 2_000_000, 2000


def _size(work: Workload) -> tuple[int, int]:
    return work.param("n_estimators", 100), work.param("max_samples", 256)


def sklearn_forest(work: Workload, X: np.ndarray) -> IsolationForest:
    trees, samples = _size(work)
    return IsolationForest(n_estimators=trees, max_samples=min(samples, len(X)), random_state=0).fit(X)


def threaded(score: Scorer, X: Any) -> Any:
    """scikit-learn scores on one core unless told otherwise, which is quicker only for a few rows."""
    with joblib.parallel_config("threading", n_jobs=core_count() if len(X) >= _FEWEST_ROWS_FOR_THREADS else 1):
        return score(X)


def _sklearn(work: Workload, X: np.ndarray) -> Scorer:
    forest = sklearn_forest(work, X)
    return lambda rows: -threaded(forest.score_samples, rows)


def _pyod(work: Workload, X: np.ndarray) -> Scorer:
    from pyod.models.iforest import IForest

    return partial(threaded, IForest(*_size(work), random_state=0).fit(X).decision_function)


def _coniferest(work: Workload, X: np.ndarray) -> Scorer:
    from coniferest.isoforest import IsolationForest as Coniferest

    forest = Coniferest(*_size(work), n_jobs=core_count(), random_seed=0).fit(X)
    return lambda rows: -forest.score_samples(rows)


def _isotree(work: Workload, X: np.ndarray) -> Scorer:
    from isotree import IsolationForest as Isotree

    trees, samples = _size(work)
    terms = work.param("extension_level", work.columns - 1) + 1 if work.detector == "eif" else 1
    missing = "impute" if work.dtype == "nulls" else "fail"
    settings = {"ndim": terms, "missing_action": missing, "coefs": "normal", "nthreads": core_count()}
    return Isotree(sample_size=min(samples, len(X)), ntrees=trees, **settings).fit(X).predict


def _plain_array(X: Any, work: Workload) -> np.ndarray:
    """The conversion is part of what a peer's user pays for."""
    X = np.asarray(X)
    return X.astype("f4") if work.dtype == "i4" else X


def _on_cpu(fit: Callable[[Workload, np.ndarray], Scorer], work: Workload, scratch: Scratch) -> Run:
    training = _plain_array(training_rows(work), work)
    head = training[:_CHECKED_ROWS]

    def check_model(score: Scorer) -> None:
        require_planted_found(score(head), len(head))

    def check_scores(result: Any) -> None:
        check_model(score)
        last = finite_scores(result, work.rows)[-100:]
        require(np.allclose(last, score(_plain_array(rows_of(work)[-100:], work))), "scores depend on the batch")

    if work.operation == "fit":
        return Run(lambda: fit(work, training), check_model, work.rows)
    score, X = fit(work, training), in_container(rows_of(work), work.interface)
    return Run(lambda: score(_plain_array(X, work)), check_scores, work.rows)


def tuned_nvforest(forest: IsolationForest, sample: np.ndarray) -> tuple[Scorer, dict[str, Any]]:
    """The fastest of twelve settings on `sample`. Takes host or device rows, and gives scores on the device."""
    import cupy
    import nvforest

    def score(layout: str, chunk: int, X: Any) -> Any:
        return models[layout].predict(cupy.ascontiguousarray(cupy.asarray(X), "f4"), chunk_size=chunk)

    def check(result: Any) -> None:
        """A quarter will do, since the libraries may send missing values different ways."""
        error = np.abs(np.abs(finite_scores(result[: len(expected)], len(expected))) - expected)
        require(np.quantile(error, 0.25) < 1e-3, "nvForest's scores are not scikit-learn's")

    def seconds(setting: tuple[str, int]) -> float:
        return measure(Run(partial(score, *setting, rows), check, len(rows)), True, 2, 0.1)["seconds"]

    layouts = ("depth_first", "breadth_first", "layered")
    models = {
        name: nvforest.load_from_sklearn(forest, device="gpu", layout=name, precision="single") for name in layouts
    }
    rows = cupy.ascontiguousarray(cupy.asarray(sample[:_TUNING_ROWS]), "f4")
    expected = -forest.score_samples(sample[:256])
    layout, chunk = min(product(layouts, (4, 8, 16, 32)), key=seconds)
    return partial(score, layout, chunk), {"layout": layout, "chunk_size": chunk}


def _nvforest(work: Workload, scratch: Scratch) -> Run:
    score, settings = tuned_nvforest(sklearn_forest(work, training_rows(work)), rows_of(work))
    X = in_container(rows_of(work), work.interface)

    def check(result: Any) -> None:
        scores = np.abs(finite_scores(result, work.rows))
        if work.rows >= 1000:  # fewer were compared with scikit-learn's while tuning
            require_planted_found(scores, work.rows)

    call = (lambda: score(X)) if work.interface == "cupy" else (lambda: score(np.asarray(X)).get())
    return Run(call, check, work.rows, details=lambda result: {"settings": settings})


def _pinned_copy(work: Workload, scratch: Scratch) -> Run:
    import cupy
    import cupyx

    rows = rows_of(work)
    pinned, copy = cupyx.empty_pinned(rows.shape, rows.dtype), cupy.empty(rows.shape, rows.dtype)
    pinned[:] = rows

    def check(result: None) -> None:
        require(np.array_equal(copy[-100:].get(), rows[-100:], equal_nan=True), "the copy differs")

    return Run(lambda: copy.set(pinned), check, work.rows)


_SLOW_ROWS = 250_000 * core_count()

SKLEARN = Rival("scikit-learn", partial(_on_cpu, _sklearn), needs=("sklearn",), most_rows=_SLOW_ROWS)
PYOD = Rival("PyOD", partial(_on_cpu, _pyod), needs=("pyod",), most_rows=_SLOW_ROWS)
CONIFEREST = Rival("coniferest", partial(_on_cpu, _coniferest), needs=("coniferest",), most_rows=_SLOW_ROWS)
ISOTREE = Rival("isotree", partial(_on_cpu, _isotree), needs=("isotree",), most_rows=_SLOW_ROWS // 10)
NVFOREST = Rival("nvForest", _nvforest, needs=("nvforest",))
PINNED_COPY = Rival("copy to the device", _pinned_copy, target=None, most_rows=2_000_000)

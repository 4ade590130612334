"""gpuanom's estimators on data in memory."""

import copy
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

import gpuanom
from bench.case import FORESTS, Scratch, Workload
from bench.data import in_container, rows_of, spread_picks, training_rows
from bench.oracles import BANDWIDTH, MIN_CLUSTER_SIZE, require_exact
from gpuanom.device import to_host
from gpuanom.evaluation.timing import Run, finite_scores, require, require_planted_found
from gpuanom.model.catalog import detector_class

_SETTINGS = {"kde": {"bandwidth": BANDWIDTH}, "glosh": {"min_cluster_size": MIN_CLUSTER_SIZE}}
_SMALL_ROWS = 2000


def new_detector(work: Workload) -> Any:
    mode = {"random_state": 0} if work.detector in FORESTS else {"novelty": work.operation != "fit"}
    settings = mode | _SETTINGS.get(work.detector, {}) | dict(work.params)
    return detector_class(work.detector)(device=work.device, **settings)


def fitted_detector(work: Workload) -> Any:
    return new_detector(work).fit(in_container(training_rows(work), work.interface))


def _cpu_scores(model: Any, X: np.ndarray) -> np.ndarray:
    plain = copy.copy(model).set_params(device="cpu")
    return plain.anomaly_score(in_container(X, "pandas" if hasattr(model, "feature_names_in_") else "numpy"))


def _require_sound_forest(work: Workload, model: Any) -> None:
    head = training_rows(work)[:_SMALL_ROWS]
    require_planted_found(_cpu_scores(model, head), len(head))


def check_score_samples(work: Workload, model: Any, result: Any) -> None:
    scores = -finite_scores(result, work.rows)
    if work.detector not in FORESTS:
        require_exact(work, scores, work.rows)
        return
    _require_sound_forest(work, model)
    picks = spread_picks(work.rows, _SMALL_ROWS)
    error = np.abs(scores[picks] - _cpu_scores(model, rows_of(work)[picks])).max()
    require(error < 0.01, f"scores differ by {error:.2g} from those of the same rows in a small batch on the CPU")


def _require_same_clusters(work: Workload, model: Any) -> None:
    head = rows_of(work)[:_SMALL_ROWS]
    # scikit-learn counts a row among its own min_samples.
    expected = HDBSCAN(MIN_CLUSTER_SIZE, min_samples=MIN_CLUSTER_SIZE + 1, copy=True).fit(head.astype("f8")).labels_
    agreement = adjusted_rand_score(expected, clone(model).fit(head).labels_)
    require(agreement >= 0.9, f"adjusted Rand index {agreement:.2f} with scikit-learn's HDBSCAN")


def fit(work: Workload, scratch: Scratch) -> Run:
    """A neighbour detector's fit includes the fitted rows' scores."""

    def check(model: Any) -> None:
        if work.detector in FORESTS:
            _require_sound_forest(work, model)
        else:
            require_exact(work, model.training_scores_, work.rows)
        if work.detector == "glosh" and work.data != "uniform":
            _require_same_clusters(work, model)

    X = in_container(rows_of(work), work.interface)
    return Run(lambda: new_detector(work).fit(X), check, work.rows)


def score(work: Workload, scratch: Scratch) -> Run:
    model, X = fitted_detector(work), in_container(rows_of(work), work.interface)
    return Run(lambda: model.score_samples(X), lambda result: check_score_samples(work, model, result), work.rows)


def explain(work: Workload, scratch: Scratch) -> Run:
    model, rows = fitted_detector(work), rows_of(work).copy()
    picks = np.arange(1, work.rows, 100)
    spoiled = np.arange(len(picks)) % work.columns
    rows[picks, spoiled] = 40

    def check(result: Any) -> None:
        parts = finite_scores(result, rows.size).reshape(rows.shape)
        share = (parts[picks].argmax(axis=1) == spoiled).mean()
        require(share >= 0.8, f"the spoiled column comes first in only {share:.0%} of rows")

    X = in_container(rows, work.interface)
    return Run(lambda: model.explain(X), check, work.rows)


def model_file(work: Workload, scratch: Scratch) -> Run:
    """Save or load."""
    model, path, head = fitted_detector(work), scratch.folder / "model.safetensors", rows_of(work)[:_SMALL_ROWS]
    path.unlink(missing_ok=True)

    def check(loaded: Any) -> None:
        scores = (loaded or gpuanom.load(path, work.device)).anomaly_score(head)
        require(np.allclose(scores, to_host(model.anomaly_score(head))), "the loaded model gives other scores")

    def size(result: Any) -> dict[str, Any]:
        return {"file_bytes": path.stat().st_size}

    if work.operation == "save":
        return Run(lambda: model.save(path), check, work.rows, details=size)
    model.save(path)
    return Run(lambda: gpuanom.load(path, work.device), check, work.rows, details=size)

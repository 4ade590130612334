"""Independent float64 answers for a few rows, and the checks that use them."""

from typing import Any

import numpy as np
from scipy.special import logsumexp
from scipy.stats import spearmanr
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.neighbors import NearestNeighbors

from bench.case import Workload
from bench.data import rows_of, spread_picks, training_rows
from gpuanom.evaluation.timing import finite_scores, require

NEIGHBORS, BANDWIDTH, MIN_CLUSTER_SIZE = 20, 0.5, 20
# A row's factor takes about k squared searches.
_ROWS_CHECKED = {"knn": 32, "lof": 3, "kde": 16, "glosh": 128}
_LEAST_GLOSH_CORRELATION, _LEAST_PEER_CORRELATION = 0.5, 0.2


def neighbors_of(work: Workload) -> int:
    return work.param("n_neighbors", NEIGHBORS)


class Oracle:
    """Exhaustive search of a workload's fitted rows. Under "fit" a row is left out of its own neighbourhood."""

    def __init__(self, work: Workload) -> None:
        self.fitted, self.k = training_rows(work).astype("f8"), neighbors_of(work)
        self.leaves_out = work.operation == "fit"
        self.search = NearestNeighbors(algorithm="brute").fit(self.fitted)

    def nearest(self, queries: np.ndarray, leave_out: bool) -> tuple[np.ndarray, np.ndarray]:
        distances, rows = self.search.kneighbors(queries, self.k + leave_out)
        return distances[:, int(leave_out) :], rows[:, int(leave_out) :]

    def knn(self, queries: np.ndarray) -> np.ndarray:
        return self.nearest(queries, self.leaves_out)[0].mean(axis=1)

    def lof(self, queries: np.ndarray) -> np.ndarray:
        reach, rows = self._mean_reach(queries, self.leaves_out)
        theirs = self._mean_reach(self.fitted[rows.ravel()], True)[0].reshape(rows.shape)
        return reach * (1 / theirs).mean(axis=1)

    def kde(self, queries: np.ndarray) -> np.ndarray:
        exponents = euclidean_distances(queries, self.fitted, squared=True) / (-2 * BANDWIDTH**2)
        if self.leaves_out:
            exponents[np.arange(len(queries)), exponents.argmax(axis=1)] = -np.inf
        return log_kernel_mass(len(self.fitted) - self.leaves_out, queries.shape[1]) - logsumexp(exponents, axis=1)

    def sparseness(self, queries: np.ndarray) -> np.ndarray:
        """The core distance; in many columns, where it differs more between clusters than within, a relative one."""
        distances, rows = self.nearest(queries, self.leaves_out)
        return distances[:, -1] / (1 if queries.shape[1] <= 4 else self._k_distances(rows).min(axis=1))

    def _k_distances(self, rows: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(rows, return_inverse=True)
        return self.nearest(self.fitted[distinct], True)[0][:, -1][places].reshape(rows.shape)

    def _mean_reach(self, queries: np.ndarray, leave_out: bool) -> tuple[np.ndarray, np.ndarray]:
        distances, rows = self.nearest(queries, leave_out)
        return np.maximum(distances, self._k_distances(rows)).mean(axis=1), rows


def log_kernel_mass(n_rows: int, n_columns: int) -> float:
    return np.log(n_rows) + n_columns / 2 * np.log(2 * np.pi * BANDWIDTH**2)


def require_exact(work: Workload, result: Any, count: int, is_peer: bool = False) -> None:
    """Check the anomaly scores of the workload's first `count` rows.

    Peers are held only to a small median error, since several round badly or are wrong in the tails. A peer's density
    at a fitted row counts the row itself.
    """
    picks, oracle = spread_picks(count, _ROWS_CHECKED[work.detector]), Oracle(work)
    scores, queries = finite_scores(result, count)[picks], rows_of(work)[picks].astype("f8")
    if work.detector == "glosh":
        # An exact answer needs the whole spanning tree, so this asks only that sparser rows score higher.
        correlation = spearmanr(scores, oracle.sparseness(queries)).statistic
        least = _LEAST_PEER_CORRELATION if is_peer else _LEAST_GLOSH_CORRELATION
        require(correlation >= least, f"rank correlation {correlation:.2f} with core distances")
        return
    oracle.leaves_out &= not (is_peer and work.detector == "kde")
    expected = getattr(oracle, work.detector)(queries)
    errors = np.abs(scores - expected) / np.maximum(np.abs(expected), work.detector == "kde")
    error, allowed = (np.median(errors), 0.05) if is_peer else (errors.max(), 1e-3)
    require(error <= allowed, f"scores differ from a float64 exhaustive search by {error:.2g}")

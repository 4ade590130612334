"""Other neighbour searches, densities and clusterings.

Each builder gives a `Peer`. Where only some of the queries are timed, building the index is left out of the time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sklearn import neighbors

from bench.case import Rival, Scratch, Workload
from bench.data import in_container, rows_of, training_rows
from bench.oracles import BANDWIDTH, MIN_CLUSTER_SIZE, log_kernel_mass, neighbors_of, require_exact
from gpuanom.core.threads import core_count
from gpuanom.evaluation.timing import Run

_WARM_UP_ROWS = 1000
_NARROW_COLUMNS = 8


class Peer(NamedTuple):
    fit: Callable[[Any], Any]
    score: Callable[[Any, Any], Any]  # (model, queries) to anomaly scores
    most_queries: int | None = None


def _run(make: Callable[[Workload], Peer], work: Workload, scratch: Scratch) -> Run:
    peer, count = make(work), work.rows
    fitted, queries = (in_container(X, work.interface) for X in (training_rows(work), rows_of(work)))
    # Compile on a few rows, since a whole call can take many seconds.
    peer.score(peer.fit(fitted[:_WARM_UP_ROWS]), queries[:_WARM_UP_ROWS])
    count = min(count, peer.most_queries or count)
    model = None if work.operation == "fit" and count == work.rows else peer.fit(fitted)
    return Run(
        lambda: peer.score(peer.fit(fitted) if model is None else model, queries[:count]),
        lambda result: require_exact(work, result, count, is_peer=True),
        count,
        warm_up=False,
    )


def _searched(work: Workload) -> tuple[int, int]:
    """The neighbours to find, and how many of them are the row itself."""
    own = int(work.operation == "fit")
    return neighbors_of(work) + own, own


def _sklearn(work: Workload) -> Peer:
    (k, own), jobs = _searched(work), core_count() if work.rows > 100 else 1
    if work.detector == "kde":
        density = partial(neighbors.KernelDensity, bandwidth=BANDWIDTH, rtol=5e-6, leaf_size=200)
        return Peer(lambda X: density().fit(X), lambda model, Q: -model.score_samples(Q), 1000)
    if work.detector == "knn":
        return Peer(
            lambda X: neighbors.NearestNeighbors(n_neighbors=k, n_jobs=jobs).fit(X),
            lambda model, Q: model.kneighbors(Q)[0][:, own:].mean(axis=1),
        )
    return Peer(
        lambda X: neighbors.LocalOutlierFactor(k - own, novelty=not own, n_jobs=jobs).fit(X),
        lambda model, Q: -(model.negative_outlier_factor_ if own else model.score_samples(Q)),
    )


def _pyod(work: Workload) -> Peer:
    from pyod.models.knn import KNN

    return Peer(
        lambda X: KNN(n_neighbors=neighbors_of(work), method="mean", n_jobs=core_count()).fit(X),
        lambda model, Q: model.decision_scores_ if work.operation == "fit" else model.decision_function(Q),
    )


def _hdbscan(work: Workload) -> Peer:
    import hdbscan

    is_fit = work.operation == "fit"
    algorithm = "generic" if is_fit and work.columns > _NARROW_COLUMNS else "boruvka_kdtree"
    settings = {"algorithm": algorithm, "core_dist_n_jobs": core_count(), "prediction_data": not is_fit}
    return Peer(
        lambda X: hdbscan.HDBSCAN(MIN_CLUSTER_SIZE, **settings).fit(X.astype("f8")),
        lambda model, Q: model.outlier_scores_ if is_fit else hdbscan.approximate_predict_scores(model, Q),
        None if is_fit else 5000,
    )


def _strangeness(model: Any, queries: Any) -> Any:
    """For libraries without GLOSH: the strength of a row's membership comes from the same condensed tree."""
    return 1 - model.probabilities_


def _fast_hdbscan(work: Workload) -> Peer:
    from fast_hdbscan import HDBSCAN

    return Peer(lambda X: HDBSCAN(min_cluster_size=MIN_CLUSTER_SIZE).fit(X), _strangeness)


def _cuml(work: Workload) -> Peer:
    import cuml

    if work.detector == "glosh":
        return Peer(lambda X: cuml.HDBSCAN(min_cluster_size=MIN_CLUSTER_SIZE).fit(X), _strangeness)
    k, own = _searched(work)
    return Peer(
        lambda X: cuml.NearestNeighbors(n_neighbors=k).fit(X),
        lambda model, Q: model.kneighbors(Q)[0][:, own:].mean(axis=1),
        1 << 18,
    )


def _cupy_tree(work: Workload) -> Peer:
    from cupyx.scipy.spatial import KDTree

    k, own = _searched(work)
    return Peer(
        KDTree, lambda tree, Q: tree.query(Q, k)[0][:, own:].mean(axis=1), 1 << 18 if work.columns > 4 else None
    )


def _through_torch(score: Callable[[Any, Any], Any], most_queries: int) -> Peer:
    import cupy
    import torch

    tensor = partial(torch.as_tensor, device="cuda")
    return Peer(tensor, lambda fitted, Q: cupy.asarray(score(fitted, tensor(Q)).contiguous()), most_queries)


def _torch(work: Workload) -> Peer:
    import torch

    k, own = _searched(work)

    def score(fitted: Any, Q: Any) -> Any:
        nearest = torch.addmm((fitted * fitted).sum(1), Q, fitted.T, alpha=-2).topk(k, largest=False)[0]
        return (nearest + (Q * Q).sum(1, keepdim=True)).clamp(min=0).sqrt()[:, own:].mean(1)

    return _through_torch(score, (1 << 31) // len(training_rows(work)))


def _keops(work: Workload) -> Peer:
    from pykeops.torch import LazyTensor

    k, own = _searched(work)

    def score(fitted: Any, Q: Any) -> Any:
        squares = ((LazyTensor(Q[:, None]) - LazyTensor(fitted[None])) ** 2).sum(-1)
        if work.detector != "kde":
            return squares.Kmin_argKmin(k, dim=1)[0].sqrt()[:, own:].mean(1)
        exponents = (-0.5 / BANDWIDTH**2) * squares
        # The plain sum is quicker, but underflows for a row that does not count itself.
        sums = exponents.exp().sum(1).log() if own else exponents.logsumexp(1)
        return float(log_kernel_mass(len(fitted), work.columns)) - sums

    # Enough queries to fill the GPU.
    return _through_torch(score, 1 << 18 if work.columns <= 32 else 1 << 16)


def _rival(name: str, make: Callable[[Workload], Peer], *needs: str) -> Rival:
    return Rival(name, partial(_run, make), needs=needs)


SKLEARN = _rival("scikit-learn", _sklearn, "sklearn")
PYOD = _rival("PyOD", _pyod, "pyod")
HDBSCAN = _rival("hdbscan", _hdbscan, "hdbscan")
FAST_HDBSCAN = _rival("fast_hdbscan", _fast_hdbscan, "fast_hdbscan")
CUML = _rival("cuML", _cuml, "cuml")
CUPY_TREE = _rival("CuPy KDTree", _cupy_tree, "cupy")
TORCH = _rival("PyTorch", _torch, "torch")
KEOPS = _rival("KeOps", _keops, "pykeops", "torch")

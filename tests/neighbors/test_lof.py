import pickle

import numpy as np
import pytest
from sklearn import neighbors

from gpuanom.neighbors import LocalOutlierFactor, NeighborDistance
from tests.neighbors import oracle
from tests.neighbors.helpers import close


@pytest.mark.parametrize(
    ("metric", "shift"), [("euclidean", 0), ("euclidean", 1e6), ("manhattan", 0), ("chebyshev", 0)]
)
def test_equals_scikit_learn(device, rng, metric, shift):
    X, new = np.split(oracle.clustered(rng, 700, 3), [600])
    options = {"n_neighbors": 8, "metric": metric, "novelty": True, "contamination": 0.05}
    ours = LocalOutlierFactor(**options, device=device).fit(X + shift)
    theirs = neighbors.LocalOutlierFactor(**options).fit(X)
    close(ours.negative_outlier_factor_, theirs.negative_outlier_factor_, 1e-7)
    close(ours.offset_, theirs.offset_, 1e-7)
    for rows in (new, X[:50]):
        close(ours.score_samples(rows + shift), theirs.score_samples(rows), 1e-7)
    np.testing.assert_array_equal(ours.predict(new + shift), theirs.predict(new))


@pytest.mark.parametrize(
    "options",
    [
        {"p": 1},
        {"p": np.inf},
        {"p": None, "metric_params": {"p": 1}},
        {"metric": "cityblock", "algorithm": "ball_tree"},
        {"algorithm": "kd_tree", "leaf_size": 5},
    ],
)
def test_scikit_learns_arguments(rng, options):
    X = oracle.clustered(rng, 200, 3)
    ours, theirs = (kind(**options).fit(X) for kind in (LocalOutlierFactor, neighbors.LocalOutlierFactor))
    close(ours.negative_outlier_factor_, theirs.negative_outlier_factor_, 1e-7)


def test_cosine_equals_scikit_learn(device, rng):
    X, new = np.split(rng.normal(size=(400, 4)), [350])
    ours = LocalOutlierFactor(8, metric="cosine", novelty=True, device=device).fit(X)
    theirs = neighbors.LocalOutlierFactor(8, metric="cosine", novelty=True).fit(X)
    close(ours.negative_outlier_factor_, theirs.negative_outlier_factor_, 1e-7)
    close(ours.score_samples(new), theirs.score_samples(new), 1e-7)


def test_labels_equal_scikit_learns(device, rng):
    X = oracle.clustered(rng, 500, 3)
    np.testing.assert_array_equal(
        LocalOutlierFactor(device=device).fit_predict(X), neighbors.LocalOutlierFactor().fit_predict(X)
    )


def repeated(rng):
    X = oracle.clustered(rng, 200, 3)
    return rng.permutation(np.repeat(X, rng.choice([1, 2, 15], len(X), p=[0.7, 0.27, 0.03]), axis=0))


def test_repeats_use_the_k_distinct_distance(device, rng):
    X, new = repeated(rng), oracle.clustered(rng, 50, 3)
    detector = LocalOutlierFactor(8, novelty=True, device=device).fit(X)
    close(detector.training_scores_, oracle.lof(X, 8))
    close(detector.anomaly_score(new), oracle.lof(X, 8, new))


@pytest.mark.parametrize("method", ["mean", "largest"])
def test_neighbor_distance_counts_every_repeat(device, rng, method):
    X, summary = repeated(rng), np.mean if method == "mean" else np.max
    new = np.vstack([oracle.clustered(rng, 50, 3), X[:20]])
    detector = NeighborDistance(8, method=method, novelty=True, device=device).fit(X)
    close(detector.training_scores_, summary(oracle.nearest(X, 8), axis=1))
    close(detector.anomaly_score(new), summary(oracle.nearest(X, 8, new), axis=1))


@pytest.mark.parametrize(("dtype", "far"), [("f4", 1e30), ("f8", 1e150), ("f8", 1e300)])
def test_a_query_too_far_to_square(device, rng, dtype, far):
    X = oracle.clustered(rng, 100, 3, dtype)
    new = np.vstack([X[:2], [0, far, 0]]).astype(dtype)
    scores = NeighborDistance(novelty=True, device=device).fit(X).anomaly_score(new)
    close(scores, [*oracle.nearest(X, 20, new[:2]).mean(axis=1), far], 1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "cosine"])
def test_kneighbors_equals_scikit_learns(device, rng, metric):
    X, new = np.split(oracle.clustered(rng, 200, 3), [150])
    ours = pickle.loads(pickle.dumps(LocalOutlierFactor(8, metric=metric, device=device).fit(X)))
    theirs = neighbors.LocalOutlierFactor(8, metric=metric).fit(X)
    for arguments in [(), (new,), (X[:3], 1)]:
        (distances, rows), expected = ours.kneighbors(*arguments), theirs.kneighbors(*arguments)
        close(distances, expected[0], 1e-7, 1e-12)
        np.testing.assert_array_equal(rows, expected[1])
        for mode in "connectivity", "distance":
            graph, expected = (own.kneighbors_graph(*arguments, mode=mode).toarray() for own in (ours, theirs))
            close(graph, expected, 1e-7, 1e-12)
    assert ours.effective_metric_ == theirs.effective_metric_ and not hasattr(LocalOutlierFactor(), "effective_metric_")
    with pytest.raises(ValueError, match="`mode` must be"):
        ours.kneighbors_graph(mode="weights")
    assert ours.kneighbors(new[:0], return_distance=False).shape == (0, 8)
    with pytest.raises(ValueError, match="1 to 149"):
        ours.kneighbors(n_neighbors=150)


def test_kneighbors_lists_each_repeat_once(rng):
    X = repeated(rng)
    distances, rows = LocalOutlierFactor(8).fit(X).kneighbors()
    close(distances, oracle.nearest(X, 8))
    close(distances, np.take_along_axis(oracle.distances(X), rows, axis=1))
    assert (np.diff(np.sort(rows)) > 0).all()

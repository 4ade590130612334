import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score

from gpuanom.device import to_host
from gpuanom.neighbors import GLOSH
from gpuanom.neighbors.clusters.spanning_tree import spanning_tree
from gpuanom.neighbors.glosh import _own_cores
from gpuanom.neighbors.search.index import Index
from tests.neighbors import oracle
from tests.neighbors.helpers import close


@pytest.mark.parametrize(("columns", "dtype", "min_samples"), [(3, "f8", 1), (3, "f8", 20), (37, "f4", 5)])
def test_the_spanning_tree_is_minimal(place, rng, columns, dtype, min_samples):
    X = oracle.clustered(rng, 1200, columns, dtype)
    index = Index.build(place.put(X), "euclidean", place)[0]
    cores, _, seeds = _own_cores((index, min_samples, "tree"), 0, len(X), place)
    sources, targets, weights = map(to_host, spanning_tree(index, cores, seeds, place))
    assert oracle.is_connected(sources, targets, len(X))
    close(np.ldexp(np.sqrt(weights), -index.space.exponent), oracle.spanning_weights(X, min_samples), 1e-6)


@pytest.mark.parametrize(
    ("size", "min_samples", "metric"),
    [(5, 4, "euclidean"), (25, 2, "manhattan"), (2, 4, "euclidean"), (5, 4, "chebyshev")],
)
def test_scores_follow_the_definition(device, rng, size, min_samples, metric):
    X, new = np.split(oracle.clustered(rng, 400, 3), [300])
    new[:30] *= 1.5
    detector = GLOSH(size, min_samples=min_samples, metric=metric, novelty=True, device=device).fit(X)
    close(detector.outlier_scores_, oracle.glosh(X, size, min_samples, None, metric), atol=1e-12)
    close(detector.anomaly_score(new), oracle.glosh(X, size, min_samples, new, metric), atol=1e-12)


@given(seed=st.integers(0, 2**32), side=st.integers(3, 12), size=st.integers(2, 12), min_samples=st.integers(1, 8))
def test_equal_weights_act_at_once(device, seed, side, size, min_samples):
    X = np.unique(np.random.default_rng(seed).integers(0, side, (120, 3)), axis=0).astype("f8")
    scores = GLOSH(size, min_samples=min_samples, device=device).fit(X).outlier_scores_
    close(scores, oracle.glosh(X, size, min_samples), atol=1e-12)


@pytest.mark.parametrize(("size", "min_samples"), [(40, 5), (25, None)])
def test_agrees_with_hdbscan(rng, size, min_samples):
    hdbscan = pytest.importorskip("hdbscan")
    X = oracle.clustered(rng, 3000, 3)
    ours = GLOSH(size, min_samples=min_samples).fit(X)
    theirs = hdbscan.HDBSCAN(size, min_samples, approx_min_span_tree=False, core_dist_n_jobs=1).fit(X)
    assert spearmanr(ours.outlier_scores_, theirs.outlier_scores_).statistic > 0.99
    assert adjusted_rand_score(ours.labels_, theirs.labels_) > 0.99


def test_labels_find_the_clusters(device, rng):
    truth = rng.integers(0, 3, 600)
    X = rng.normal(size=(600, 3)) + 30 * np.eye(3)[truth]
    X[0] = 500
    labels = GLOSH(40, min_samples=5, device=device).fit(X).labels_
    assert labels[0] == -1 and set(labels) == {-1, 0, 1, 2}
    assert adjusted_rand_score(labels[1:], truth[1:]) == 1


def test_labels_do_not_depend_on_row_order_or_device(device, rng):
    X, order = np.round(oracle.clustered(rng, 900, 3) * 4), rng.permutation(900)
    np.testing.assert_array_equal(GLOSH(device=device).fit(X[order]).labels_, GLOSH(device="cpu").fit(X).labels_[order])


@pytest.mark.parametrize("repeats", [5, 6, 300])
def test_a_block_of_repeats_leaves_its_cluster_alone(device, rng, repeats):
    X = rng.normal(size=(500, 3))
    centre = X[np.linalg.norm(X, axis=1).argmin()]
    plain = GLOSH(device=device).fit(X).outlier_scores_
    scores = GLOSH(device=device).fit(np.vstack([X, np.tile(centre + 1e-9, (repeats, 1))])).outlier_scores_
    assert np.isfinite(scores).all() and scores[500:].max() < 0.1
    assert abs(np.median(scores[:500]) - np.median(plain)) < 0.1


def test_separate_blocks_of_repeats_are_clusters(device):
    detector = GLOSH(device=device).fit(np.repeat(np.eye(3), 20, axis=0))
    assert not detector.outlier_scores_.any()
    assert adjusted_rand_score(detector.labels_, np.repeat([0, 1, 2], 20)) == 1

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuanom.device import CPU, to_host
from gpuanom.neighbors.search import distinct
from gpuanom.neighbors.search import nearest as search_module
from gpuanom.neighbors.search.index import Index
from gpuanom.neighbors.search.walk import box_distance
from tests.conftest import IS_EMULATED
from tests.neighbors import oracle
from tests.neighbors.helpers import close, search


def check(X, k, place, new=None, **options):
    distances, rows = search(X, k, place, new, **options)
    matrix, rtol = oracle.distances(X, new, options.get("metric", "euclidean")), 1e-9 if X.itemsize == 8 else 1e-5
    close(distances, np.sort(matrix, axis=1)[:, :k], rtol, atol=1e-15 * (options.get("metric") == "cosine"))
    close(np.take_along_axis(matrix, rows, 1), distances, rtol, atol=1e-15 * (options.get("metric") == "cosine"))
    assert (np.diff(np.sort(rows, axis=1), axis=1) > 0).all()


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "k", "algorithm", "metric"),
    [
        (2, 3, "f8", 1, "tree", "euclidean"),
        (33, 3, "f8", 8, "tree", "euclidean"),
        (1500, 3, "f8", 20, "tree", "euclidean"),
        (1500, 3, "f4", 19, "tree", "euclidean"),
        (300, 1, "f8", 5, "tree", "euclidean"),
        (300, 3, "f8", 53, "tree", "euclidean"),
        (400, 3, "f4", 97, "tree", "euclidean"),
        (1100, 3, "f8", 1024, "tree", "euclidean"),
        (300, 3, "f8", 7, "brute", "manhattan"),
        (300, 3, "f8", 7, "brute", "chebyshev"),
        (300, 3, "f8", 53, "tree", "chebyshev"),
        (300, 37, "f4", 7, "auto", "chebyshev"),
        (300, 2, "f8", 7, "tree", "cosine"),
        (300, 2, "f8", 7, "brute", "cosine"),
        (300, 37, "f4", 7, "tree", "euclidean"),
        (777, 37, "f4", 20, "brute", "euclidean"),
        (300, 37, "f4", 299, "brute", "euclidean"),
        (200, 290, "f4", 5, "brute", "euclidean"),
        (70, 2100, "f8", 5, "auto", "euclidean"),
    ],
)
def test_finds_the_nearest(place, rng, rows, columns, dtype, k, algorithm, metric):
    X, new = oracle.clustered(rng, rows, columns, dtype), oracle.clustered(rng, 45, columns, dtype)
    check(X, k, place, algorithm=algorithm, metric=metric)
    check(X, k, place, new, algorithm=algorithm, metric=metric)


@pytest.mark.parametrize("algorithm", ["tree", "brute"])
@pytest.mark.parametrize("case", ["offset", "tiny", "huge", "wild rows", "far clusters"])
def test_awkward_scales(place, rng, algorithm, case):
    X = oracle.clustered(rng, 400, 3)
    if case == "wild rows":
        X[:3] *= 1e120
    elif case == "far clusters":
        X[::2] += 1e7
    else:
        X = {"offset": X + 1e9, "tiny": X * 1e-140, "huge": X * 1e140}[case]
    check(X, 8, place, algorithm=algorithm)


def test_outliers_get_warps_of_their_own(gpu, rng):
    X = rng.normal(size=(640, 37)).astype("f4")
    X[:5] *= 30
    index, positions = Index.build(gpu.put(X), "euclidean", gpu)
    order = index.own_queries(0, len(X), gpu).isolated_first(gpu).get()
    assert sorted(order) == list(range(len(X))) and set(order[:5]) == set(positions[:5].get())


def test_a_k_too_large_for_shared_memory(gpu, launched, rng):
    gpu.shared_bytes = 1024
    check(oracle.clustered(rng, 300, 3), 70, gpu)
    assert "many_nearest_in_tree" not in launched


def test_a_gpu_without_tensor_cores_walks_the_tree(gpu, launched, rng):
    gpu.compute_capability = 70
    check(oracle.clustered(rng, 100, 3), 8, gpu, algorithm="brute")
    assert "nearest_in_tiles" not in launched


def test_float32_rows_too_far_apart_for_float32_are_searched_in_float64(place, rng):
    X = oracle.clustered(rng, 200, 3, "f4") * np.float32(1e-6)
    X[0] = 3e38
    check(X, 8, place)


def test_algorithms_agree_to_the_bit_despite_ties(place, rng):
    X = np.unique(rng.integers(0, 9, (500, 3)), axis=0) * 0.5
    expected = search(X, 8, CPU)
    for algorithm in ("tree", "brute"):
        for actual, wanted in zip(search(X, 8, place, algorithm=algorithm), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("columns", [1, 4, 7, 16, 23, 37])
def test_a_box_distance_is_a_tight_lower_bound(rng, metric, columns):
    index = Index.build(rng.normal(size=(20, columns)), metric, CPU)[0]
    query = 3 * rng.normal(size=columns) * index.space.largest_coordinate
    corner = np.clip(query, index.points.min(axis=0), index.points.max(axis=0))
    exact = oracle.distances(corner[None], query[None], "sqeuclidean" if metric == "euclidean" else metric)[0, 0]
    assert exact * (1 - 1e-5) <= box_distance(index.tree(CPU).boxes, 1, query, index.space.norm) <= exact


def test_the_tree_depends_on_neither_device_nor_row_order(place, rng):
    X = oracle.clustered(rng, 5000, 3)
    index, positions = Index.build(place.put(X), "euclidean", place)
    np.testing.assert_array_equal(index.points, Index.build(rng.permutation(X), "euclidean", CPU)[0].points)
    np.testing.assert_array_equal(index.points[to_host(positions)], np.ldexp(X, index.space.exponent))


def test_rows_that_share_a_hash_stay_distinct(rng, monkeypatch):
    hashes = distinct.row_hashes
    monkeypatch.setattr(distinct, "row_hashes", lambda X, salt, on: hashes(X, salt, on) % (7 if salt == 1 else 2**63))
    X = np.repeat(rng.normal(size=(50, 3)), 2, axis=0)
    index, positions = Index.build(X, "euclidean", CPU)
    assert index.repeats.tolist() == [2] * 50
    np.testing.assert_array_equal(index.matches(index.space.embed(X, CPU)[0], CPU), positions)


def test_a_zero_row_is_at_right_angles_to_every_other(rng):
    X = np.vstack([np.zeros(2), rng.uniform(1, 2, (20, 2))])
    close(search(X, 3, CPU, metric="cosine")[0][0], 1)


def test_auto_takes_the_tree_only_where_it_prunes(rng):
    def chosen(X):
        return search_module._quickest_algorithm(Index.build(X, "euclidean", CPU)[0], 10, CPU)

    assert chosen(rng.random((10_000, 3))) == "tree"
    assert chosen(rng.random((10_000, 37))) == "brute"
    assert chosen(rng.random((10_000, 2)) @ rng.normal(size=(2, 37))) == "tree"


@given(
    seed=st.integers(0, 2**32),
    rows=st.integers(2, 140),
    k=st.integers(1, 8),
    algorithm=st.sampled_from(["tree", "brute"]),
    scales=st.lists(st.sampled_from([1e-9, 1.0, 1e9]), min_size=3, max_size=3),
    tails=st.sampled_from([0.3, 1, 30]),
)
def test_any_table(place, seed, rows, k, algorithm, scales, tails):
    X, new = np.split(np.random.default_rng(seed).standard_t(tails, (rows + 5, 3)) * scales, [rows])
    check(X, min(k, rows - 1), place, algorithm=algorithm)
    check(X, min(k, rows), place, new, algorithm=algorithm)


@pytest.mark.parametrize(("columns", "dtype"), [(3, "f8"), (37, "f4")])
def test_many_rows(place, rng, columns, dtype):
    if IS_EMULATED and place is not CPU:
        pytest.skip("too slow to emulate")
    X = oracle.clustered(rng, 20_011, columns, dtype)
    tree, brute = (
        search(X, 20, place, algorithm=algorithm) for algorithm in ("tree", "auto" if columns > 8 else "brute")
    )
    np.testing.assert_array_equal(tree[1], brute[1])
    close(tree[0][::100], oracle.nearest(X, 21, X[::100])[:, 1:], 1e-5)

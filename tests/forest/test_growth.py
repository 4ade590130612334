"""The shape of grown trees, and that nothing but the seed and the rows decides them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from gpuanom import ExtendedIsolationForest, IsolationForest
from gpuanom.core.sampling import Population, keys
from gpuanom.forest import grow
from gpuanom.forest.grow_tree import grow_tree
from gpuanom.forest.trees import paths_of
from tests.conftest import needs_gpu

FORESTS = [
    IsolationForest(),
    IsolationForest(max_features=3, bootstrap=True),
    ExtendedIsolationForest(),
    ExtendedIsolationForest(extension_level=1, scale="none"),
]


def table(rng, n=600):
    return np.column_stack([rng.standard_normal((n, 3)) * [1, 50, 1e-3], rng.integers(0, 2, n), np.ones((n, 3))])


def trees(forest, X, **parameters):
    return type(forest)(**forest.get_params() | {"random_state": 3, "device": "cpu"} | parameters).fit(X)._trees


def assert_same(first, second):
    for mine, theirs in zip(first, second, strict=True):
        np.testing.assert_array_equal(mine, theirs)


@pytest.mark.parametrize("forest", FORESTS, ids=str)
def test_threads_order_and_warm_starts_do_not_change_the_forest(forest, rng):
    X = table(rng)
    whole = trees(forest, X, n_jobs=1)
    assert_same(whole, trees(forest, np.asfortranarray(X), n_jobs=2))
    stepwise = type(forest)(**forest.get_params() | {"random_state": 3, "warm_start": True, "n_estimators": 37}).fit(X)
    assert_same(whole, stepwise.set_params(n_estimators=100).fit(X)._trees)


@needs_gpu
@pytest.mark.parametrize("forest", FORESTS, ids=str)
@pytest.mark.parametrize("max_samples", [3, 256, 1.0])
def test_the_gpu_grows_the_same_forest(forest, max_samples, rng):
    assert grow._gpu_grower()
    X = table(rng, 5000)
    assert_same(trees(forest, X, max_samples=max_samples), trees(forest, X, max_samples=max_samples, device="cuda"))


@pytest.mark.parametrize("forest", FORESTS, ids=str)
def test_a_team_of_lanes_grows_the_same_forest(forest, rng, monkeypatch):
    """The growth source as plain Python, with threads for a warp's lanes."""
    lanes = 3
    barrier, slots = threading.Barrier(lanes, timeout=30), [None] * lanes

    def run_lane(lane, rules, normals, workspace):
        def everyones(value):
            slots[lane] = value
            barrier.wait()
            values = list(slots)
            barrier.wait()
            return values

        def rank(flag):
            flags = [int(flag) for flag in everyones(flag)]
            return sum(flags[:lane]), sum(flags)

        with np.errstate(over="ignore"):
            grow_tree(
                lane, lanes, lambda value: min(everyones(value)), rank, barrier.wait, rules, normals, workspace, 0
            )

    def as_team(rules, normals, workspace):
        with ThreadPoolExecutor(lanes) as pool:
            list(pool.map(lambda lane: run_lane(lane, rules, normals, workspace), range(lanes)))

    X = table(rng, 40)
    alone = trees(forest, X, n_estimators=1)
    monkeypatch.setattr(grow, "_grow_trees_on_cpu", as_team)
    assert_same(alone, trees(forest, X, n_estimators=1))


def test_growth_compiles_for_a_gpu(rng, monkeypatch):
    pytest.importorskip("numba_cuda")
    from numba import cuda
    from numba.cuda.typing.typeof import typeof

    from gpuanom.forest import grow_cuda

    calls = []
    on_cpu = grow._grow_trees_on_cpu
    monkeypatch.setattr(grow, "_grow_trees_on_cpu", lambda *arguments: (calls.append(arguments), on_cpu(*arguments)))
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0)))
    trees(FORESTS[2], table(rng))
    ptx, _ = cuda.compile_ptx(grow_cuda.grow_trees, tuple(map(typeof, calls[0])), cc=(9, 0))
    assert "shfl.sync.bfly" in ptx and "vote.sync.ballot" in ptx
    assert "fma.rn.f32" not in ptx and ".approx" not in ptx


@pytest.mark.parametrize("forest", FORESTS, ids=str)
def test_leaves_hold_the_sample_within_the_depth_limit(forest, rng):
    grown = trees(forest, table(rng), max_samples=100)
    links = np.concatenate([grown.roots, grown.children.ravel()])
    assert (~links[links < 0]).sum() == 100 * 100
    assert paths_of(grown, 100).depth == 7
    assert paths_of(trees(forest, table(rng), max_depth=3), 256).depth == 3


def test_cuts_are_uniform_over_the_columns_that_vary_and_over_their_range(rng):
    X = np.zeros((256, 40))
    X[:, [3, 17, 39]] = np.linspace(-1, 1, 256)[:, None]
    forest = IsolationForest(n_estimators=3000, max_depth=1, random_state=0).fit(X)
    columns, counts = np.unique(forest._trees.columns, return_counts=True)
    assert columns.tolist() == [3, 17, 39] and chisquare(counts).pvalue > 0.001
    cuts = forest._trees.cuts / forest._scaling[3, 1]
    assert chisquare(np.histogram(cuts, 10, (-1, 1))[0]).pvalue > 0.001


@pytest.mark.parametrize("level", [0, 1, 4])
def test_extension_level_sets_the_columns_in_a_cut(level, rng):
    grown = trees(ExtendedIsolationForest(extension_level=level), rng.standard_normal((300, 5)))
    assert grown.weights.shape[1] == (level + 1 if level else 0)
    assert grown.weights.all() and (np.diff(grown.columns) > 0).all()


@given(st.integers(1, 300), st.integers(0, 2**40), st.integers(0, 2**62))
def test_a_sample_has_no_repeats(size, more, seed):
    count = size + more // 2 ** (seed % 41)
    for sample in Population(count).sample(keys(seed, 0, 0, 3), size):
        assert len(set(sample)) == size and sample.min() >= 0 and sample.max() < count


def test_samples_are_uniform_or_follow_their_weights():
    assert chisquare(np.bincount(Population(20).sample(keys(0, 0, 0, 4000), 7).ravel())).pvalue > 0.001
    weights = np.array([0, 0.1, 0.2, 0.7, 0])
    counts = np.bincount(Population(5, weights).sample(keys(0, 0, 0, 4000), 1).ravel(), minlength=5)
    assert counts[0] == counts[4] == 0 and chisquare(counts[1:4], 4000 * weights[1:4]).pvalue > 0.001

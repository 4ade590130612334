"""Every traversal against the oracle, and against the CPU to the bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuanom import ExtendedIsolationForest, IsolationForest
from gpuanom.device import choice
from gpuanom.forest.dense_walk import DenseWalk
from gpuanom.forest.lanes import LANES
from gpuanom.forest.sweep import Sweep
from gpuanom.forest.trees import paths_of
from gpuanom.forest.walk import Walk
from tests.conftest import needs_hardware
from tests.forest import oracle

IF, EIF = IsolationForest, ExtendedIsolationForest

# (class, parameters, columns, type, order, the kernel that it is there for)
CASES = {
    "one column": (IF, {}, 1, "f8", "C", "complete"),
    "aligned rows": (IF, {"tail_guard": True}, 16, "f4", "C", "complete"),
    "odd rows": (IF, {"max_features": 0.5, "bootstrap": True}, 7, "f4", "C", "complete"),
    "by column": (IF, {"tail_guard": True, "max_depth": 1}, 5, "f8", "F", "complete"),
    "too wide to tag": (IF, {"max_samples": 600}, 260, "f4", "C", "complete"),
    "deep": (IF, {"max_samples": 1.0, "max_depth": 40, "tail_guard": True}, 6, "f8", "C", "linked"),
    "wide": (IF, {}, 3001, "f4", "F", "linked"),
    "extended": (EIF, {"tail_guard": True}, 16, "f4", "C", "oblique"),
    "extended, odd": (EIF, {"extension_level": 2, "scale": "none", "n_estimators": 70}, 5, "f8", "F", "oblique"),
    "extended, few terms": (EIF, {"extension_level": 2}, 40, "f4", "C", "linked"),
    "extended, deep": (EIF, {"max_samples": 1.0, "max_depth": 30, "n_estimators": 3}, 9, "f4", "F", "oblique"),
    "extended, deep with few terms": (EIF, {"max_samples": 1.0, "extension_level": 1}, 20, "f4", "C", "linked"),
    "extended, half of the terms": (EIF, {"extension_level": 9, "max_features": 0.8}, 21, "f4", "C", "oblique"),
    "extended, wide": (EIF, {"tail_guard": True}, 301, "f4", "C", "linked"),
}


def fitted(case, device, rng):
    cls, parameters, width, dtype, order, _ = CASES[case]
    X = np.asarray(rng.standard_normal((1031, width)) * rng.uniform(0.1, 9, width) + 3, dtype, order)
    forest = cls(**{"n_estimators": 13} | parameters, random_state=0, device=device).fit(X)
    X[3, 0], X[4, -1], X[5, 0], X[6, -1] = np.nan, np.inf, -np.inf, 1e5
    return forest, X


@pytest.mark.parametrize("case", CASES)
def test_scores_match_the_oracle_and_the_cpu(case, device, rng):
    forest, X = fitted(case, device, rng)
    scores = forest.anomaly_score(X)
    # A float32 dot product may put a row that touches a cut on its other side.
    wrong = ~np.isclose(scores, oracle.scores(forest, X), rtol=0, atol=1e-6)
    assert wrong.sum() <= (2 if isinstance(forest, EIF) else 0)
    np.testing.assert_array_equal(scores, forest.set_params(device="cpu").anomaly_score(X))


@pytest.mark.parametrize("case", CASES)
def test_each_case_reaches_its_kernel(case, gpu, launched, rng):
    forest, X = fitted(case, "cuda", rng)
    forest.anomaly_score(X[:9])
    assert launched == [f"score_{CASES[case][-1]}"]


@pytest.mark.parametrize("case", ["aligned rows", "by column", "extended", "extended, few terms"])
def test_contributions_add_up_to_the_score(case, device, rng):
    forest, X = fitted(case, device, rng)
    parts = forest.explain(X[:200])
    np.testing.assert_allclose(parts.sum(axis=1), 1 + np.log2(forest.anomaly_score(X[:200])), atol=2e-6)
    np.testing.assert_allclose(parts, forest.set_params(device="cpu").explain(X[:200]), atol=1e-12)


def test_rows_too_wide_for_shared_memory(gpu, rng):
    gpu.shared_bytes = 48 << 10
    X = rng.standard_normal((21, 3000))
    forest = IF(n_estimators=5, random_state=0, device="cuda").fit(X)
    np.testing.assert_allclose(forest.anomaly_score(X), oracle.scores(forest, X), atol=1e-6)


def test_cuts_too_close_to_carry_their_column(device, rng):
    X = rng.standard_normal((500, 16)).astype("f4")
    X[:200] = 1000 + X[:200] * 1e-3
    forest = IF(n_estimators=13, random_state=0, device=device).fit(X)
    assert (forest._trees.cuts.view("i4") & 15 != forest._trees.columns[:, 0]).any()
    np.testing.assert_allclose(forest.anomaly_score(X), oracle.scores(forest, X), atol=1e-6)


@pytest.mark.parametrize("parameters", [{}, {"max_samples": 1.0, "max_depth": 30}], ids=str)
@pytest.mark.parametrize("level", [0, 1, 8])
def test_every_cpu_traversal_gives_the_same_lengths(level, parameters, rng):
    X = rng.standard_normal((2 * LANES + 5, 9))
    forest = EIF(n_estimators=11, extension_level=level, random_state=0, **parameters).fit(X)
    trees, paths = forest._trees, paths_of(forest._trees, forest.max_samples_)
    tiles, totals = rng.standard_normal((3, 9, LANES), "f4"), np.zeros((3, len(X)), np.int64)
    methods = [Walk(trees, paths), Sweep(trees, paths)] + ([DenseWalk(trees, paths, 9)] if level else [])
    for method, own in zip(methods, totals, strict=False):
        method.add_lengths(tiles, own)
        assert own.all() and np.array_equal(own, totals[0])


def test_a_misaligned_matrix(device, rng):
    X = rng.standard_normal(4 * 99 + 1).astype("f4")[1:].reshape(99, 4)
    forest = IF(n_estimators=5, random_state=0, device=device).fit(X)
    np.testing.assert_allclose(forest.anomaly_score(X), oracle.scores(forest, X), atol=1e-6)


@given(st.integers(2, 400), st.integers(1, 9), st.integers(1, 20), st.sampled_from([IF, EIF]), st.integers(0, 99))
def test_a_row_scores_the_same_in_any_batch(n, width, trees, cls, seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(-3, 4, (n, width)) * rng.choice([1e-3, 1.0, 1e7], width)
    forest = cls(n_estimators=trees, tail_guard=True, random_state=seed, device="cpu").fit(X)
    scores, order = forest.anomaly_score(X), rng.permutation(n)
    assert ((scores > 0) & (scores <= 1)).all()
    np.testing.assert_array_equal(forest.anomaly_score(np.asfortranarray(X[order])), scores[order])
    np.testing.assert_array_equal(forest.anomaly_score(X[-1:]), scores[-1:])


@needs_hardware
@pytest.mark.xdist_group("most of a GPU")
@pytest.mark.parametrize(("cls", "width"), [(IF, 16), (EIF, 16), (IF, 1000)])
@pytest.mark.parametrize("order", "CF")
def test_more_than_two_to_the_31_cells(cls, width, order):
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 16e9:
        pytest.skip("needs 16 GB of free GPU memory")
    n = 2**31 // width + 1000
    X = cupy.random.default_rng(0).standard_normal(n * width, dtype="f4").reshape((n, width), order=order)
    forest = cls(n_estimators=10, random_state=0).fit(X)
    in_batches, at_once = forest.anomaly_score(X), forest._score(X, choice.open_gpu())
    assert bool((in_batches == at_once).all())
    np.testing.assert_array_equal(at_once[-500:].get(), forest.set_params(device="cpu").anomaly_score(X[-500:].get()))
    del X
    cupy.get_default_memory_pool().free_all_blocks()

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import neighbors

from gpuanom.errors import InputError
from gpuanom.neighbors import KernelDensity
from gpuanom.neighbors.density import gaussian_tiles
from gpuanom.neighbors.density.kernel_shapes import KERNELS, log_volume, standard_deviation
from tests.neighbors import oracle
from tests.neighbors.helpers import close


def within_bound(actual, expected):
    assert not np.isnan(actual).any()
    np.testing.assert_array_equal(np.isinf(actual), np.isinf(expected))
    finite = np.isfinite(expected)
    assert (np.abs(actual[finite] - expected[finite]) <= 1e-5 * np.maximum(1, np.abs(expected[finite]))).all()


@pytest.mark.parametrize(
    ("kernel", "columns", "dtype"),
    [*((kernel, 3, "f8") for kernel in KERNELS), ("gaussian", 3, "f4"), ("gaussian", 37, "f4"), ("linear", 3, "f4")],
)
def test_log_density(device, rng, kernel, columns, dtype):
    X, new = np.split(oracle.clustered(rng, 777, columns, dtype), [700])
    new[:3] *= np.array([[30], [1e4], [1e25]], dtype)
    weights = rng.exponential(size=len(X))
    for given_weights in (None, weights):
        detector = KernelDensity(bandwidth=0.6, kernel=kernel, device=device).fit(X, sample_weight=given_weights)
        within_bound(-detector.training_scores_, oracle.log_density(X, 0.6, kernel, weights=given_weights))
        within_bound(detector.score_samples(new), oracle.log_density(X, 0.6, kernel, new, given_weights))


@pytest.mark.parametrize(
    ("metric", "kernel", "columns", "dtype"),
    [
        ("manhattan", "gaussian", 3, "f4"),
        ("manhattan", "linear", 3, "f8"),
        ("chebyshev", "exponential", 3, "f8"),
        ("chebyshev", "gaussian", 3, "f4"),
    ],
)
def test_log_density_under_other_metrics(device, rng, metric, kernel, columns, dtype):
    X, new = np.split(oracle.clustered(rng, 477, columns, dtype), [400])
    new[:3] *= np.array([[30], [1e4], [1e25]], dtype)
    options = {"bandwidth": 0.6, "kernel": kernel, "metric": metric}
    detector = KernelDensity(**options, device=device).fit(X)
    within_bound(-detector.training_scores_, oracle.log_density(X, **options))
    within_bound(detector.score_samples(new), oracle.log_density(X, new=new, **options))
    close(detector.score_samples(X[1:9]), neighbors.KernelDensity(**options).fit(X).score_samples(X[1:9]), 1e-5)


def test_a_far_row_of_many_columns_has_a_manhattan_density(rng):
    X, new = rng.random((40, 2000), "f4"), np.full((1, 2000), 6e7, "f4")
    scores = KernelDensity(bandwidth=50, metric="manhattan", device="cpu").fit(X).score_samples(new)
    close(scores, -((2000 * 6e7 / 50) ** 2) / 2, 1e-6)


@pytest.mark.parametrize("kernel", ["gaussian", "tophat"])
@pytest.mark.parametrize(("metric", "power"), [("euclidean", 2), ("manhattan", 1), ("chebyshev", np.inf)])
def test_samples_and_rules_follow_the_metric(rng, kernel, metric, power):
    detector = KernelDensity(bandwidth=1, kernel=kernel, metric=metric).fit(np.zeros((2, 3)))
    drawn = detector.sample(40_000, random_state=0)
    # The reference weighs uniform points by the kernel itself.
    points = rng.uniform(-1, 1, (400_000, 3)) * (5 if kernel == "gaussian" else 1)
    radii = np.linalg.norm(points, power, axis=1)
    weights = np.exp(-radii * radii / 2) if kernel == "gaussian" else radii < 1
    deviation = np.average(points**2, axis=0, weights=weights).mean() ** 0.5
    close(drawn.std(), deviation, 0.02)
    close(np.linalg.norm(drawn, power, axis=1).mean(), np.average(radii, weights=weights), 0.02)
    X = rng.normal(size=(1000, 3))
    close(detector.set_params(bandwidth="scott").fit(X).bandwidth_ * deviation, X.std() * 1000 ** (-1 / 7), 0.02)


def test_freshly_compiled_code_scores_as_cached_code_does(tmp_path):
    program = """
import numpy as np, gpuanom
for columns in (4, 23):
    X = np.random.default_rng(0).normal(size=(1000, columns))
    print(gpuanom.KernelDensity(device="cpu").fit(X).training_scores_.tolist())
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (subprocess.check_output([sys.executable, "-c", program], env=environment) for _ in range(2))
    assert list(tmp_path.rglob("kernel_sums*.nbc")) and fresh.split() == cached.split()


@pytest.mark.parametrize(("columns", "bandwidth"), [(8, 0.06), (37, 0.2), (150, 0.3)])
def test_wide_kernels_use_the_tensor_cores(device, rng, monkeypatch, columns, bandwidth):
    monkeypatch.setattr(gaussian_tiles, "FEWEST_POINTS_TO_TRY", 0)
    X, new = np.split(rng.random((341, columns), "f4") + 100, [301])
    new[:3] += np.array([[0.3], [5], [1e25]], "f4")
    weights = rng.exponential(size=len(X))
    detector = KernelDensity(bandwidth=bandwidth, device=device).fit(X, sample_weight=weights)
    within_bound(-detector.training_scores_, oracle.log_density(X, bandwidth, weights=weights))
    within_bound(detector.score_samples(new), oracle.log_density(X, bandwidth, new=new, weights=weights))
    np.testing.assert_array_equal(detector.score_samples(new[5:8]), detector.score_samples(new)[5:8])
    used = any(isinstance(value, gaussian_tiles.GaussianTiles) for value in detector._index.cached.values.values())
    assert used == (device == "cuda")


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel != "cosine"])
def test_equals_scikit_learn_near_the_data(rng, kernel):
    X = rng.normal(size=(300, 3))
    ours, theirs = (kind(bandwidth=1.1, kernel=kernel).fit(X) for kind in (KernelDensity, neighbors.KernelDensity))
    close(ours.score_samples(X), theirs.score_samples(X), 1e-5)
    close(ours.score(X), theirs.score(X), 1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_integrate_to_one_and_know_their_width(kernel):
    end = 25 if kernel in ("gaussian", "exponential") else 1
    axis, step = np.linspace(-end, end, 1001, retstep=True)
    with np.errstate(all="ignore"):
        mass = np.exp(oracle.PROFILES[kernel](np.hypot(axis, axis[:, None])) - log_volume(kernel, 2)) * step**2
    close([mass.sum(), np.sqrt((mass * axis**2).sum())], [1, standard_deviation(kernel, 2)], 1e-3)
    assert np.isfinite([log_volume(kernel, 5000), standard_deviation(kernel, 5000)]).all()


@pytest.mark.parametrize("rtol", [0, 1e-3, 0.5])
def test_pruning_loses_at_most_rtol(device, rng, rtol):
    X = rng.normal(size=(1500, 3))
    detector = KernelDensity(bandwidth=0.2, rtol=rtol, device=device).fit(X)
    lost = oracle.log_density(X, 0.2) + detector.training_scores_
    assert -1e-11 < lost.min() <= lost.max() < np.log1p(rtol) + 1e-11
    assert rtol == 0 or lost.max() > 1e-11


@pytest.mark.parametrize("kernel", ["gaussian", "exponential", "cosine"])
def test_nearest_neighbour_form(device, rng, kernel):
    X, new = np.split(oracle.clustered(rng, 450, 3), [400])
    detector = KernelDensity(bandwidth=0.6, kernel=kernel, n_neighbors=8, device=device).fit(X)
    within_bound(-detector.training_scores_, oracle.log_density(X, 0.6, kernel, k=8))
    within_bound(detector.score_samples(new), oracle.log_density(X, 0.6, kernel, new, k=8))


def test_whole_weights_are_repeats(device, rng):
    X, weights = oracle.clustered(rng, 200, 3), rng.integers(0, 4, 200)
    repeated = np.repeat(X, weights, axis=0)
    weighted = KernelDensity(contamination=0.1, device=device).fit(X, sample_weight=weights)
    plain = KernelDensity(contamination=0.1, device=device).fit(repeated)
    within_bound(-plain.training_scores_, oracle.log_density(repeated, plain.bandwidth_))
    close(np.repeat(weighted.training_scores_, weights), plain.training_scores_)
    close(weighted.training_scores_[weights == 0], plain.anomaly_score(X[weights == 0]))
    close([weighted.bandwidth_, weighted.offset_], [plain.bandwidth_, plain.offset_])


def test_weights_of_any_range(device, rng):
    X, weights = oracle.clustered(rng, 200, 3, "f4"), 10 ** rng.uniform(-80, 0, 200)
    detector = KernelDensity(bandwidth=0.1, device=device).fit(X, sample_weight=weights)
    within_bound(detector.score_samples(X), oracle.log_density(X, 0.1, new=X, weights=weights))


def test_equal_rows_each_leave_out_their_own_weight(device, rng):
    X, weights = np.vstack([rng.normal(size=(100, 3)), [[8, 8, 8]] * 2]), np.append(np.ones(100), [5.5, 1e-6])
    scores = KernelDensity(bandwidth=0.5, device=device).fit(X, sample_weight=weights).training_scores_
    for row in 100, 101:
        others = np.arange(102) != row
        within_bound(-scores[[row]], oracle.log_density(X[others], 0.5, new=X[[row]], weights=weights[others]))


def test_rows_of_no_weight_do_not_move_the_threshold(rng):
    X, detector = rng.normal(size=(1000, 3)), KernelDensity(kernel="tophat", bandwidth=0.7, contamination=0)
    close(detector.fit(X, sample_weight=np.arange(1000) < 500).offset_, detector.fit(X[:500]).offset_)


def test_weights_that_overflow_are_refused():
    with pytest.raises(InputError, match="too large to add up"):
        KernelDensity(contamination=0.1).fit(np.eye(30), sample_weight=1e307)


def test_one_row_with_all_the_weight_is_refused(rng):
    with pytest.raises(InputError, match="no neighbours"):
        KernelDensity().fit(rng.normal(size=(3, 3)), sample_weight=[0, 1, 0])


@pytest.mark.parametrize(("rule", "size"), [("scott", 1000), ("silverman", 1250)])
def test_rules_follow_the_spread_and_ignore_wild_rows(rng, rule, size):
    X = rng.normal(size=(1000, 3)) * 50 + 1e6
    expected = np.sqrt(X.var(axis=0).mean()) * size ** (-1 / 7)
    close(KernelDensity(bandwidth=rule).fit(X).bandwidth_, expected)
    X[:5] *= 1e30
    close(KernelDensity(bandwidth=rule).fit(X).bandwidth_, expected, 0.01)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_cv_is_dragged_by_neither_outliers_nor_repeats(device, rng, kernel):
    def chosen(rows):
        return KernelDensity(bandwidth="cv", kernel=kernel, device=device).fit(rows).bandwidth_

    X = rng.normal(size=(500, 3)) + 20 * rng.integers(0, 2, (500, 1))
    grid = np.geomspace(0.2, 2, 25)
    best = grid[np.argmax([oracle.log_density(X, bandwidth).mean() for bandwidth in grid])]
    clean = chosen(X)
    assert 0.6 < clean * standard_deviation(kernel, 3) / best < 1.2
    close(chosen(np.vstack([X, rng.uniform(-1e3, 1e3, (10, 3))])), clean, 0.2)
    close(chosen(np.vstack([X, X])), clean, 0.05)


def test_rows_of_zero_density_are_flagged(rng):
    X = np.vstack([rng.normal(size=(100, 3)) / 10, rng.uniform(10, 1000, (20, 3))])
    labels = KernelDensity(bandwidth=1, kernel="tophat", contamination=0.01).fit_predict(X)
    assert labels.tolist() == [1] * 100 + [-1] * 20


@given(
    seed=st.integers(0, 2**32),
    rows=st.integers(2, 140),
    log_bandwidth=st.floats(-12, 12),
    kernel=st.sampled_from(KERNELS[:2]),
)
def test_any_bandwidth(device, seed, rows, log_bandwidth, kernel):
    X, bandwidth = np.random.default_rng(seed).standard_cauchy((rows, 3)), 10**log_bandwidth
    detector = KernelDensity(bandwidth=bandwidth, kernel=kernel, device=device).fit(X)
    within_bound(-detector.training_scores_, oracle.log_density(X, bandwidth, kernel))


@pytest.mark.parametrize(("kernel", "variance"), [("gaussian", 4), ("tophat", 1)])
def test_samples_follow_the_density(kernel, variance):
    density = KernelDensity(bandwidth=2, kernel=kernel).fit([[0, 0], [100, 0], [100, 0]], sample_weight=[1, 1, 2])
    rows = density.sample(20_000, random_state=0)
    far = rows[:, 0] > 50
    assert far.mean() == pytest.approx(0.75, abs=0.01)
    close(np.cov((rows - np.outer(far, [100, 0])).T), variance * np.eye(2), 0, 0.05 * variance)
    with pytest.raises(NotImplementedError, match="'linear'"):
        density.set_params(kernel="linear").fit(rows[:9]).sample()

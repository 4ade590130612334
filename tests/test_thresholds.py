"""Flagging thresholds and fences."""

import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuanom import GLOSH, ExtendedIsolationForest, IsolationForest, KernelDensity, LocalOutlierFactor, NeighborDistance
from gpuanom.core import fences
from gpuanom.core.quantiles import flagging_threshold
from gpuanom.inputs.dask.quantile import exact_threshold
from gpuanom.model.catalog import DETECTORS, detector_class


def fence(column, center):
    return fences.fences(column[None], np.array([center], float))[0]


def side_fences(column, center):
    return fences.side_fences(column[None], np.array([center], float))[0]


def test_without_ties_the_threshold_is_the_quantile(rng):
    scores = rng.random(1001)
    for contamination in (0, 1e-6, 0.01, 0.1234, 0.5):
        assert flagging_threshold(scores, contamination) == pytest.approx(np.quantile(scores, 1 - contamination))


@pytest.mark.parametrize(
    ("counts", "contamination", "expected"),
    [
        ({1: 980, 3: 20}, 0.01, 2),  # the strangest rows tie
        ({1: 980, np.inf: 20}, 0.01, 1),
        ({1: 980, np.nextafter(1, 2): 20}, 0.01, 1),
        ({1: 980, 3: 20}, 0, 3),
        ({1: 980, 3: 18, 4: 2}, 0.01, 2),  # 20 is nearer to 10 than 2 is
        ({1: 980, 3: 12, 4: 8}, 0.01, 3),  # 8 is nearer than 20
        ({3: 1000}, 0.01, 3),
        ({3: 400, 4: 1}, 0.5, 3),
        ({1: 5, 3: 994, 4: 1}, 0.1, 3),  # the majority is not flagged
    ],
)
def test_tied_scores(counts, contamination, expected):
    values, weights = np.array(list(counts), float), np.array(list(counts.values()))
    scores = values.repeat(weights)
    assert flagging_threshold(scores, contamination) == expected
    assert flagging_threshold(np.append(values, 9), contamination, np.append(weights, 0.0)) == expected
    assert exact_threshold(da.from_array(scores, 300), contamination) == expected


@given(st.lists(st.sampled_from([-0.0, 0.0, 1, 2, 2.5, 7, np.inf]), min_size=1, max_size=40), st.floats(0, 0.5))
def test_arrays_weights_and_dask_agree(scores, contamination):
    scores = np.array(scores, float)
    threshold, (values, weights) = flagging_threshold(scores, contamination), np.unique(scores, return_counts=True)
    assert threshold == flagging_threshold(values, contamination, weights.astype(float))
    assert threshold == exact_threshold(da.from_array(scores, 15), contamination)
    assert (scores > threshold).any() or len(values) == 1 or contamination < 1e-9


@pytest.mark.parametrize("kind", [IsolationForest, ExtendedIsolationForest, LocalOutlierFactor])
@pytest.mark.parametrize("contamination", [0.01, "auto"])
def test_estimators_flag_rows_that_tie_at_the_top(kind, contamination, rng):
    X = rng.standard_normal((2000, 3))
    X[:40] = -9999
    seed = {} if kind is LocalOutlierFactor else {"random_state": 0}
    assert (kind(contamination=contamination, **seed).fit_predict(X)[:40] == -1).all()


@pytest.mark.parametrize("kind", [IsolationForest, LocalOutlierFactor, KernelDensity, GLOSH, NeighborDistance])
def test_contamination_zero_flags_only_rows_stranger_than_all(kind, rng):
    X = rng.random((300, 3))
    options = {"tail_guard": True, "random_state": 0} if kind is IsolationForest else {}
    detector = kind(contamination=0, **options)
    assert (detector.fit_predict(X) == 1).all()
    assert detector.set_params(**{} if options else {"novelty": True}).predict([[50, 50, 50]]) == -1


@pytest.mark.parametrize("kind", [GLOSH, NeighborDistance])
def test_rounding_on_a_regular_grid_flags_nothing(kind):
    X = np.arange(1000)[:, None] * 0.1
    assert (kind().fit_predict(X)[20:-20] == 1).all()


HONEST = {
    "normal": lambda rng, n: rng.normal(50, 5, n),
    "exponential": lambda rng, n: rng.exponential(1, n),
    "lognormal": lambda rng, n: rng.lognormal(0, 1, n),
    "boolean": lambda rng, n: rng.random(n) < 0.01,
    "counts": lambda rng, n: rng.poisson(0.05, n),
    "mostly zero": lambda rng, n: np.where(rng.random(n) < 0.01, rng.uniform(1, 10, n), 0),
}


@pytest.mark.parametrize("kind", HONEST)
@pytest.mark.parametrize("count", [3, 10, 50, 1000, 50_000])
def test_honest_values_lie_inside_the_fence(kind, count, rng):
    column = HONEST[kind](rng, count).astype(float)
    center = np.median(column)
    below, above = side_fences(column, center)
    assert max(below, above) <= fence(column, center)
    assert ((column < center - below) | (column > center + above)).sum() <= count // 20_000


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("zeros", "bad"), [(0, 0), (0, 20), (0, 400), (0.8, 20)])
def test_a_long_tail_does_not_set_the_other_side_s_fence(sign, zeros, bad, rng):
    column = rng.lognormal(4, 1.5, 10_000) * (rng.random(10_000) >= zeros)
    column[:bad] = -9999
    short, long = side_fences(sign * column, sign * np.median(column))[::sign]
    assert 55 < short < 999 and long > np.quantile(column, 0.999)


def test_many_different_values_are_no_sentinel(rng):
    fees_and_purchases = rng.uniform(1, 3, 20_000) * np.resize([0] * 196 + [1, 1, 1, 100], 20_000)
    assert fence(fees_and_purchases, 0.0) > 300
    sales_and_payouts = np.append(rng.lognormal(4, 1.5, 20_000), -rng.uniform(1000, 3000, 150))
    assert side_fences(sales_and_payouts, np.median(sales_and_payouts))[0] > 3100


def test_rounding_around_the_usual_value_sets_no_fence():
    column = np.repeat([0.3, 0.1 + 0.2, 0.5], [9600, 300, 100])
    assert min(side_fences(column, 0.3)) > 1e-7 and side_fences(column, 0.3)[1] > 0.2


@pytest.mark.parametrize(("honest", "bad"), [(50, 5), (50, 20), (1000, 80)])
def test_a_sentinel_in_a_mostly_zero_column_does_not_set_its_own_fence(honest, bad, rng):
    column = np.concatenate([np.zeros(9000), rng.lognormal(3, 0.5, honest), np.full(bad, 9999)])
    assert column[:-bad].max() < fence(column, 0.0) < 999


@pytest.mark.parametrize(("count", "bad", "value"), [(100_000, 10, 10), (10_000, 300, -9999), (60, 1, 10), (8, 1, 1e3)])
def test_bad_values_in_the_sample_do_not_set_their_own_fence(count, bad, value, rng):
    column = rng.standard_normal(count)
    column[:bad] = value
    assert np.abs(column[bad:]).max() < fence(column, 0.0) < abs(value)


@given(st.lists(st.floats(), max_size=60), st.floats(allow_nan=False, allow_infinity=False))
@pytest.mark.filterwarnings("error")
def test_a_fence_is_finite_and_zero_only_for_a_constant_column(values, center):
    column = np.array([*values, np.nan])
    found = fence(column, center)
    for own in found, *side_fences(column, center):
        assert np.isfinite(own) and (own > 0) == (column[np.isfinite(column)] != center).any()


def test_a_sparse_column_s_few_exceptions_lie_inside_its_fence():
    assert fence(np.append(np.zeros(1000), [0.01, 80]), 0.0) > 80
    assert fence(np.append(np.full(1000, np.nan), [10] * 9 + [10.01, 10.02, 25]), 10.0) > 15


def test_the_tail_guard_starts_at_the_fence(rng):
    X = rng.standard_normal((2001, 1))
    center = np.median(X)
    new = center + fence(X[:, 0], center) * np.array([[0.999], [2]])
    guarded, plain = (IsolationForest(tail_guard=on, random_state=0).fit(X).anomaly_score(new) for on in (True, False))
    np.testing.assert_allclose(guarded, plain ** [1, 0.5], rtol=1e-6)


def test_a_large_tie_at_the_top_is_explained(rng):
    with pytest.warns(UserWarning, match="30% of the rows tie"):
        assert 1 < flagging_threshold(np.repeat([1.0, 2.0], [700, 300]), 0.001) < 2


OTHER_VALUES = {
    "n_estimators": 7, "max_samples": 9, "max_features": 1, "bootstrap": True, "max_depth": 2, "tail_guard": True,
    "extension_level": 1, "random_state": 5, "n_neighbors": 3, "method": "largest", "metric": "manhattan", "p": 1,
    "bandwidth": 9.0, "kernel": "linear", "rtol": 0.5, "min_samples": 2, "min_cluster_size": 30,
}  # fmt: skip


@pytest.mark.parametrize("name", DETECTORS)
def test_changed_parameters_change_no_score_until_the_next_fit(rng, name):
    (X, new), detector = rng.normal(size=(2, 300, 3)), detector_class(name)()
    detector.set_params(**{"novelty": True} if detector.compares_distances else {}).fit(X)
    scores = detector.anomaly_score(new)
    detector.set_params(**{key: value for key, value in OTHER_VALUES.items() if key in detector.get_params()})
    for own in detector, pickle.loads(pickle.dumps(detector)), detector.from_state(detector.to_state(), "cpu"):
        assert np.array_equal(own.anomaly_score(new), scores)
    assert not np.array_equal(detector.fit(X).anomaly_score(new), scores)


def test_a_model_that_does_not_record_its_fitted_method_takes_the_parameter(rng, monkeypatch):
    X = rng.normal(size=(100, 3))
    detector = NeighborDistance(method="largest", novelty=True).fit(X)
    with monkeypatch.context() as patch:
        patch.setattr(detector, "_as_fitted", {})  # as 0.2.0 saved it
        pickled, state = pickle.dumps(detector), detector.to_state()
    for own in pickle.loads(pickled), detector.from_state(state, "cpu"):
        assert np.array_equal(own.anomaly_score(X), detector.anomaly_score(X))

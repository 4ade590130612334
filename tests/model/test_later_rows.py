"""A small sample's threshold holds for later rows as well as for the fitted ones."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuanom
from gpuanom.model.catalog import DETECTORS
from gpuanom.model.stages.later_rows import LaterRows
from tests.conftest import needs_gpu
from tests.model.helpers import gaussian, mixed

VALUES = {
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "sparse": lambda rng, shape: (rng.random(shape) < 0.02) * rng.lognormal(size=shape),
    "categories": lambda rng, shape: np.char.add("v", rng.zipf(1.5, shape).astype(str)),
}


def uncorrected(model):
    return replace(model, stages=tuple(stage for stage in model.stages if not isinstance(stage, LaterRows)))


@pytest.mark.parametrize(
    ("detector", "kind", "shape"),
    [
        *((detector, "gaussian", (120, 60)) for detector in DETECTORS),
        ("iforest", "sparse", (100, 60)),
        ("knn", "sparse", (100, 60)),
        ("iforest", "categories", (2000, 3)),
    ],
)
def test_later_rows_are_flagged_about_as_often_as_fitted_ones(rng, detector, kind, shape):
    shares = []
    for _ in range(4):  # A threshold from 120 rows is itself uncertain by 4 points.
        sample, later = (pd.DataFrame(VALUES[kind](rng, (n, shape[1]))).add_prefix("x") for n in (shape[0], 1000))
        model = gpuanom.fit(sample, detector=detector, contamination=0.2)
        assert (model.predict(sample) < 0).mean() == pytest.approx(0.2, abs=0.011)  # a row may tie
        shares.append([(own.predict(later) < 0).mean() for own in (model, uncorrected(model))])
    corrected, as_fitted = np.mean(shares, axis=0)
    assert 0.1 < corrected < 0.28 < as_fitted


@pytest.mark.parametrize("detector", ["iforest", "eif", "lof"])
@pytest.mark.parametrize(("rows", "errors"), [(30, 0), (30, 1), (250, 0), (250, 2)])
def test_a_later_gross_error_is_flagged_even_if_the_sample_held_some(rng, detector, rows, errors):
    sample, later = gaussian(rng, rows, 40), gaussian(rng, 5, 40)
    sample.iloc[:errors, 0] = later["x0"] = -9999
    assert (gpuanom.fit(sample, detector=detector).predict(later) < 0).all()


def test_rare_values_in_a_few_percent_of_the_rows_are_allowed_for(rng):
    def table(count):
        amounts = (rng.random((count, 80)) < 0.001) * rng.lognormal(3, 1, (count, 80))
        return gaussian(rng, count, 4).join(pd.DataFrame(amounts).add_prefix("fee"))

    model, later = gpuanom.fit(table(1000)), table(5000)
    assert (model.predict(later) < 0).mean() < 0.02 < (uncorrected(model).predict(later) < 0).mean()


@pytest.mark.parametrize(("column", "value"), [("x2", 500.0), ("x3", np.nan)])
def test_different_one_off_faults_in_the_sample_do_not_hide_later_ones(rng, column, value):
    sample, later = gaussian(rng, 100, 4), gaussian(rng, 50, 4).assign(**{column: value})
    sample.loc[0, "x0"], sample.loc[1, "x1"] = np.nan, -9999
    assert (gpuanom.fit(sample).predict(later) < 0).all()


def test_fitted_rows_keep_their_scores_however_they_are_stored(rng):
    sample = gaussian(rng, 100, 30).assign(state=rng.choice(["on", "off"], 100), zero=0.0)
    sample.loc[::9, "x1"] = np.nan
    model = gpuanom.fit(sample, detector="eif")
    stored = sample.astype({"x0": "f4", "x1": "Float64", "state": "category"}).assign(zero=-0.0)[::-1]
    assert model.anomaly_score(stored).equals(uncorrected(model).anomaly_score(stored))
    assert np.array_equal(np.sort(model.anomaly_score(sample)), model.sample_scores)


def test_fitted_and_later_infinities_tie_at_the_top(rng):
    sample, later = gaussian(rng, 100, 30), gaussian(rng, 3, 30)
    sample.loc[0, "x0"], later["x1"] = np.inf, [-np.inf, 1e300, 50]
    model = gpuanom.fit(sample)
    scores = model.anomaly_score(later)
    assert model.anomaly_score(sample)[0] == scores[0] > scores[1] > model.threshold > scores[2]


def test_a_large_sample_is_fitted_only_once(rng):
    assert not any(isinstance(stage, LaterRows) for stage in gpuanom.fit(gaussian(rng, 1000)).stages)


def test_parameters_that_only_the_whole_sample_allows_give_no_warning(rng, recwarn):
    gpuanom.fit(gaussian(rng, 21), detector="iforest,lof", params={"max_samples": 21}, contamination=0)
    assert not recwarn.list


@settings(max_examples=25)
@given(st.integers(2, 40), st.integers(1, 12), st.sampled_from(["iforest", "knn"]), st.integers(0, 2**16))
def test_the_correction_keeps_the_order_and_never_raises_a_score(rows, width, detector, seed):
    rng = np.random.default_rng(seed)
    sample, later = (pd.DataFrame(rng.standard_t(1, (n, width))).add_prefix("x") for n in (rows, 200))
    model = gpuanom.fit(sample, detector=detector, params={"n_neighbors": 1} if detector == "knn" else None)
    before, after = (own.anomaly_score(later).to_numpy() for own in (uncorrected(model), model))
    assert (after <= before + 1e-9).all()
    assert (np.diff(after[np.lexsort((after, before))]) >= -1e-9).all()
    assert np.array_equal(pickle.loads(pickle.dumps(model)).anomaly_score(later), after)


@needs_gpu
def test_a_gpu_gives_the_same_corrected_scores(rng):
    rows = mixed(rng, 400)
    model = gpuanom.fit(rows[:100], by="device", device="cpu")
    assert not model.anomaly_score(rows).equals(uncorrected(model).anomaly_score(rows))
    assert replace(model, device="cuda").anomaly_score(rows).equals(model.anomaly_score(rows))

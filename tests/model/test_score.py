"""The table score: a calibrated sum of surprises."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

import gpuanom
from gpuanom.device import CPU, choose_device, to_host
from gpuanom.errors import InputError
from gpuanom.model.catalog import DETECTORS
from gpuanom.model.surprise import Surprise
from tests.conftest import needs_gpu
from tests.data import NSL_KDD, needs_real_data
from tests.jobs.lakes import scores_in
from tests.model.helpers import fitted, gaussian, mixed, ranks


@pytest.mark.parametrize("detector", [*DETECTORS, "iforest,knn"])
def test_one_fitted_row_in_ten_to_the_s_scores_s(detector, tmp_path, rng):
    frame = gaussian(rng, 10_000).assign(kind=rng.choice(list("abcd"), 10_000, p=[0.6, 0.3, 0.09, 0.01]))
    model = fitted(tmp_path, frame, detector=detector)
    scores = model.anomaly_score(frame)
    assert [(scores >= s).mean() * 10**s for s in (0.5, 1, 2, 3)] == pytest.approx([1] * 4, rel=0.15)
    farther = model.anomaly_score(frame[:1].loc[[0] * 6].assign(x0=[200, 1e3, 1e6, 1e30, 1e200, np.inf]))
    assert (np.diff([scores.max(), *farther]) > 0).all() and np.isfinite(farther).all()


@given(st.lists(st.floats(allow_nan=False) | st.integers(0, 3).map(float), min_size=1, max_size=300))
def test_any_surprise_curve_rises_and_is_the_same_on_a_gpu(measures):
    curve, probes = Surprise.fit(np.array(measures)), np.sort([*measures, -np.inf, -1.5, 0.5, 7, np.inf])
    surprises = curve(probes, CPU)
    assert surprises[0] == 0 and np.isfinite(surprises).all() and (np.diff(surprises) >= -1e-12).all()
    gpu = choose_device("cuda")
    np.testing.assert_array_equal(to_host(curve(gpu.put(probes), gpu)), surprises)


def test_gross_errors_in_the_sample_do_not_hide_each_other(tmp_path, rng):
    frame = gaussian(rng, 100_000, 16)
    frame.loc[:9, "x0"] = 100
    assert ranks(fitted(tmp_path, frame).anomaly_score(frame))[:10].max() <= 30
    unguarded = fitted(tmp_path, frame, params={"tail_guard": False})
    assert np.median(ranks(unguarded.anomaly_score(frame))[:10]) > 100


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize(("columns", "value"), [(["x0", "x1", "x2"], -9999.0), (["x0"], np.inf)])
def test_rows_that_tie_at_the_top_are_flagged(detector, columns, value, tmp_path, rng):
    frame = gaussian(rng, 3000)
    frame.loc[:59, columns] = value
    assert (fitted(tmp_path, frame, detector=detector).predict(frame)[:60] == -1).all()


def test_a_constant_column_may_be_rounded_but_not_left(tmp_path, rng):
    frame = gaussian(rng, 2000).assign(rate=0.3)
    model = fitted(tmp_path, frame)
    assert model.anomaly_score(frame.astype({"rate": "f4"})).equals(model.anomaly_score(frame))
    assert (model.predict(frame.assign(rate=0.31)) == -1).all()


def test_a_missing_value_is_as_surprising_as_it_was_rare(tmp_path, rng):
    frame = gaussian(rng, 20_000, 6)
    frame.loc[::3, "x0"], frame.loc[::40, ["x1", "x2"]], frame.loc[7::40, "x3"] = np.nan, np.nan, np.nan
    model = fitted(tmp_path, frame)

    def without(*names):
        return frame[1:2].assign(**dict.fromkeys(frame, 50.0) | dict.fromkeys(names, np.nan))

    scores = [model.anomaly_score(without(*names)).item() for names in ([], ["x0"], ["x1"], ["x1", "x3"], ["x4"])]
    assert (np.diff(scores) > 0).all() and scores[-1] > model.threshold
    assert model.anomaly_score(without("x1", "x2")).item() == pytest.approx(scores[2], abs=0.02)
    assert model.anomaly_score(without("x4", "x5")).item() == pytest.approx(scores[4], abs=0.02)
    assert model.score_rows(without("x4").to_dict("records"))[0]["reasons"] == [
        "x4 is missing (never missing when fitted)"
    ]


def test_the_threshold_moves_without_a_new_fit(tmp_path, rng):
    frame = gaussian(rng, 2000)
    model, path = fitted(tmp_path, frame), tmp_path / "fitted.parquet"
    result = gpuanom.score(path, tmp_path / "out", model=model, contamination=0.1, report=False)
    assert result.flagged == 200 and result.model.threshold == gpuanom.fit(path, contamination=0.1).threshold
    assert result.model.anomaly_score(frame).equals(model.anomaly_score(frame))
    clean = model.with_contamination(0)
    assert (clean.predict(frame) == 1).all() and clean.predict(frame[:1].assign(x0=120)).item() == -1
    with pytest.raises(InputError, match="`contamination` must be"):
        model.with_contamination(0.9)


def test_several_detectors_each_catch_what_the_other_misses(tmp_path, rng):
    along = rng.uniform(0, 100, 5000)
    frame = pd.DataFrame({"a": along, "b": along + rng.normal(0, 0.5, 5000)})
    frame.loc[0], frame.loc[1:40] = (45, 55), rng.normal(115, 0.001, (40, 2))
    found = {
        name: ranks(fitted(tmp_path, frame, detector=name.split()).anomaly_score(frame))[:2] <= 100
        for name in ("iforest", "knn", "iforest knn")
    }
    assert [own.tolist() for own in found.values()] == [[False, True], [True, False], [True, True]]


def test_the_inner_detector_refuses_columns_that_it_was_not_fitted_on(tmp_path, rng):
    frame = gaussian(rng, 500)
    with pytest.raises(InputError, match=r"x0 \(standardised\)"):
        fitted(tmp_path, frame, detector="knn").detector.predict(frame)
    assert (fitted(tmp_path, frame).detector.predict(frame) == 1).mean() > 0.7


@pytest.mark.parametrize("detector", ["iforest", "eif", "lof", "kde,glosh,knn"])
def test_every_way_to_score_agrees(detector, device, tmp_path, rng):
    frame = mixed(rng, 600)
    model = fitted(tmp_path, frame, detector=detector, by=["device", "hour(ts)"], contamination=0.05)
    expected, out = model.anomaly_score(frame).to_numpy(), tmp_path / "out"
    result = gpuanom.score(tmp_path / "fitted.parquet", out, model=model, device=device)
    tolerance = 0 if "f" in detector[:3] and detector != "lof" else 1e-4
    np.testing.assert_allclose(scores_in(out)["anomaly_score"], expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(result.model.explain(frame[:40]), model.explain(frame[:40]), atol=1e-3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).anomaly_score(frame), expected)
    records = pa.table(frame).to_pylist()
    for record in records:
        record |= {"ts": record["ts"].isoformat(), "single": round(record["single"], 1)}
    served = model.score_rows(records)
    np.testing.assert_allclose([row["anomaly_score"] for row in served], expected, rtol=0, atol=tolerance / 100)
    assert result.flagged >= 5
    for row in result.top.to_pylist()[: result.flagged]:
        assert "; ".join(served[row["source_row"]]["reasons"]) == row["reasons"]


def test_served_rows_take_any_spelling_of_a_value(tmp_path, rng):
    frame = gaussian(rng, 500, 2).assign(wait=pd.to_timedelta(rng.integers(1, 99, 500), "s"))
    model = fitted(tmp_path, frame)
    plain, spelled = {"x0": 50, "x1": 51.5, "wait": 30}, {"X0": "50", "x1": 51.5, "wait": pd.Timedelta(30, "s")}
    assert model.score_rows([plain]) == model.score_rows([spelled]) and model.score_rows([]) == []
    assert model.score_rows([dict.fromkeys(plain)]) == [{"anomaly_score": None, "is_anomaly": False, "reasons": []}]
    assert model.score_rows([plain | {"wait": 9000}])[0]["reasons"][0].startswith("wait = 9000 s (usually 1 s to")
    for rows, message in (([{"x0": 1}], "'wait'"), (plain, "list of dict"), ([plain | {"x1": "high"}], "'x1'.*'high'")):
        with pytest.raises(InputError, match=message):
            model.score_rows(rows)


@needs_real_data
def test_categories_find_the_intrusions():
    logs = pd.read_parquet(NSL_KDD)
    assert average_precision_score(logs["label"], gpuanom.fit(NSL_KDD, exclude="label").anomaly_score(logs)) >= 0.65


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"by": "site"}, {"detector": "knn"}], ids=str)
def test_denormal_columns_score_the_same_on_a_gpu(options, tmp_path, rng):
    frame = gaussian(rng, 400, 2).assign(tiny=rng.normal(0, 1e-41, 400)).astype("f4").assign(site=["a", "b"] * 200)
    frame.loc[7, "tiny"] = np.float32(5e-39)
    on_cpu = fitted(tmp_path, frame, **options)
    on_gpu = replace(on_cpu, device="cuda")
    assert on_gpu.anomaly_score(frame).equals(on_cpu.anomaly_score(frame)) and on_gpu.predict(frame)[7] == -1
    np.testing.assert_allclose(on_gpu.explain(frame[:9]), on_cpu.explain(frame[:9]), atol=1e-6)


def test_the_score_keeps_rising_between_the_fitted_values_and_the_fence(rng, device):
    model = gpuanom.fit(pd.DataFrame(rng.uniform(0, 100, (2000, 4)), columns=list("abcd")), device=device)
    later = pd.DataFrame({"a": [100.0, 110, 130, 160, 190, 250, 1e4], "b": 50, "c": 50, "d": 50})
    scores = model.anomaly_score(later)
    assert (np.diff(scores) > 0).all() and scores[3] > model.threshold
    assert model.explain(later).idxmax(axis=1)[3:].tolist() == ["a"] * 4


def test_a_rows_score_does_not_depend_on_the_others_in_the_call(rng):
    frame = pd.DataFrame({"x": rng.normal(size=900), "kind": ["a", "b", None] * 300, "rate_id": [1, 2, 3] * 300})
    model = gpuanom.fit(frame)
    rows = [(np.nan, 2.0), ("a", "2"), (pd.NA, None), (None, np.nan)]
    rows = [{"x": 0, "kind": kind, "rate_id": rate} for kind, rate in rows]
    assert model.score_rows(iter(rows)) == [model.score_rows([row])[0] for row in rows]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sentinel_on_the_short_side_of_a_skewed_column_ranks_first(rng, device, sign):
    amounts = rng.lognormal(4, 1.5, 3000)
    amounts[:60] = -9999
    table = pa.table({"amount": sign * amounts, "load": rng.normal(size=3000)})
    model = gpuanom.fit(table, params={"n_estimators": 20}, device=device)
    scores = model.anomaly_score(table).to_numpy()
    assert scores[:60].min() > np.quantile(scores[60:], 0.999)
    assert (model.explain(table[:60]).to_pandas().idxmax(axis=1) == "amount").all()
    (row,) = model.score_rows([{"amount": sign * -2000, "load": 0}])
    assert row["anomaly_score"] > 1.5 and abs(model.profile.low[0] + model.profile.high[0]) > 1000


@pytest.mark.parametrize(("detector", "copies"), [("kde", 2), ("knn", 10)])
def test_a_table_that_was_loaded_several_times_gives_the_same_alarms(rng, detector, copies):
    fitted, later = (pd.DataFrame(rng.normal(size=(1000, 8))).add_prefix("x") for _ in range(2))
    once, again = (gpuanom.fit(pd.concat([fitted] * own, ignore_index=True), detector=detector) for own in (1, copies))
    assert (once.predict(later) != again.predict(later)).mean() < 0.005


@pytest.mark.parametrize("detector", ["knn", "kde", "glosh"])
@pytest.mark.parametrize(("rows", "copies"), [(1200, 2), (1000, 10), (300, 30)])
def test_copies_raise_no_alarms_when_the_table_exceeds_the_reference_sample(rng, detector, rows, copies):
    fitted, later = (pd.DataFrame(rng.normal(size=(n, 8))).add_prefix("x") for n in (rows, 4000))
    model = gpuanom.fit(pd.concat([fitted] * copies, ignore_index=True), detector=detector, reference_rows=2000)
    assert (model.predict(later) < 0).mean() < 0.025


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("values", [[98, 103, 1e4, 95], [98, 103, 1e4, 95, 108], [98, 103, -1e6]])
@pytest.mark.filterwarnings("ignore:.*other rows")
def test_a_gross_error_is_found_among_a_handful_of_rows(detector, values):
    frame = pd.DataFrame({"load": values})
    assert np.flatnonzero(gpuanom.fit(frame, detector=detector).predict(frame) < 0).tolist() == [2]


def test_a_balanced_design_keeps_its_repeats():
    settings = np.repeat(np.indices((6, 6, 4)).reshape(3, -1).T, 30, axis=0)
    frame = pd.DataFrame(np.vstack([[2.5, 2, 1], settings])).add_prefix("x")
    assert gpuanom.fit(frame, detector="knn").anomaly_score(frame).idxmax() == 0

"""The report's parts for a model that was fitted with `by`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuanom.findings import page
from gpuanom.jobs import series as fetching
from gpuanom.model.series import Series
from tests.findings.helpers import Page, job

DEVICES, STEP = 4, 600


def fleet(rng, count=8000):
    """Each device has its own level, and reports every ten minutes."""
    devices, seconds = np.arange(count) % DEVICES, np.arange(count) // DEVICES * STEP
    return {
        "device": np.array([f"d{at}" for at in devices], object),
        "ts": pa.array(seconds, pa.timestamp("s")),
        "load": 100.0 * (1 + devices) + rng.normal(size=count),
    }


@pytest.fixture
def plotted(monkeypatch):
    seen, series_chart = [], page.series_chart
    monkeypatch.setattr(page, "series_chart", lambda own, *words: seen.append(own) or series_chart(own, *words))
    return seen


def test_a_large_group_s_evidence_outranks_a_small_group_s_luck(tmp_path, rng):
    columns = fleet(rng)
    model = job(tmp_path, columns, by="device").model
    assert "No group has a higher flagged share" in Page(job(tmp_path, model=model)).text
    columns["load"][1:2000:DEVICES] += 50
    columns["load"][[0, 4, 8]] += 50
    columns["device"][12::DEVICES], columns["load"][12::DEVICES] = "new", 250
    text = Page(job(tmp_path, columns, model=model)).check().text
    listed = text.partition("group rows flagged share ")[2].partition("Scores")[0]
    assert listed.startswith("device = d1 2,000 5") and "d0" not in listed
    assert "4 groups that the model knows" in text and "never saw: 1,997 rows" in text


def test_a_plot_goes_by_the_fitted_clock_and_keys_whatever_a_file_s_types(tmp_path, rng, plotted):
    columns = fleet(rng)
    columns["device"] = pa.array(np.arange(8000) % DEVICES).cast("string")
    columns["ts"] = columns["ts"].cast(pa.timestamp("s", "Asia/Tokyo"))
    model = job(tmp_path, columns, by=["device", "hour(ts)"], report=False).model
    columns["load"][4002], columns["device"] = 330, (np.arange(8000) % DEVICES).astype(float).astype(str)
    job(tmp_path, columns, model=model)
    assert plotted[0].time == 1000 * STEP and plotted[0].write_time(0) == "1970-01-01 09:00"
    assert (plotted[0].lows > 290).all() and (plotted[0].highs < 310).all()


def test_a_plot_s_ticks_differ_in_a_narrow_range():
    values = 40.7128 + np.arange(5) * 1e-5
    chart = page.series_chart(Series(np.arange(5.0), values, values, values, 0, values[0], pa.timestamp("s")), "", "")
    assert [tick.text for tick in chart.y_ticks][:2] == ["40.7128", "40.71281"]


@pytest.mark.parametrize("by", [["device", "hour(ts)"], ["device"]])
def test_a_top_row_is_plotted_in_its_own_series_across_files(tmp_path, rng, plotted, by):
    columns = fleet(rng)
    columns["load"][4002] = 330
    (tmp_path / "in").mkdir()
    for index in range(20):
        pq.write_table(pa.table(columns).slice(400 * index, 400), tmp_path / "in" / f"{index:02}.parquet")
    result = job(tmp_path, by=by)
    series, own = plotted[0], slice(2, None, DEVICES)
    assert (series.time, series.value) == (1000 * STEP, 330)
    assert (series.times[0], series.times[-1]) == (760 * STEP, 1239 * STEP)
    assert (series.values == columns["load"][own][(series.times // STEP).astype(int)]).all()
    assert (series.lows > 293).all() and (series.highs < 307).all()
    assert "#1: load for device = d2" in Page(result).check().text


@pytest.mark.parametrize(
    ("kind", "time"), [(pa.string(), "1970-01-07 22:40"), (pa.timestamp("ms", "Asia/Tokyo"), "1970-01-08 07:40")]
)
def test_a_time_key_alone_makes_one_series_whatever_its_type(tmp_path, rng, plotted, kind, time):
    columns = {"ts": pa.array(np.arange(2000) * STEP, pa.timestamp("s")).cast(kind), "load": rng.normal(size=2000)}
    columns["load"][1000], columns["load"][1001] = 40, np.nan
    text = Page(job(tmp_path, columns, by="hour(ts)", where="load > 0")).check().text
    assert f"At {time}, " in text and plotted[0].value == 40 and plotted[0].values.min() > 0


def test_the_rows_read_for_a_series_do_not_grow_with_the_table(tmp_path, rng, monkeypatch):
    read, read_windows = [], fetching._read_windows
    monkeypatch.setattr(fetching, "WINDOW_ROWS", 300)
    monkeypatch.setattr(fetching, "_read_windows", lambda *own: read.append(own[1][0].n_rows) or read_windows(*own))
    (tmp_path / "in").mkdir()
    for count in (2000, 20_000):
        columns = fleet(rng, count)
        columns["load"][1002] = 9000
        pq.write_table(pa.table(columns), tmp_path / "in" / "a.parquet", row_group_size=200)
        job(tmp_path, by=["device", "hour(ts)"], top=1)
        assert sum(read) == 800
        read.clear()

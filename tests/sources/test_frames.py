"""A frame gives the model and the scores of the same rows in a Parquet file."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpuanom
from gpuanom.errors import InputError, OutputError
from gpuanom.jobs import score
from gpuanom.sources import dask_frames
from tests.jobs.lakes import FAST, changed, job, thirds, trips, write
from tests.test_inputs import cudf  # noqa: F401

TABLE = trips()
SMALL = {"params": FAST["params"]}
FRAMES = {
    "pandas": lambda: TABLE.to_pandas().set_axis(range(5, 1805, 2)),
    "categories": lambda: TABLE.to_pandas().astype({"driver": "category"}),
    "polars": lambda: pl.from_arrow(TABLE),
    "chunks": lambda: pa.concat_tables(thirds(TABLE)),
    "batch": lambda: TABLE.to_batches()[0],
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_scores_as_parquet_does(tmp_path, kind):
    options = {"where": "seats > 1", "by": "driver", "keep": "driver"}
    got = job(FRAMES[kind](), tmp_path / "got", **options)
    expected = job(write(tmp_path / "in", [TABLE]), tmp_path / "expected", **options)
    assert got.drop_columns("source_file").to_pydict() == expected.drop_columns("source_file").to_pydict()


def test_a_cudf_frame_scores_as_pandas_does(tmp_path, cudf):  # noqa: F811
    frame = TABLE.to_pandas()
    assert job(cudf.DataFrame(frame), tmp_path / "got", device="cpu") == job(frame, tmp_path / "expected", device="cpu")


def test_a_frame_is_evaluated_as_parquet_is(tmp_path):
    table = TABLE.append_column("label", pa.array(TABLE["fare"].to_numpy() > 85))
    results = [
        gpuanom.evaluate(data, label="label", detectors="iforest", seeds=1, **SMALL)
        for data in (table.to_pandas(), write(tmp_path, [table]))
    ]
    assert results[0].trials[0].runs[0].metrics == results[1].trials[0].runs[0].metrics


def test_a_job_resumes_only_on_the_same_frame(tmp_path, monkeypatch):
    frame = FRAMES["categories"]()
    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(score, "top_rows", lambda *_: 1 / 0)
        job(frame, tmp_path)
    one_cell = frame.assign(fare=frame.fare.mask(frame.index == 500, 1.0))
    renamed = frame.assign(driver=frame.driver.cat.rename_categories({"bo": "al"}))
    for other in one_cell, renamed, frame[::-1].reset_index(drop=True):
        with pytest.raises(OutputError, match="differs in: inputs"):
            job(other, tmp_path)
    assert gpuanom.score(frame.copy(), tmp_path, **FAST).manifest["units"] == {"all": 1, "resumed": 1}


@pytest.mark.parametrize("options", [{}, {"by": "driver", "where": "seats > 1"}])
def test_a_dask_frame_is_fitted_where_it_is(tmp_path, monkeypatch, options):
    table, fetched, read = trips(6000), [], dask_frames._table
    table = changed(table, seats=table["seats"].cast("int64"))

    def recording(partition, columns, length, *fetch):
        fetched.extend(fetch[1:])
        return read(partition, columns, length, *fetch)

    monkeypatch.setattr(dask_frames, "_table", recording)
    frame = table.to_pandas()
    ragged = dd.from_map(lambda rows: frame[rows], [slice(0, 0), slice(0, 2000), slice(2000, 2001), slice(2001, None)])
    got, expected = (gpuanom.fit(data, **SMALL | options) for data in (ragged, write(tmp_path, [table])))
    assert got.threshold == expected.threshold
    assert got.anomaly_score(frame).equals(expected.anomaly_score(frame))
    assert fetched == [1024]  # the client sees only the first rows, and the sample


REFUSED = {
    "lazy frame": lambda: pl.from_arrow(TABLE).lazy(),
    "`score` does not take a Dask frame": lambda: dd.from_pandas(TABLE.to_pandas(), 2),
    "column b .* one type": lambda: pd.DataFrame({"a": [1, 2], "b": [1, "x"]}),
    "no rows in the frame": lambda: TABLE.slice(0, 0),
    "two columns named 'a'": lambda: pa.table([[1], [2]], ["a", "a"]),
    "several columns of one name": lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]),
    "a list of them, or a data frame": lambda: TABLE["fare"].to_numpy(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_is_refused(tmp_path, message):
    with pytest.raises(InputError, match=message):
        job(REFUSED[message](), tmp_path / "out")


@pytest.mark.parametrize(("index", "drop", "by"), [("pump", True, "pump"), ("pump", False, "pump"), ("t", True, None)])
def test_a_dask_frame_with_an_index_is_fitted_and_scored_as_in_pandas(rng, index, drop, by):
    frame = pd.DataFrame(np.sort(rng.normal(size=(600, 3)), axis=0)).assign(pump=np.repeat(list("abc"), 200))
    frame = frame.assign(t=np.linspace(0, 1, 600)).set_index(index, drop=drop)
    lazy = dd.from_pandas(frame, 3)
    expected, model = gpuanom.fit(frame, by=by), gpuanom.fit(lazy, by=by)
    assert model.features == expected.features
    assert model.anomaly_score(lazy).compute().tolist() == expected.anomaly_score(frame).tolist()
    with pytest.raises(InputError, match="names the column '1'"):
        model.anomaly_score(lazy.drop(columns=[1]))
    with pytest.raises(InputError, match="needs a frame, not Series"):
        model.anomaly_score(lazy[1])


def test_any_named_index_can_be_a_key_or_a_filter(rng):
    frame = pd.DataFrame({"pump": np.repeat(list("abc"), 100), "day": np.arange(300) % 100, "x": rng.normal(size=300)})
    lazy = dd.from_pandas(frame, 3).groupby(["pump", "day"]).mean().persist()
    model, means = gpuanom.fit(lazy, by="pump"), lazy.compute()
    expected = gpuanom.fit(means, by="pump").anomaly_score(means).tolist()
    assert model.anomaly_score(lazy).compute().tolist() == expected
    assert model.anomaly_score(means.rename_axis(["PUMP", "day"])).tolist() == expected
    assert gpuanom.fit(frame.rename_axis("id"), where="id >= 100").sample_rows == 200

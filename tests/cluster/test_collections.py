import os
import pickle
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom import IsolationForest
from gpuanom.device import CPU
from gpuanom.inputs import as_rows
from gpuanom.inputs.dask import collections, quantile
from gpuanom.inputs.dask.tasks import Workers
from gpuanom.model.catalog import DETECTORS, detector_class
from tests.conftest import needs_gpu

X = np.random.default_rng(0).standard_normal((3000, 4))
FRAME = pd.DataFrame(X, columns=list("abcd"), index=pd.Index(np.arange(3000) * 2, name="key"))


def unknown_chunks():
    padded = da.from_array(np.vstack([X[:1000], np.full((500, 4), 99), X[1000:]]), (500, 4))
    return padded[padded[:, 0] < 99]


def with_an_empty_partition():
    frame = dd.from_pandas(pd.concat([FRAME[:1000], FRAME[:1000] + 99, FRAME[1000:]]), 4, sort=False)
    return frame[frame.a < 50]


COLLECTIONS = {
    "ragged": lambda: da.from_array(X, ((1, 0, 1999, 1000), (3, 1))),
    "unknown": unknown_chunks,
    "frame": lambda: dd.from_pandas(FRAME, 7),
    "empty partition": with_an_empty_partition,
}


def make(name):
    detector = detector_class(name)(contamination=0.07)
    wanted = {"random_state": 0, "n_estimators": 8, "tail_guard": True, "novelty": True}
    return detector.set_params(**{key: value for key, value in wanted.items() if key in detector.get_params()})


@pytest.mark.parametrize("kind", COLLECTIONS)
@pytest.mark.parametrize("name", DETECTORS)
def test_models_and_scores_equal_the_in_memory_ones(name, kind):
    data = COLLECTIONS[kind]()
    whole = X if isinstance(data, da.Array) else FRAME
    lazy, eager = make(name).fit(data), make(name).fit(whole)
    assert lazy.offset_ == eager.offset_
    for method in ("decision_function", "predict", "explain")[: 3 if kind in ("ragged", "frame") else 1]:
        result, expected = getattr(lazy, method)(data), getattr(eager, method)(whole)
        assert result.npartitions == (data.numblocks[0] if whole is X else data.npartitions)
        if whole is FRAME and method != "explain":
            expected = pd.Series(expected, FRAME.index, name=method)
        (da if whole is X else dd).utils.assert_eq(result, expected, rtol=1e-9)


@pytest.mark.parametrize("dtype", ["int16", "Float32", "float32[pyarrow]", "int32", "object", "category"])
def test_a_collection_is_read_in_the_precision_of_the_same_rows_in_memory(dtype):
    whole = (FRAME * 100).round()
    frame = whole.astype(dtype)
    with dask.config.set({"dataframe.convert-string": False}):
        assert collections.DaskRows(dd.from_pandas(whole, 2).astype(dtype)).dtype == as_rows(frame).dtype
    matrix = frame.to_numpy()
    assert collections.DaskRows(da.from_array(matrix, 1000)).dtype == as_rows(matrix).dtype


@pytest.mark.parametrize("name", DETECTORS)
def test_on_worker_processes(name, client):
    with get_task_stream(client) as stream:
        lazy = make(name).fit(COLLECTIONS["frame"]())
    eager = make(name).fit(FRAME)
    pd.testing.assert_series_equal(lazy.anomaly_score(COLLECTIONS["frame"]()).compute(), eager.anomaly_score(FRAME))
    if hasattr(lazy, "novelty"):
        np.testing.assert_allclose(lazy.training_scores_, eager.training_scores_, rtol=1e-9)
        assert sum("run_range" in str(task["key"]) for task in stream.data) > 1


def meet_another_worker(folder, start, stop, device):
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 20
    while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    return (np.arange(start, stop),)


def test_a_fits_queries_reach_every_worker(client, tmp_path):
    """The tasks wait for each other, since Dask may leave very short ones on one worker."""
    (positions,) = Workers(client).spread(meet_another_worker, tmp_path, 8000, CPU, "cpu")
    assert positions.tolist() == list(range(8000)) and len(os.listdir(tmp_path)) == 2


def test_fitting_moves_only_sampled_rows(monkeypatch):
    moved, take = [], collections._take
    monkeypatch.setattr(collections, "_take", lambda *args: moved.append(take(*args)) or moved[-1])
    with dask.config.set(scheduler="sync"):
        IsolationForest(n_estimators=10).fit(da.random.default_rng(0).random((500_000, 2), chunks=50_000))
    assert 5000 < sum(map(len, moved)) <= 10 * 256 + 4096


@pytest.mark.parametrize("as_table_model", [False, True])
def test_assigning_scores_reads_the_input_once(as_table_model, tmp_path, client):
    frame = FRAME.assign(note="x") if as_table_model else FRAME
    dd.from_pandas(frame, 3).to_parquet(tmp_path / "in")
    model = gpuanom.fit(tmp_path / "in") if as_table_model else IsolationForest().fit(frame)

    def read(index):
        with open(tmp_path / "reads", "a") as log:
            log.write("x")
        return pd.read_parquet(tmp_path / "in" / f"part.{index}.parquet")

    ddf = dd.from_map(read, range(3), meta=frame[:0])
    lazy = ddf.assign(score=model.anomaly_score(ddf))
    assert not (tmp_path / "reads").exists()
    lazy.to_parquet(tmp_path / "out")
    assert (tmp_path / "reads").read_text() == "xxx"
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "out").score, model.anomaly_score(frame))
    ddf = dd.read_parquet(tmp_path / "in")
    plan = ddf.assign(score=model.anomaly_score(ddf)).simplify()
    assert sum(type(step).__name__.startswith("ReadParquet") for step in plan.expr.walk()) == 1


def test_a_large_model_reaches_each_worker_once_in_a_small_graph(client):
    model = gpuanom.NeighborDistance(novelty=True).fit(np.random.default_rng(0).random((100_000, 4)))
    data = da.random.default_rng(0).random((4000, 4), chunks=(100, 4))
    results = model.anomaly_score(data), model.predict(data)
    assert len(pickle.dumps(dict(results[0].dask))) < len(pickle.dumps(model)) / 20
    dask.compute(*results)
    held = client.run(lambda dask_worker: [key for key in dask_worker.data if "gpuanom-model" in str(key)])
    assert len({key for keys in held.values() for key in keys}) == 1
    client.restart()
    assert model.predict(data).compute().shape == (4000,)


def test_a_local_scheduler_works_while_a_client_is_open(client):
    model, data = make("iforest").fit(X), COLLECTIONS["ragged"]()
    np.testing.assert_array_equal(model.predict(data).compute(scheduler="threads"), model.predict(X))
    with dask.config.set(scheduler="threads"):
        assert make("iforest").fit(data).offset_ == model.offset_


def test_a_refit_does_not_change_lazy_results():
    model, data = IsolationForest(random_state=0).fit(X), COLLECTIONS["ragged"]()
    expected, lazy = model.anomaly_score(X), model.anomaly_score(data)
    assert not np.array_equal(model.fit(X + 1).anomaly_score(data).compute(), expected)
    np.testing.assert_array_equal(lazy.compute(), expected)


def test_wrong_columns_fail_at_once():
    model, frame = IsolationForest().fit(FRAME), COLLECTIONS["frame"]()
    for data, message in [(frame[["a", "b"]], "- c"), (frame.a, "2D"), (da.ones((5, 2)), "2 features")]:
        with pytest.raises(ValueError, match=message):
            model.predict(data)


@given(st.lists(st.floats(allow_nan=False, min_value=-1e300) | st.just(1.0), min_size=1), st.floats(0, 0.5), st.data())
def test_the_quantile_is_exact_with_few_bins(values, fraction, data):
    values = np.array(values * 3) * np.repeat([1, 1 - 2e-16, 0.5], len(values))
    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="sync"):
        patch.setattr(quantile, "MOST_BINS", 8)
        found = quantile.exact_threshold(da.from_array(values, data.draw(st.integers(1, 20))), fraction)
    assert found == gpuanom.core.quantiles.flagging_threshold(values, fraction)


@needs_gpu
@pytest.mark.parametrize("name", DETECTORS)
def test_cupy_blocks_stay_on_the_gpu(name):
    import cupy

    data = da.from_array(cupy.asarray(X), ((1000, 0, 2000), 2), asarray=False)
    scores = make(name).fit(data).anomaly_score(data)
    assert isinstance(scores._meta, cupy.ndarray)
    np.testing.assert_allclose(scores.compute().get(), make(name).fit(X).anomaly_score(X), rtol=1e-5)

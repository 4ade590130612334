"""Every container gives the same scores, and gets back its own kind."""

import gc
import subprocess
import sys
import threading
import weakref
from decimal import Decimal
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom import IsolationForest
from gpuanom.core.threads import thread_limit
from gpuanom.detector.batches import map_batches
from gpuanom.device import CPU
from gpuanom.inputs import MatrixRows
from gpuanom.inputs.arrow import fill_matrix
from tests.conftest import IS_EMULATED, needs_gpu

NAMES = list("abcd")
COPIES = 8 if IS_EMULATED else 200
X = np.random.default_rng(0).integers(0, 100, (30_000, 4)).astype("f8")


def scores(data, **parameters):
    return IsolationForest(n_estimators=10, random_state=0, **parameters).fit(data).anomaly_score(data)


def arrow(matrix):
    return pa.table(dict(zip(NAMES, matrix.T, strict=True)))


ARRAYS = {
    **{dtype: lambda dtype=dtype: X.astype(dtype) for dtype in ("f2", "f4", ">f8", "g", "i1", "u2", "i8", "u8", "O")},
    "fortran": lambda: np.asfortranarray(X),
    "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda: X[::-1].copy()[::-1],
    "lists": X.tolist,
    "csr": lambda: scipy.sparse.csr_array(X),
    "coo": lambda: scipy.sparse.coo_matrix(X),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays(kind):
    result = scores(ARRAYS[kind]())
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, scores(X))


def test_a_read_only_memmap(tmp_path, device):
    np.save(tmp_path / "x.npy", X[:3000])
    np.testing.assert_array_equal(scores(np.load(tmp_path / "x.npy", "r"), device=device), scores(X[:3000]))


def test_pandas_keeps_its_index_and_takes_nullable_columns():
    frame = pd.DataFrame(X, columns=NAMES, index=np.arange(len(X))[::-1])
    frame = frame.astype({"a": "Int16", "b": "float32", "c": "int64[pyarrow]", "d": "category"})
    frame.iloc[5, 0], holed = pd.NA, X.copy()
    holed[5, 0] = np.nan
    pd.testing.assert_series_equal(scores(frame), pd.Series(scores(holed), frame.index, name="anomaly_score"))
    np.testing.assert_array_equal(scores(np.ma.masked_invalid(holed)), scores(holed))
    parts = IsolationForest().fit(frame).explain(frame[:9])
    assert list(parts.columns) == NAMES and parts.index.equals(frame.index[:9])


def test_pandas_sparse_columns():
    dense = pd.DataFrame(X[:2000], columns=NAMES).assign(b=lambda frame: frame.b.mask(frame.b < 50))
    dense = dense.astype({"c": "int64"}).assign(d=dense.d > 80)
    kinds = {"a": pd.SparseDtype(float, 7), "b": "Sparse[float64]", "c": "Sparse[int64]", "d": "Sparse[bool]"}
    sparse = dense.astype(kinds)
    pd.testing.assert_series_equal(scores(sparse), scores(dense))
    assert sparse.sparse.density < 1  # the caller's frame is still sparse
    pd.testing.assert_series_equal(gpuanom.fit(sparse).anomaly_score(sparse), gpuanom.fit(dense).anomaly_score(dense))


def test_arrow_in_chunks():
    result = scores(pa.concat_tables([arrow(X[:7]), arrow(X[7:7]), arrow(X).slice(7)]))
    assert isinstance(result, pa.ChunkedArray)
    np.testing.assert_array_equal(result, scores(X))
    np.testing.assert_array_equal(scores(arrow(X).to_batches()[0]), scores(X))


def test_polars():
    pl = pytest.importorskip("polars")
    result = scores(pl.from_arrow(arrow(X)))
    assert isinstance(result, pl.Series)
    np.testing.assert_array_equal(result, scores(X))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_torch(place):
    torch = pytest.importorskip("torch")
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch on a real GPU")
    result = scores(torch.tensor(X, device=place, requires_grad=True))
    assert result.device.type == place
    np.testing.assert_array_equal(result.cpu(), scores(X))


@needs_gpu
@pytest.mark.parametrize("where", ["auto", "cuda", "cpu"])
@pytest.mark.parametrize("kind", ["f4", "i1", "fortran"])
def test_cupy(where, kind):
    import cupy

    data = cupy.asarray(ARRAYS[kind]())
    np.testing.assert_array_equal(scores(data, device=where, contamination=0.1).get(), scores(X))
    np.testing.assert_array_equal(scores(data[1::2, :3], device=where).get(), scores(X[1::2, :3]))


@pytest.fixture
def cudf(gpu, monkeypatch):
    if not IS_EMULATED:
        return pytest.importorskip("cudf")
    from tests.emulator import cudf

    monkeypatch.setitem(sys.modules, "cudf", cudf)
    return cudf


def test_cudf_frames_score_and_explain_as_pandas_frames_do(cudf):
    frame = pd.DataFrame(X[:600], columns=NAMES, index=np.arange(600) + 5).astype({"a": "Int16", "d": "category"})
    frame["b"], frame["e"] = pd.to_timedelta(frame.b + 0.001, "s"), frame.c > 50
    frame.iloc[3, :2] = None
    forest = IsolationForest(n_estimators=10, random_state=0).fit(cudf.DataFrame(frame))
    result, parts = forest.anomaly_score(cudf.DataFrame(frame)), forest.explain(cudf.DataFrame(frame))
    assert isinstance(result, cudf.Series) and isinstance(parts, cudf.DataFrame)
    pd.testing.assert_series_equal(result.to_pandas(), scores(frame, device="cpu"))
    pd.testing.assert_frame_equal(parts.to_pandas(), forest.set_params(device="cpu").explain(frame))
    with pytest.raises(ValueError, match="'c' holds"):
        forest.predict(cudf.DataFrame(frame.assign(c=pd.Timestamp(0))))


@pytest.mark.parametrize("where", ["auto", "cpu"])
def test_a_table_model_takes_cudf_frames(where, cudf, tmp_path):
    frame = pd.DataFrame(X[:600], columns=NAMES).assign(b=lambda own: pd.to_timedelta(own.b, "s"))
    frame = frame.assign(site=["north", "south"] * 300, state=["on"] * 590 + ["off"] * 10)
    frame["unit_id"] = pd.array([2**60 + at % 3 for at in range(599)] + [None], "Int64")
    frame.to_parquet(tmp_path / "in.parquet")
    model = gpuanom.fit(tmp_path / "in.parquet", params={"n_estimators": 10}, by="site", device=where)
    on_gpu = cudf.DataFrame(frame)
    pd.testing.assert_series_equal(model.anomaly_score(on_gpu).to_pandas(), model.anomaly_score(frame))
    pd.testing.assert_frame_equal(model.explain(on_gpu).to_pandas(), model.explain(frame))


def test_weights_on_the_gpu(cudf, gpu):
    def fitted(weights):
        return IsolationForest(n_estimators=10, random_state=0, device="cpu").fit(X, sample_weight=weights)

    weights = gpu.put(X[:, 0].copy())
    other_library = SimpleNamespace(__cuda_array_interface__=weights.__cuda_array_interface__)
    for column in (weights, cudf.Series(X[:, 0]), other_library):
        np.testing.assert_array_equal(fitted(column).anomaly_score(X), fitted(X[:, 0]).anomaly_score(X))
    with pytest.raises(ValueError, match="finite"):
        fitted(cudf.Series(np.where(X[:, 0] > 0, X[:, 0], np.nan)))


@needs_gpu
def test_host_rows_stream_through_a_small_gpu():
    import cupy

    big, pool = np.tile(X, (COPIES, 1)), cupy.get_default_memory_pool()
    forest = IsolationForest(n_estimators=10, device="cuda").fit(X)
    pool.free_all_blocks()
    pool.set_limit(pool.used_bytes() + big.nbytes // 8)
    try:
        np.testing.assert_array_equal(forest.anomaly_score(big), np.tile(forest.anomaly_score(X), COPIES))
    finally:
        pool.set_limit(0)


def test_batches_shrink_when_memory_runs_out():
    def first_column(batch):
        if len(batch) > 1000:
            raise MemoryError
        return batch[:, 0]

    np.testing.assert_array_equal(map_batches(first_column, MatrixRows(X), CPU, 20_000), X[:, 0])


def test_a_batch_that_finds_all_memory_taken_waits_for_the_others():
    has_room = threading.Event()

    def first_column(batch):
        if np.shares_memory(batch, X[15_000:]):
            has_room.set()
        elif not has_room.is_set():
            raise MemoryError
        return batch[:, 0]

    with thread_limit(1):
        np.testing.assert_array_equal(map_batches(first_column, MatrixRows(X), CPU, 15_000), X[:, 0])
        with pytest.raises(MemoryError):
            map_batches(mock.Mock(side_effect=MemoryError), MatrixRows(X), CPU, 15_000)


def test_no_rows_give_no_scores(device):
    assert IsolationForest(device=device).fit(X).anomaly_score(X[:0]).shape == (0,)


def test_errors_name_their_cause():
    frame = pd.DataFrame(X, columns=NAMES)
    forest = IsolationForest().fit(frame)
    for data, cause in [
        (X[:, :3], "3 features"),
        (frame.rename(columns={"b": "z"}), "- z"),
        (frame[NAMES[::-1]], "same order"),
        (frame.assign(c="text"), "'c' holds"),
        (frame.assign(c=pd.Timestamp(0)), "'c' holds"),
        (frame.assign(c=[1, "x"] * 15_000), "'c' holds"),
        (X[0], "2D"),
        (X.astype(str), "strings"),
    ]:
        with pytest.raises(ValueError, match=cause):
            forest.predict(data)


@given(st.lists(st.none() | st.integers(0, 100), min_size=1, max_size=70), st.integers(0, 20), st.data())
def test_arrow_columns_of_any_type_and_offset(values, offset, data):
    kind = data.draw(st.sampled_from(["int8", "uint16", "int32", "uint64", "float16", "float32", "float64"]))
    column = pa.array([1] * offset + values, pa.int64()).cast(kind).slice(offset)
    out, missing = np.zeros((len(values), 2), "f8", "F"), np.zeros(len(values), "i4")
    fill_matrix([column, pa.array(values, pa.int64()).dictionary_encode()], out, missing=missing)
    np.testing.assert_array_equal(out.T, [np.array(values, "f8")] * 2)
    assert missing.tolist() == [2 * (value is None) for value in values]


@pytest.mark.parametrize("kind", [pa.decimal128(9, 2), pa.decimal256(40, 20), pa.decimal128(38, 18)], ids=str)
def test_a_decimal_is_the_double_that_its_digits_spell(kind):
    texts = [f"{cents / 100:.2f}" for cents in range(-300, 300)]
    out = np.empty((599, 1), order="F")
    fill_matrix([pa.array(map(Decimal, texts), kind).slice(1)], out)
    assert out[:, 0].tolist() == list(map(float, texts[1:]))


def test_importing_touches_no_gpu_library():
    code = "import sys; from gpuanom import *; print({'cupy', 'dask', 'cuml', 'numba.cuda'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_batch_is_freed_without_the_garbage_collector():
    batch = X.copy()
    reference = weakref.ref(batch)
    gc.disable()
    try:
        with thread_limit(1):  # a pool thread lets go of its task a moment after the call returns
            map_batches(lambda part: part[:, 0], MatrixRows(batch), CPU, len(X))
        del batch
        assert reference() is None
    finally:
        gc.enable()


@needs_gpu
def test_many_threads_feeding_the_gpu_do_not_share_buffers():
    big = np.random.default_rng(0).random((300_000 if IS_EMULATED else 30_000_000, 4), "f4")
    forest = IsolationForest(n_estimators=10, device="cpu").fit(big)
    expected = forest.anomaly_score(big)
    for _ in range(3):
        assert np.array_equal(forest.set_params(device="cuda").anomaly_score(big), expected)

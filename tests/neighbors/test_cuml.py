import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest

from gpuanom.device import choose_device, to_host
from gpuanom.errors import DeviceError
from gpuanom.neighbors import LocalOutlierFactor
from gpuanom.neighbors.search import cuml_search
from gpuanom.neighbors.search import nearest as search_module
from tests.conftest import needs_gpu
from tests.neighbors import oracle
from tests.neighbors.helpers import close
from tests.neighbors.test_search import check


class StandIn:
    """cuML 26.10's brute-force `NearestNeighbors`: its signatures, its checks and its float32 expanded arithmetic."""

    def __init__(self, *, n_neighbors=5, algorithm="auto", metric="euclidean", output_type=None):
        assert (algorithm, output_type) == ("brute", "cupy") and metric in ("euclidean", "manhattan", "chebyshev")
        self.metric = metric

    def fit(self, X, y=None):
        self.rows = to_host(X).astype("f4")
        assert np.isfinite(self.rows).all()
        return self

    def kneighbors(self, X=None, n_neighbors=None, return_distance=True, *, two_pass_precision=False):
        assert X is not None and not two_pass_precision and 0 < n_neighbors <= len(self.rows)
        X, rows, put = to_host(X).astype("f4"), self.rows, choose_device("cuda").put
        if self.metric == "manhattan":
            matrix = np.abs(X[:, None] - rows).sum(axis=2)
        elif self.metric == "chebyshev":
            matrix = np.abs(X[:, None] - rows).max(axis=2)
        else:
            matrix = np.sqrt(np.maximum((X * X).sum(axis=1)[:, None] + (rows * rows).sum(axis=1) - 2 * X @ rows.T, 0))
        indices = np.argsort(matrix, axis=1)[:, :n_neighbors].copy()
        return put(np.take_along_axis(matrix, indices, 1)), put(indices)


@pytest.fixture(params=["stand-in", "real"])
def gpu(gpu, request, monkeypatch):
    """A GPU with cuML, or with its stand-in."""
    if request.param == "real":
        pytest.importorskip("cuml")
    else:
        monkeypatch.setitem(sys.modules, "cuml", SimpleNamespace(__spec__=ModuleSpec("cuml", None)))
        monkeypatch.setitem(sys.modules, "cuml.neighbors", SimpleNamespace(NearestNeighbors=StandIn))
    cuml_search.cuml_works.cache_clear()
    yield gpu
    cuml_search.cuml_works.cache_clear()


@pytest.fixture
def redone(monkeypatch):
    """How many rows each search through cuML had to do again."""
    counts = []

    def counting(*arguments):
        unsure = cuml_search.search_cuml(*arguments)
        counts.append(len(unsure))
        return unsure

    monkeypatch.setattr(search_module, "search_cuml", counting)
    return counts


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
def test_a_large_offset_is_centred_away(gpu, redone, rng, metric):
    X, new = np.split(rng.normal(size=(340, 3)) + 1e4, [300])
    check(X, 8, gpu, algorithm="cuml", metric=metric)
    check(X, 8, gpu, new, algorithm="cuml", metric=metric)
    assert redone == [0, 0]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
def test_rows_that_float32_cannot_rank_are_searched_again(gpu, redone, rng, metric):
    X = rng.normal(size=(300, 3))
    X[:100] += 1e8
    check(X, 8, gpu, algorithm="cuml", metric=metric)
    assert 100 <= redone[0] < 300


def test_cosine_and_few_rows(gpu, rng):
    check(oracle.clustered(rng, 200, 2), 7, gpu, algorithm="cuml", metric="cosine")
    check(oracle.clustered(rng, 9, 3), 8, gpu, algorithm="cuml")


def test_auto_takes_cuml_for_wide_data_only(gpu, redone, rng):
    LocalOutlierFactor(device="cuda").fit(rng.normal(size=(200, 3)))
    assert not redone
    X = rng.normal(size=(200, 37)).astype("f4")
    close(LocalOutlierFactor(device="cuda").fit(X).training_scores_, oracle.lof(X, 20), 1e-5)
    assert redone


@needs_gpu
def test_cuml_must_be_there_if_asked_for(monkeypatch, rng):
    monkeypatch.setitem(sys.modules, "cuml.neighbors", None)
    with pytest.raises(DeviceError, match="needs cuML"):
        LocalOutlierFactor(algorithm="cuml", device="cuda").fit(rng.normal(size=(50, 3)))
    with pytest.raises(DeviceError, match="needs a GPU"):
        LocalOutlierFactor(algorithm="cuml", device="cpu").fit(rng.normal(size=(50, 3)))


@needs_gpu
def test_importing_cuml_leaves_cupys_allocator_as_it_was(tmp_path, monkeypatch):
    import cupy

    (tmp_path / "cuml").mkdir()
    (tmp_path / "cuml" / "__init__.py").write_text("import cupy; cupy.cuda.set_allocator(print)")
    (tmp_path / "cuml" / "neighbors.py").write_text("NearestNeighbors = 'imported'")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("cuml", "cuml.neighbors"):
        monkeypatch.setitem(sys.modules, name, None)  # so that the real module, or its absence, is put back
        del sys.modules[name]
    allocator = cupy.cuda.get_allocator()
    assert cuml_search._nearest_neighbors_class() == "imported"
    assert cupy.cuda.get_allocator() == allocator

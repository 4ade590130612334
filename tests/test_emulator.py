"""Faults seeded into the product, which the emulated GPU must catch."""

import copy

import numpy as np
import pytest

from gpuanom import IsolationForest
from gpuanom.device import Device
from tests.conftest import needs_emulator

pytestmark = needs_emulator

X = np.random.default_rng(0).standard_normal((300, 3))


@pytest.fixture
def forest():
    return IsolationForest(n_estimators=13, random_state=0, device="cpu").fit(X).set_params(device="cuda")


@pytest.fixture
def fault():
    from tests.emulator import streams

    yield streams.GpuFault
    streams.forget_unfinished_work()


def test_a_host_array_among_device_arrays(gpu, forest, monkeypatch):
    for mistake in (lambda: gpu.put(X) - X[0], lambda: np.asarray(gpu.put(X)), lambda: gpu.xp.maximum(X, 0)):
        with pytest.raises(TypeError, match=r"Unsupported type|Implicit conversion"):
            mistake()
    monkeypatch.setattr(gpu, "put", Device().put)
    with pytest.raises((TypeError, AttributeError)):
        forest.anomaly_score(X)


def test_a_keyword_that_only_numpy_has(gpu):
    with pytest.raises(TypeError, match="where"):
        gpu.xp.add(gpu.put(X), 1, where=True)


def test_a_race_between_streams(gpu, forest, fault, monkeypatch):
    """Without its waits, the model's copy to the GPU is unfinished when a second stream reads it."""

    def score_on_two_streams(model):
        for _ in range(2):
            with gpu.xp.cuda.Stream(non_blocking=True):
                model.rank_matrix(gpu.put(X), gpu)

    score_on_two_streams(copy.deepcopy(forest))
    monkeypatch.setattr(gpu, "synchronize", lambda: None)
    with pytest.raises(fault, match="Streams race"):
        score_on_two_streams(forest)


def test_a_pinned_buffer_reused_before_its_copy_has_finished(gpu, forest, fault, monkeypatch):
    forest.anomaly_score(X)
    monkeypatch.setattr(gpu, "synchronize", lambda: None)
    with pytest.raises(fault, match="pinned buffer was reused"):
        forest.anomaly_score(X)


def test_memory_freed_while_another_stream_uses_it(gpu, fault):
    array, stream = gpu.put(X), gpu.xp.cuda.Stream(non_blocking=True)
    with stream:
        array.sum()
    del array
    with pytest.raises(fault, match="freed"):
        stream.synchronize()


def test_kernels_fuse_products_and_flush_denormals_as_a_gpu_does(gpu):
    source = """#define T float
        extern "C" __global__ void probe(T* x) { x[0] = x[0] * x[1] - x[2], x[3] = x[3] * x[4]; }"""
    values = gpu.put(np.array([1 + 2**-12, 1 + 2**-12, 1 + 2**-11, 1e-40, 1e30], "f4"))
    gpu._compile(source, "probe")(1, 1, (values,), 0)
    assert values.get()[[0, 3]].tolist() == [2**-24, 0]
    assert gpu.put(np.float32([1e-40, 1])).astype("f8").get().tolist() == [0, 1]

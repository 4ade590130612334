"""Which device is opened, and when. CUDA's state belongs to a process, so most of these tests start their own."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from gpuanom import IsolationForest
from gpuanom.core.threads import thread_limit
from gpuanom.device import CPU, choose_device
from gpuanom.errors import DeviceError
from tests.conftest import needs_emulator, needs_gpu

PRELUDE = """
import ctypes, os, sys
import numpy as np
import gpuanom
from gpuanom.device import choose_device
from gpuanom.errors import DeviceError
driver = ctypes.CDLL("libcuda.so.1")
X = np.random.default_rng(0).standard_normal((2000, 3))
def in_forked_child(function):
    if not (child := os.fork()):
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(code, **variables):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_gpu
def test_auto_opens_the_gpu_only_for_work_that_repays_the_start_up():
    with thread_limit(1):
        assert choose_device("auto", 0.5) is CPU
        assert choose_device("auto", 5).name == "cuda"
        assert choose_device("auto", 0.5).name == "cuda"  # now that it is open
        assert choose_device("auto", 1e-5) is CPU


@needs_gpu
def test_small_work_leaves_cuda_to_a_forked_child_and_large_work_leaves_the_child_the_cpu():
    run("""
        forest = gpuanom.IsolationForest(contamination=0.1).fit(X)
        forest.predict(X), gpuanom.LocalOutlierFactor().fit(X)
        assert forest.device_ == "cpu" and "cupy" not in sys.modules
        in_forked_child(lambda: choose_device("cuda"))

        lof = gpuanom.LocalOutlierFactor(8, novelty=True, device="cuda").fit(X[:300]).set_params(device="auto")
        expected = lof.anomaly_score(X[:600])
        def child():
            assert choose_device("auto").name == "cpu"
            np.testing.assert_allclose(lof.anomaly_score(X[:600]), expected)
            try:
                choose_device("cuda")
            except DeviceError as error:
                assert "spawn" in str(error)
            else:
                raise AssertionError("CUDA cannot work here")
        in_forked_child(child)
    """)


@needs_emulator
def test_a_jobs_threads_stay_on_the_callers_gpu(tmp_path):
    code = f"""
        import cupy, pyarrow as pa, pyarrow.parquet as pq
        for part in range(4):
            os.makedirs(folder := f"{tmp_path}/in/{{part}}")
            pq.write_table(pa.table(list(X.T), list("abc")), folder + "/a.parquet")
        with cupy.cuda.Device(1):
            for inputs in ("in", "in/0"):  # units side by side, then one unit's pipeline
                options = {{"params": {{"n_estimators": 13}}, "cluster": "none", "overwrite": True}}
                gpuanom.score("{tmp_path}/" + inputs, "{tmp_path}/out", device="cuda", **options)
            gpuanom.IsolationForest(n_estimators=13, device="cuda").fit(X).anomaly_score(np.tile(X, (90, 1)))
            assert [driver.emulated_has_context(gpu) for gpu in (0, 1)] == [0, 1]
    """
    run(code, EMULATED_GPUS="2")


@needs_emulator
def test_asking_for_an_absent_gpu():
    code = """
        assert choose_device("auto").name == "cpu"
        try:
            choose_device("cuda")
        except DeviceError as error:
            sys.exit("driver" not in str(error))
        sys.exit(1)
    """
    run(code, EMULATED_GPUS="0")


@needs_gpu
def test_a_gpu_without_cupy(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match="needs CuPy"):
        IsolationForest(device="cuda").fit(np.eye(3))
    assert choose_device("auto") is choose_device("auto") is CPU
    assert caplog.text.count("present but unusable") == 1


@needs_gpu
def test_a_forest_of_few_trees_grows_on_the_gpu_without_a_warning():
    pytest.importorskip("numba_cuda")
    run("""
        import types, warnings
        from numba.cuda.core import errors
        errors.termcolor = lambda: types.SimpleNamespace(errmsg="\\x1b[1m{}".format)  # as when colorama is installed
        with warnings.catch_warnings(record=True) as shown:
            assert gpuanom.IsolationForest(n_estimators=3, device="cuda").fit(X).device_ == "cuda"
        assert not [warning for warning in shown if "Grid size" in str(warning.message)]
    """)


@needs_gpu
def test_trees_grow_on_the_gpu_without_the_function_that_numpy_2_5_removed():
    pytest.importorskip("numba_cuda")
    run("""
        forest = gpuanom.IsolationForest(n_estimators=3, device="cpu").fit(X)
        vars(np).pop("row_stack", None)  # only now, since other libraries go by NumPy's version
        assert forest.set_params(device="cuda").fit(X).device_ == "cuda"
        assert "gpuanom.forest.grow_cuda" in sys.modules and "numba.cuda.np.arrayobj" in sys.modules
        assert not hasattr(np, "row_stack")
    """)

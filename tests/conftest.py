import os
import signal
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests import emulator

# Nothing reads the profiles that Dask samples, and taking them keeps idle workers busy.
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"

# This comes before gpuanom is imported, since it asks the driver only once.
if sys.platform == "linux" and emulator.visible_driver() != "real":
    emulator.install()

from gpuanom.device import choice, choose_device, gpu_count, kernels

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

IS_EMULATED = emulator.visible_driver() == "emulated"
needs_gpu = pytest.mark.gpu
needs_emulator = pytest.mark.skipif(not IS_EMULATED, reason="needs the emulated GPU")


def needs_hardware(test):
    return needs_gpu(pytest.mark.skipif(IS_EMULATED, reason="needs a real GPU")(test))


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and the programs that the tests start would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m gpu` selects every test that asks for the GPU."""
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker(needs_gpu)
        if item.get_closest_marker("gpu") and not gpu_count():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def no_gpu_open_yet():
    """device="auto" prefers a GPU that is open, so each test starts and ends like a new process, with none."""
    choice._processes[-1] = choice._Process()
    yield
    choice._processes[-1] = choice._Process()


@pytest.fixture
def gpu():
    """The GPU, real or emulated. Changes to its attributes last for one test."""
    return choose_device("cuda")


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that were launched."""
    names, launch = [], kernels.Kernel.__call__

    def recording(kernel, *arguments, **options):
        launch(kernel, *arguments, **options)
        names.append(kernel._name)

    monkeypatch.setattr(kernels.Kernel, "__call__", recording)
    return names


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """Each value for `device=` in turn."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpuanom.device import choice, gpu_count
from tests.emulator import EmulatedGpu

# numba-cuda looks for this name, which NumPy 2.5 removed.
if "row_stack" not in vars(np):
    np.row_stack = np.vstack

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not gpu_count(), reason="needs a GPU")


@pytest.fixture
def emulated(monkeypatch):
    """Makes device="cuda" mean the emulator, which is returned."""
    gpu = EmulatedGpu()
    monkeypatch.setattr(choice, "open_gpu", lambda: gpu)
    return gpu


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """The value for `device=` that runs on each kind of device in turn."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def rng():
    return np.random.default_rng(0)

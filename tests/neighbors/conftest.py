import pytest

from gpuanom.device import choose_device


@pytest.fixture
def place(device):
    """The `Device` that `device` names."""
    return choose_device(device)

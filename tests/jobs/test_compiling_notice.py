"""A job says when it is compiling."""

import pytest
from numba import njit

from gpuanom.jobs.progress import ProgressBar, ProgressLines


@pytest.mark.parametrize("progress", [ProgressBar, ProgressLines])
def test_compiling_is_announced_once_and_only_when_it_happens(progress, capsys):
    double = njit(lambda value: 2 * value)
    for notices in (1, 0):
        with progress():
            assert double(1) == double(1.0) == 2
        assert capsys.readouterr().err.count("Compiling") == notices

"""python -m bench.sklearn_tests: run the installed scikit-learn's tests of its three detectors against gpuanom's.

Further arguments go to pytest. Some tests fail by design; docs/migrating.md says which, and why.
"""

import os
import sys
from pathlib import Path

import pytest
import sklearn
import sklearn.neighbors

import gpuanom

_TEST_FILES = "ensemble/tests/test_iforest.py", "neighbors/tests/test_lof.py", "neighbors/tests/test_kde.py"


class _SwapForest:
    """Replaces the forest only in the test modules, because `to_sklearn` needs scikit-learn's own."""

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        for item in items:
            vars(item.module)["IsolationForest"] = gpuanom.IsolationForest


def main(arguments: list[str]) -> int:
    vars(sklearn.neighbors).update(LocalOutlierFactor=gpuanom.LocalOutlierFactor, KernelDensity=gpuanom.KernelDensity)
    root = Path(sklearn.__file__).parent
    options = [
        "-c",
        os.devnull,
        "--rootdir",
        str(root),
        "-p",
        "no:cacheprovider",
        "-q",
        "--tb=no",
        "--disable-warnings",
    ]
    return pytest.main([*options, *arguments, *(str(root / name) for name in _TEST_FILES)], plugins=[_SwapForest()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Launch a detector's or a table model's kernels on small tables of awkward sizes, for compute-sanitizer."""

import sys
import tempfile
from typing import Any

import cupy
import numpy as np
import pandas as pd

import gpuanom
from gpuanom.evaluation.timing import clustered_rows
from gpuanom.model.catalog import detector_class

_FOREST = {"n_estimators": 13, "tail_guard": True}
# Rows, columns and parameters that reach each of a detector's kernels.
_TABLES: dict[str, list[tuple[int, int, dict[str, Any]]]] = {
    "iforest": [(1031, 16, _FOREST), (1031, 7, _FOREST | {"max_samples": 1.0, "max_depth": 40})],
    "eif": [(1031, 16, _FOREST), (1031, 41, _FOREST | {"extension_level": 2})],
    "knn": [(301, 3, {}), (301, 3, {"n_neighbors": 97}), (301, 37, {"algorithm": "brute"})],
    "lof": [(301, 3, {})],
    "kde": [(301, 3, {"bandwidth": 1.0}), (8301, 8, {"bandwidth": 10.0})],
    "glosh": [(301, 3, {})],
}


def launch_kernels(name: str) -> None:
    for rows, columns, parameters in _TABLES[name]:
        detector, X = detector_class(name)(device="cuda", **parameters), clustered_rows(rows, columns)
        if detector.compares_distances:
            detector.set_params(novelty=True)
        detector.fit(X).anomaly_score(X[:999])
        detector.explain(X[:45])


def launch_table_kernels() -> None:
    """The kernels of a table model's stages: groups, categories, missing values, fences and the sum of surprises."""
    frame = pd.DataFrame(clustered_rows(1031, 3), columns=["a", "b", "c"])
    frame = frame.assign(group=np.resize(["x", "y"], len(frame)), category=np.resize(["p", "q", "r"], len(frame)))
    frame.loc[::7, "a"] = np.nan
    with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
        frame.to_parquet(file.name)
        model = gpuanom.fit(file.name, by="group", categorical="category", params={"n_estimators": 13}, device="cuda")
    model.explain(frame[:45])
    model.anomaly_score(frame)


if __name__ == "__main__":
    cupy.cuda.set_allocator(None)  # inside the pool's large blocks, an access out of bounds would go unseen
    if sys.argv[1] == "stages":
        launch_table_kernels()
    else:
        launch_kernels(sys.argv[1])

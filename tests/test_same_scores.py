"""No detector's score depends on the device beyond rounding, even where ties or denormals decide it."""

import numpy as np
import pytest

from gpuanom import GLOSH, ExtendedIsolationForest, IsolationForest, KernelDensity, LocalOutlierFactor, NeighborDistance
from tests.conftest import needs_gpu

pytestmark = needs_gpu

FORESTS = {
    "iforest": lambda: IsolationForest(n_estimators=13, tail_guard=True, random_state=0),
    "eif": lambda: ExtendedIsolationForest(n_estimators=13, tail_guard=True, random_state=0),
}
DETECTORS = FORESTS | {
    "knn": lambda: NeighborDistance(8, novelty=True),
    "lof": lambda: LocalOutlierFactor(8, novelty=True),
    "lof, brute": lambda: LocalOutlierFactor(8, algorithm="brute", novelty=True),
    "glosh": lambda: GLOSH(4, novelty=True),
    "kde": lambda: KernelDensity(bandwidth=0.5, novelty=True),
    # On a grid of tenths many rows lie exactly on this kernel's edge.
    "kde, tophat": lambda: KernelDensity(bandwidth=0.7, kernel="tophat", novelty=True),
}
TABLES = {
    "rounded": lambda X: X.round(1),
    "rounded float32": lambda X: X.round(1).astype("f4"),
    "repeated": lambda X: (X * 1.5).round() * 0.3,
    "a denormal column": lambda X: (X.round() * [1, 1, 1e-40]).astype("f4"),
    "all denormal": lambda X: (X * 1e-40).astype("f4"),
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", DETECTORS)
def test_fitting_and_scoring_on_either_device(name, table, rng):
    X = TABLES[table](rng.standard_normal((900, 3)))
    on_cpu, on_gpu = (DETECTORS[name]().set_params(device=device).fit(X[:600]) for device in ("cpu", "cuda"))
    # KDE leaves out a tail of up to 1e-6 of the density, and where that tail starts depends on the order of the walk.
    tolerance = 0 if name in FORESTS else 2e-5 if "kde" in name else 1e-12
    expected = on_cpu.anomaly_score(X)
    for detector, device in ((on_gpu, "cuda"), (on_gpu, "cpu"), (on_cpu, "cuda")):
        scores = detector.set_params(device=device).anomaly_score(X)
        np.testing.assert_allclose(scores, expected, rtol=tolerance, atol=tolerance * ("kde" in name))
    if name not in FORESTS:
        np.testing.assert_allclose(
            on_gpu.training_scores_, on_cpu.training_scores_, rtol=tolerance, atol=tolerance * ("kde" in name)
        )

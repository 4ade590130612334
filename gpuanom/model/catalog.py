"""The detectors by their short names."""

from importlib import import_module

from gpuanom.core.model_file import State
from gpuanom.detector.base import Detector
from gpuanom.errors import InputError

# Each detector's package and class. A job imports only the package that it uses.
DETECTORS = {
    "iforest": ("gpuanom.forest", "IsolationForest"),
    "eif": ("gpuanom.forest", "ExtendedIsolationForest"),
    "lof": ("gpuanom.neighbors", "LocalOutlierFactor"),
    "kde": ("gpuanom.neighbors", "KernelDensity"),
    "glosh": ("gpuanom.neighbors", "GLOSH"),
    "knn": ("gpuanom.neighbors", "NeighborDistance"),
}


def detector_class(name: str) -> type[Detector]:
    if name not in DETECTORS:
        raise InputError(f"`detector` must be one of {', '.join(DETECTORS)}, not {name!r}.")
    package, class_name = DETECTORS[name]
    return getattr(import_module(package), class_name)


def restore_detector(state: State, device: str = "auto") -> Detector:
    names = {class_name: name for name, (_, class_name) in DETECTORS.items()}
    state.require(state.values["detector"] in names, "detector name")
    return detector_class(names[state.values["detector"]]).from_state(state, device)

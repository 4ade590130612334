"""The detectors by their short names, and loading saved models."""

from os import PathLike
from typing import Any

import gpuanom
from gpuanom.core import model_file
from gpuanom.core.storage import Location
from gpuanom.detector.base import Detector
from gpuanom.errors import InputError, ModelFileError

DETECTORS = {
    "iforest": "IsolationForest",
    "eif": "ExtendedIsolationForest",
    "lof": "LocalOutlierFactor",
    "kde": "KernelDensity",
    "glosh": "GLOSH",
    "knn": "NeighborDistance",
}


def detector_class(name: str) -> type[Detector]:
    if name not in DETECTORS:
        raise InputError(f"detector must be one of {', '.join(DETECTORS)}, not {name!r}.")
    return getattr(gpuanom, DETECTORS[name])


def load(path: str | PathLike[str], device: str = "auto", storage_options: dict[str, Any] | None = None) -> Any:
    """Read a detector or a table model from a file or URL. A damaged file raises `ModelFileError`."""
    location = Location.of(path, storage_options)
    try:
        data = location.read()
    except OSError as error:
        raise ModelFileError(f"Cannot read the model file {location}: {error.strerror or 'not found'}.") from error
    return from_bytes(data, device, str(location))


def from_bytes(data: bytes, device: str, source: str) -> Any:
    state = model_file.decode(data, source)
    try:
        state.require(state.values["detector"] in DETECTORS.values(), "detector name")
        detector = getattr(gpuanom, state.values["detector"]).from_state(state, "auto")
        model = gpuanom.TableModel.from_state(state, detector) if "table" in state.values else detector
    except (LookupError, TypeError, ValueError) as error:
        raise ModelFileError(f"{source} is damaged: {error}.") from error
    detector.set_params(device=device).validate_parameters()
    return model

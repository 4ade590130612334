"""Reading model files of every format version."""

from os import PathLike
from typing import Any

import numpy as np

from gpuanom.core import model_file
from gpuanom.core.model_file import Saved, State
from gpuanom.core.storage import Location
from gpuanom.detector.base import Detector
from gpuanom.device import DEVICES
from gpuanom.errors import InputError, ModelFileError
from gpuanom.model.catalog import restore_detector
from gpuanom.model.columns import Columns
from gpuanom.model.fields import Field
from gpuanom.model.profile import MOST_CODES, REQUIRED_ARRAYS
from gpuanom.model.stages.scaling import Scaling
from gpuanom.model.table_model import TableModel


def load(
    path: str | PathLike[str], device: str = "auto", storage_options: dict[str, Any] | None = None
) -> Detector | TableModel:
    """Read a saved detector or table model.

    Parameters
    ----------
    path : path or URL
        A file that `save` or `gpuanom fit` wrote, in this release or an earlier one.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where the loaded model computes its scores.
    storage_options : dict, optional
        Passed to fsspec, to reach a URL.

    Returns
    -------
    Detector or TableModel
        Whichever was saved. A damaged file raises `ModelFileError`.

    Examples
    --------
    >>> import gpuanom
    >>> gpuanom.IsolationForest(n_estimators=10).fit([[0.0], [1.0], [9.0]]).save("forest.safetensors")
    >>> gpuanom.load("forest.safetensors").n_estimators
    10
    """
    location = Location.of(path, storage_options)
    try:
        data = location.read()
    except OSError as error:
        raise ModelFileError(f"Cannot read the model file {location}: {error.strerror or 'not found'}.") from error
    return from_bytes(data, device, str(location))


def from_bytes(data: bytes, device: str, source: str) -> Any:
    """The detector or table model in `data`. `source` names it in errors."""
    if device not in DEVICES:
        raise InputError(f"`device` must be one of {', '.join(DEVICES)}, not {device!r}.")
    state = model_file.decode(data, source)
    try:
        if "table" not in state.values:
            return restore_detector(state, device)
        return TableModel.from_state(_from_version_1(state) if state.values["version"] == 1 else state, device)
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise ModelFileError(f"{source} is damaged: {error}.") from error


def _from_version_1(old: State) -> State:
    """A version 1 table model was one detector's state, whose own score was the row's score."""
    table, arrays, scaling = old.values["table"], old.arrays, None
    features = [str(name) for name in table["features"]]
    arrays["profile.codes"] = np.full((len(features), 2, MOST_CODES), np.nan)
    if "points" in arrays:  # a neighbour detector
        scaling = Scaling(arrays["profile.median"], arrays["profile.spread"], arrays.get("table.components"))
    old.values["feature_names"] = scaling.output_names(features) if scaling else features
    parts: dict[str, Saved | None] = {
        "columns": Columns(tuple(Field(name, (name,)) for name in features)),
        "profile": State({name: arrays[f"profile.{name}"] for name in REQUIRED_ARRAYS}),
        "detection": State.joined({"0": State.joined({"detector": old, "scaling": scaling})}),
    }
    state = State.joined(parts)
    state.arrays |= {"score_range": arrays["table.score_range"], "sample_scores": np.empty(0)}
    threshold = -float(old.array("offset", "f8", (1,))[0])
    state.values["table"] = table | {"threshold": threshold, "contamination": old.values["parameters"]["contamination"]}
    return state

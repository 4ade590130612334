"""Reading model files."""

from os import PathLike
from typing import Any

from gpuanom.core import model_file
from gpuanom.core.storage import Location
from gpuanom.detector.base import Detector
from gpuanom.device import DEVICES
from gpuanom.errors import InputError, ModelFileError
from gpuanom.model.catalog import restore_detector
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
        return TableModel.from_state(state, device)
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise ModelFileError(f"{source} is damaged: {error}.") from error

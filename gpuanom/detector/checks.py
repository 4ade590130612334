"""Checks on what a detector is given: the columns of `X`, and sample weights."""

import warnings

import numpy as np

from gpuanom.core.typing import Data
from gpuanom.device import to_host
from gpuanom.errors import InputError


def checked_weights(sample_weight: Data, count: int) -> np.ndarray:
    """`sample_weight` as one float64 per row, on the host."""
    if hasattr(sample_weight, "detach"):  # a PyTorch tensor
        sample_weight = sample_weight.detach().cpu()
    weights = np.asarray(to_host(sample_weight), np.float64)
    if weights.ndim == 0:
        weights = np.full(count, weights)
    if weights.shape != (count,):
        raise InputError(f"`sample_weight` has shape {weights.shape}, but X has {count} rows.")
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise InputError("`sample_weight` must be finite and not negative.")
    if weights.max() > np.finfo(np.float64).max / count:
        raise InputError("`sample_weight` is too large to add up. Divide it by its largest value.")
    if not weights.any():
        raise InputError("`sample_weight` is zero for all rows; at least one weight must be non-zero.")
    return weights


def check_same_columns(
    detector_name: str, fitted_count: int, fitted_names: list[str], count: int, names: list[str] | None
) -> None:
    """Refuse columns other than the fitted ones, in scikit-learn's words, because callers match on those."""
    if fitted_names and names is not None and names != fitted_names:
        raise InputError(_name_mismatch(fitted_names, names))
    if count != fitted_count:
        raise InputError(f"X has {count} features, but {detector_name} is expecting {fitted_count} features as input.")
    if fitted_names and names is None:
        message = f"X does not have valid feature names, but {detector_name} was fitted with feature names"
        warnings.warn(message, stacklevel=5)


def _name_mismatch(fitted: list[str], given: list[str]) -> str:
    message = "The feature names should match those that were passed during fit.\n"
    unseen, absent = sorted(set(given) - set(fitted)), sorted(set(fitted) - set(given))
    for title, names in (("unseen at fit time", unseen), ("seen at fit time, yet now missing", absent)):
        if names:
            message += f"Feature names {title}:\n" + "".join(f"- {name}\n" for name in names[:5])
            message += "- ...\n" * (len(names) > 5)
    return message if unseen or absent else message + "Feature names must be in the same order as they were in fit.\n"

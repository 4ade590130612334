"""Putting columns on one scale for a detector that compares distances, with principal components if asked."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuanom.core.model_file import State
from gpuanom.core.typing import Array
from gpuanom.device import CPU, Device
from gpuanom.device.denormals import without_denormals
from gpuanom.errors import InputError
from gpuanom.model.options import SAMPLE_ROWS
from gpuanom.model.profile import Extents

# In units of a column's spread. Squared distances then fit in a float32.
_FARTHEST = 1e15


@dataclass(frozen=True)
class Scaling:
    median: np.ndarray
    spread: np.ndarray
    components: np.ndarray | None = None  # (features, components)

    @classmethod
    def fit(cls, sample: np.ndarray, extents: Extents, n_components: int | None) -> Self:
        scaling = cls(extents.median, extents.spread)
        if n_components is None:
            return scaling
        if n_components > sample.shape[1]:
            raise InputError(f"`pca` is {n_components}, more than the {sample.shape[1]} scored number columns.")
        # Clipped, or one wild value would claim a component for itself.
        clipped = np.clip(scaling._standardized(sample[:: -(-len(sample) // SAMPLE_ROWS)], CPU), -10, 10)
        clipped -= clipped.mean(axis=0)
        components = np.linalg.eigh(clipped.T @ clipped)[1][:, ::-1][:, :n_components]
        return replace(scaling, components=np.ascontiguousarray(components))

    def output_names(self, names: list[str]) -> list[str]:
        if self.components is None:
            return [f"{name} (standardised)" for name in names]
        return [*(f"component {index + 1}" for index in range(self.components.shape[1])), "distance from components"]

    def transform(self, X: Array, device: Device) -> Array:
        """The standardised columns; or their principal components, and the row's distance from their span."""
        Z = self._standardized(X, device)
        if self.components is None:
            return Z.astype(np.float32)
        # A matrix product's rounding depends on the batch, and a reference row must meet itself exactly.
        xp, components = device.xp, device.put(self.components)
        columns, out = xp.array(Z.T, order="C"), xp.zeros((components.shape[1] + 1, len(Z)))
        for weights, column in zip(components, columns, strict=True):
            out[:-1] += weights[:, None] * column
        for weights, along in zip(components.T, out, strict=False):
            columns -= weights[:, None] * along
        for column in columns:
            out[-1] += column * column
        out[-1] = xp.sqrt(out[-1])
        return out.T.astype(np.float32)

    def by_feature(self, parts: Array, X: Array, device: Device) -> Array:
        """Share each transformed column's contribution among the features, by their squared terms in it."""
        if self.components is None:
            return parts
        Z, components = self._standardized(X, device), device.put(self.components)
        squares, left_over = Z**2 + 1e-30, (Z - Z @ components @ components.T) ** 2 + 1e-30
        along = squares * ((parts[:, :-1] / (squares @ components**2)) @ (components**2).T)
        return along + parts[:, -1:] * left_over / left_over.sum(axis=1, keepdims=True)

    def to_state(self) -> State:
        return State({name: array for name, array in vars(self).items() if array is not None})

    @classmethod
    def from_state(cls, state: State, width: int) -> Self:
        components = state.array("components", "f8", (width, None)) if "components" in state.arrays else None
        return cls(state.array("median", "f8", (width,)), state.array("spread", "f8", (width,)), components)

    def _standardized(self, X: Array, device: Device) -> Array:
        """Columns in units of their spread. A missing value becomes the median."""
        xp = device.xp
        with np.errstate(over="ignore"):
            Z = (without_denormals(X, xp) - device.put(self.median)) / device.put(
                np.where(self.spread > 0, self.spread, 1.0)
            )
        return xp.where(xp.isnan(Z), 0.0, xp.clip(Z, -_FARTHEST, _FARTHEST))

"""Why a row stands out, in the data's own units."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuanom.core.text import VALUE_DIGITS, digits_between, percent
from gpuanom.inputs.text import writer_for
from gpuanom.model.profile import ABOVE, BELOW, BINS, Profile

MOST_REASONS = 3
FAR_FENCES = 3
_RARELY_NEGATIVE = 0.005
_LEAST_WEIGHT = 0.25  # of the leading contribution; less is noise
_RARE_SHARE = 0.1


class Feature:
    """A scored column, and what is usual in it."""

    def __init__(self, name: str, kind: pa.DataType, profile: Profile, index: int) -> None:
        self.name, self.index = name, index
        self.low, self.median, self.high = (float(a[index]) for a in (profile.low, profile.median, profile.high))
        self.fence, self.negative_share = float(profile.fence[index]), float(profile.negative_share[index])
        self._shares, self._write = profile.shares[index], writer_for(kind)
        self._digits = digits_between(self.low, self.high)

    def exactly(self, value: float) -> str:
        return self._write(value, max(VALUE_DIGITS, self._digits))

    def roughly(self, value: float) -> str:
        return self._write(value, self._digits)

    @cached_property
    def usual(self) -> str:
        return self.roughly(self.low) + f" to {self.roughly(self.high)}" * (self.high > self.low)

    @property
    def is_rarely_negative(self) -> bool:
        return self.negative_share <= _RARELY_NEGATIVE

    def fences_out(self, value: Any) -> Any:
        """Of a value or an array. 0 for a constant column, where any change at all would be infinitely far."""
        return abs(value / 2 - self.median / 2) / (self.fence or math.inf) * 2

    def context(self, value: float) -> str:
        if math.isnan(value):
            return f"scored as its median, {self.exactly(self.median)}"
        return f"{'infinite, ' if math.isinf(value) else self._rarity(value)}usually {self.usual}"

    def direction(self, value: float) -> str:
        if math.isnan(value):
            return "missing"
        return "high" if value > self.median else "low" if value < self.median else "median"

    def _rarity(self, value: float) -> str:
        """Inside the usual range, the range alone would not say what is odd about a value."""
        half_width = self.high / 2 - self.low / 2  # the whole may overflow
        if not (half_width and self.low <= value <= self.high):
            return ""
        place = (value / 2 - self.low / 2) / half_width * BINS
        return self._rarities[min(int(place), BINS - 1)]

    @cached_property
    def _rarities(self) -> list[str]:
        """For each bin, the share of the values in it or beyond it, if that is small."""
        bins = self._shares[:BINS]
        present = bins.sum() + self._shares[BELOW] + self._shares[ABOVE]
        lowest = (self._shares[BELOW] + np.cumsum(bins)) / present
        highest = (self._shares[ABOVE] + np.cumsum(bins[::-1])[::-1]) / present
        return [
            f"{end} {percent(max(share, 0.001))}, " * bool(share <= _RARE_SHARE)
            for share, end in (min((low, "bottom"), (high, "top")) for low, high in zip(lowest, highest, strict=True))
        ]


class Reason(NamedTuple):
    feature: Feature
    value: float
    weight: float  # its contribution, as a share of the row's largest

    @property
    def statement(self) -> str:
        return self.feature.name + (
            " is missing" if math.isnan(self.value) else f" = {self.feature.exactly(self.value)}"
        )

    @property
    def context(self) -> str:
        return self.feature.context(self.value)

    def __str__(self) -> str:
        return f"{self.statement} ({self.context})"


def reasons_of(values: np.ndarray, contributions: np.ndarray, features: Sequence[Feature]) -> list[list[Reason]]:
    """For each row, the features that contribute most, leading one first."""
    is_infinite = np.isinf(values)
    with np.errstate(over="ignore", invalid="ignore"):
        is_far = np.column_stack([feature.fences_out(values[:, feature.index]) >= FAR_FENCES for feature in features])
    # A far value leads whatever it contributes: rows that share a sentinel are each other's neighbours, with no gap.
    weights = _relative(np.clip(np.nan_to_num(contributions), 0, None)) + 1.1 * is_far
    weights = np.where(is_infinite.any(axis=1, keepdims=True), is_infinite, weights)
    # Rounded, so that the last bits of a device's arithmetic do not decide between equal columns.
    weights = _relative(weights).round(4)
    leading = np.argsort(-weights, axis=1, kind="stable")[:, :MOST_REASONS]
    picked = (np.take_along_axis(array, leading, axis=1).tolist() for array in (values, weights))
    return [
        [Reason(features[at], value, weight) for at, value, weight in zip(*row, strict=True) if weight >= _LEAST_WEIGHT]
        for row in zip(leading.tolist(), *picked, strict=True)
    ]


def _relative(weights: np.ndarray) -> np.ndarray:
    return weights / np.maximum(weights.max(axis=1, keepdims=True), np.finfo(float).tiny)

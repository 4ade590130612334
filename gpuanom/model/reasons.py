"""Why a row stands out, in the data's own units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa

from gpuanom.core.text import VALUE_DIGITS, digits_between, number, percent, shortened
from gpuanom.inputs.arrow import stored_type
from gpuanom.inputs.text import as_texts, writer_for
from gpuanom.model.batch import MISSING_CODE, UNSEEN_CODE, EncodedRows
from gpuanom.model.columns import Columns
from gpuanom.model.fields import leaves, read_fields
from gpuanom.model.profile import ABOVE, BELOW, BINS, Profile

MOST_REASONS = 3
_RARELY_NEGATIVE = 0.005
_LEAST_WEIGHT = 0.25  # as a share of the leading contribution; less is noise
_RARE_SHARE = 0.1
_LONGEST_VALUE = 80


class Feature:
    """A number feature, and what is usual in it."""

    def __init__(self, name: str, kind: pa.DataType, profile: Profile, index: int) -> None:
        self.name, self.index = name, index
        self.low, self.median, self.high = (float(a[index]) for a in (profile.low, profile.median, profile.high))
        self.fences, self.negative_share = profile.fences[index].tolist(), float(profile.negative_share[index])
        self._shares, self._write = profile.shares[index], writer_for(kind)
        self._digits = digits_between(self.low, self.high)
        # Whole numbers are often stored as floats. A narrow range with whole ends, such as 0 to 1, is no sign of that.
        self._looks_whole = self.high - self.low >= 10 and self.low % 1 == self.high % 1 == self.median % 0.5 == 0
        self._is_integer, self.is_boolean = pa.types.is_integer(kind), pa.types.is_boolean(kind)
        self._stored: type = np.float32 if kind == pa.float32() else np.float64
        self._typed_digits = 7 if kind == pa.float32() else 10
        self._exact_digits = max(VALUE_DIGITS, self._digits)
        self.span = cache(self._span)  # many rows share a group, and so a range
        # For a column of a few whole numbers, the share of the rows that hold each.
        self.codes = {
            code: share for code, share in zip(*profile.codes[index].tolist(), strict=True) if not math.isnan(code)
        }

    def exactly(self, value: float, fewest_digits: int = 0) -> str:
        """A value that was evidently typed or rounded, such as 99999.999, keeps all of its digits."""
        with np.errstate(over="ignore"):
            is_short = self._stored(number(value, self._typed_digits)) == self._stored(value)
        return self._write(value, max(self._exact_digits, fewest_digits, self._typed_digits * bool(is_short)))

    def roughly(self, value: float) -> str:
        return self._write(value, self._digits)

    def _span(self, low: float, high: float) -> str:
        """Write a range. A group's range is an estimate, so it is narrowed to values that the column can hold."""
        if not self.negative_share:
            low, high = max(low, 0.0), max(high, 0.0)
        if self.is_boolean:
            low, high = min(low, 1.0), min(high, 1.0)
        # A column may look whole by chance, and so must not turn a group's 0.25 to 0.4 into 0.
        moves_little = high - low >= 10 or all(math.isclose(own, round(own, 0), rel_tol=1e-5) for own in (low, high))
        if self._is_integer or self.is_boolean or (self._looks_whole and moves_little):
            low, high = round(low, 0), round(high, 0)
        digits = digits_between(low, high)
        return " to ".join(dict.fromkeys((self._write(low, digits), self._write(high, digits))))

    @cached_property
    def usual(self) -> str:
        return self.span(self.low, self.high)

    @property
    def is_rarely_negative(self) -> bool:
        return self.negative_share <= _RARELY_NEGATIVE

    def rarity(self, value: float) -> str:
        """Words such as "top 2%, " for a value inside the usual range, where the range does not say what is odd."""
        half_width = self.high / 2 - self.low / 2  # the whole width may overflow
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


@dataclass(slots=True)
class Reason:
    """One feature's part in a row's score. Each stage of the model may put it in its own words."""

    name: str
    index: int  # among the model's features
    weight: float  # its contribution, as a share of the row's largest
    text: str | None  # the value as it is written; None if it is missing
    feature: Feature | None = None  # None for a category
    value: float = math.nan  # of a number
    context: str = ""
    side: str | None = None  # "high", "low" or "median"; None for a category, a code or a missing value
    is_outside: bool = False  # outside the usual range, or a category's value that was never seen
    fences_out: float = 0.0  # the distance from the median, in fences; above 1, the value is a gross error

    @classmethod
    def of_number(cls, feature: Feature, value: float, weight: float) -> "Reason":
        if math.isnan(value):
            context = f"scored as its median, {feature.exactly(feature.median)}"
            return cls(feature.name, feature.index, weight, None, feature, context=context)
        reason = cls(feature.name, feature.index, weight, feature.exactly(value), feature, value)
        reason.compare(feature.low, feature.median, feature.high, feature.fences, feature.usual)
        if value in feature.codes:
            reason.context = f"{percent(feature.codes[value])} of rows"
        elif not reason.is_outside:
            reason.context = feature.rarity(value) + reason.context
        return reason

    def compare(self, low: float, median: float, high: float, fences: Sequence[float], usual: str) -> None:
        """Describe a number by the range that is usual for it."""
        value = self.value
        self.context = f"infinite, usually {usual}" if math.isinf(value) else f"usually {usual}"
        if not (self.feature and value in self.feature.codes):  # a code, such as a status, is neither high nor low
            self.side = "high" if value > median else "low" if value < median else "median"
        self.is_outside = not low <= value <= high
        if self.feature and self.is_outside and math.isfinite(value + low + high):  # It must look outside too.
            self.text = self.feature.exactly(value, digits_between(min(low, value), max(high, value)))
        # A constant column has no fence, since any change at all would be infinitely far past it.
        fence = fences[value > median]
        self.fences_out = abs(value / 2 - median / 2) / fence * 2 if fence else 0.0

    @property
    def is_missing(self) -> bool:
        return self.text is None

    @property
    def statement(self) -> str:
        return f"{self.name} is missing" if self.is_missing else f"{self.name} = {self.text}"

    @property
    def trait(self) -> str:
        """What this row shares with others like it, such as "high fare" or "service = ftp"."""
        return (
            f"{self.side} {self.name}" if self.side else f"missing {self.name}" if self.is_missing else self.statement
        )

    def __str__(self) -> str:
        return f"{self.statement} ({self.context})"


def number_features(columns: Columns, profile: Profile, schema: pa.Schema, names: Sequence[str]) -> list[Feature]:
    """A model's number features. Their values are written in the fitted table's types, or else in those of `schema`."""
    kinds = {field.name: kind for own in (schema, columns.schema) for field, kind in leaves(own)}
    return [
        Feature(name, kinds.get(field.name, pa.float64()), profile, index)
        for index, (field, name) in enumerate(zip(columns.numbers, names, strict=False))
    ]


def leading_reasons(
    contributions: np.ndarray,
    chunk: pa.RecordBatch,
    rows: EncodedRows,
    columns: Columns,
    features: Sequence[Feature],
    names: Sequence[str],
) -> list[list[Reason]]:
    """For each row, the features that contribute most, with the leading one first."""
    weights = np.clip(np.nan_to_num(contributions), 0, None)
    is_infinite = np.pad(np.isinf(rows.numbers), ((0, 0), (0, len(columns.categories))))
    weights = np.where(is_infinite.any(axis=1, keepdims=True), is_infinite, weights)
    # Rounded, so that the last bits of a device's arithmetic do not decide between equal columns.
    weights = (weights / np.maximum(weights.max(axis=1, keepdims=True), np.finfo(float).tiny)).round(4)
    leading = np.argsort(-weights, axis=1, kind="stable")[:, :MOST_REASONS]
    categories = read_fields(chunk, columns.categories)
    texts = [as_texts(pa.chunked_array([own.cast(stored_type(own.type))])) for own in categories]

    weights = np.take_along_axis(weights, leading, axis=1)
    row_indices, places = np.nonzero(weights >= _LEAST_WEIGHT)
    indices = leading[row_indices, places]
    values = np.column_stack([rows.numbers.astype(np.float64), rows.codes.T])[row_indices, indices]
    found: list[list[Reason]] = [[] for _ in range(len(rows))]
    for row, index, value, weight in zip(
        row_indices.tolist(), indices.tolist(), values.tolist(), weights[row_indices, places].tolist(), strict=True
    ):
        if index < len(features):
            found[row].append(Reason.of_number(features[index], value, weight))
        else:
            text = (
                None if value == MISSING_CODE else shortened(texts[index - len(features)][row] or '""', _LONGEST_VALUE)
            )
            found[row].append(Reason(names[index], index, weight, text, is_outside=value == UNSEEN_CODE))
    return found

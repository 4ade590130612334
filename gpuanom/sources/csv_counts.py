"""What a pass over a CSV file counts about one column's text."""

from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.sources import csv_values as values_as

Convert = Callable[[pa.Array], pa.Array]

_MOST_DISTINCT = 2048  # More different values than this are not counted, so that memory stays flat.
_MARKERS, _NOTHING = pa.array(values_as.MARKERS), pa.array([], pa.string())
_OFFSET = r":\d\d(?:\.\d+)? ?(?P<offset>[-+]\d\d(?::?\d\d)?)$"
_FEWEST_CODE_DIGITS = 20


class TextCounts:
    """A value is a text that does not stand for a missing one, without the spaces around it."""

    def __init__(self, readings: Mapping[str, Convert], has_times: bool) -> None:
        self._readings, self._has_times = readings, has_times
        self.fits: Counter[str] = Counter()  # how many values each reading can read
        self.values = self.like_numbers = 0
        self.codes = 0  # digits that would not survive as a number
        self.blank, self.has_quoted_blank = 0, False
        self.is_clean = True  # whether every text is a value as it stands
        self.is_spaced = True  # whether every text starts with a space
        self.longest = 0
        self.widths: set[int] = set()  # those of each batch's shortest and longest value
        self.first: str | None = None
        self.non_iso: str | None = None  # a text that has digits and does not start like an ISO date
        self.markers: set[str] = set()
        self.offsets: set[str] = set()  # of its times; empty text for a time without one
        self.numbers = self.words = _NOTHING  # the different values that look like numbers, and the others
        self.first_unreadable: str | None = None  # a value that is no plain number

    @property
    def has_too_many_to_compare(self) -> bool:
        return len(self.numbers) == len(self.words) == _MOST_DISTINCT

    def add(self, texts: pa.Array) -> pa.Array | None:
        """Returns each row's number or null, if all the values are plain numbers."""
        self.blank += texts.null_count
        if texts.null_count == len(texts):
            return pa.nulls(len(texts), pa.float64())
        self.longest = max(self.longest, pc.max(pc.binary_length(texts)).as_py())
        self.is_spaced = self.is_spaced and not pc.starts_with(texts, " ").false_count
        values, numbers = texts, values_as.plain_floats(texts)
        if numbers is None:
            values = self._clean(texts)
            numbers = None if self.is_clean else values_as.plain_floats(values)
        if not len(values := values.drop_null() if values.null_count else values):
            return numbers
        self.first = self.first or values[0].as_py()
        self.values += len(values)
        widths = pc.binary_length(values).to_numpy()
        self.widths |= {int(widths.min()), int(widths.max())}
        if numbers is not None:
            self._add_numbers(values, numbers.drop_null().to_numpy())
        else:  # Patterns are slow, and text mostly repeats.
            distinct, repeats = pc.value_counts(values).flatten()
            self._add_text(distinct, repeats.to_numpy())
        return numbers

    def _clean(self, texts: pa.Array) -> pa.Array:
        values = values_as.cleaned(texts)
        self.is_clean = self.is_clean and values.equals(texts)
        if values.null_count > texts.null_count:
            missing = texts.filter(values.is_null()).unique().drop_null()
            self.has_quoted_blank |= "" in missing.to_pylist()
            missing = pc.utf8_trim_whitespace(missing)
            self.markers.update(missing.filter(pc.is_in(missing, _MARKERS)).to_pylist())
        return values

    def _add_numbers(self, values: pa.Array, numbers: np.ndarray) -> None:
        is_whole = np.floor(numbers) == numbers  # Only these can be integers or codes.
        whole = values if is_whole.all() else values.take(np.flatnonzero(is_whole))
        for key, convert in self._readings.items():
            tried = whole if key == "integer" else values
            if key != "boolean" and len(tried):
                self.fits[key] += len(tried) - (0 if key == "float" else convert(tried).null_count)
        self.like_numbers += len(values)
        self.codes += int(_are_codes(whole).sum()) if len(whole) else 0
        self.numbers, self.non_iso = _joined(self.numbers, values), self.non_iso or values[0].as_py()

    def _add_text(self, distinct: pa.Array, repeats: np.ndarray) -> None:
        def rows_where(flags: pa.Array) -> int:
            return int(repeats[flags.to_numpy(zero_copy_only=False)].sum())

        is_number = values_as.looks_like_number(distinct)
        for key, convert in self._readings.items():
            if is_number.true_count or key == "boolean":
                self.fits[key] += rows_where(convert(distinct).is_valid())
        self.like_numbers += rows_where(is_number)
        if not self.first_unreadable and len(others := distinct.filter(values_as.floats(distinct).is_null())):
            self.first_unreadable = others[0].as_py()
        self.codes += int(repeats[_are_codes(distinct)].sum())
        self.numbers = _joined(self.numbers, distinct.filter(is_number))
        self.words = _joined(self.words, distinct.filter(pc.invert(is_number)))
        if not self.non_iso:
            others = distinct.filter(pc.invert(pc.match_substring_regex(distinct, r"^\d{4}-\d\d|^\D*$")))
            self.non_iso = others[0].as_py() if len(others) else None
        if self._has_times:
            self.offsets.update(pc.struct_field(pc.extract_regex(distinct, _OFFSET), 0).fill_null("").unique().tolist())


def _are_codes(values: pa.Array) -> np.ndarray:
    widths = pc.binary_length(values).to_numpy()
    is_padded = pc.starts_with(values, "0").to_numpy(zero_copy_only=False) & (widths > 1)
    is_digits = pc.ascii_is_decimal(values).to_numpy(zero_copy_only=False)
    return is_digits & (is_padded | (widths >= _FEWEST_CODE_DIGITS))


def _joined(distinct: pa.Array, values: pa.Array) -> pa.Array:
    """The different values of both, up to the limit. The first few values often reach it."""
    for part in (values[: 2 * _MOST_DISTINCT], values[2 * _MOST_DISTINCT :]):
        if len(part) and len(distinct) < _MOST_DISTINCT:
            distinct = pa.concat_arrays([pa.chunked_array([distinct, part]).unique()[:_MOST_DISTINCT]])
    return distinct

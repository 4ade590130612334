"""The ways to read a CSV column's text as numbers or booleans. Each gives null for a value that does not fit."""

from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# These are missing values in any column but one of text. There, NA may well be Namibia, so one of the first kind is
# missing only if the file's other columns show that it is used that way.
MARKERS = ["NA", "N/A", "#N/A", "NULL", "null", "NaN", "nan", "\\N", "<NA>", "NaT"]
MISSING = ["", *MARKERS, "na", "n/a", "Null", "None", "none", "-", "?", "."]

_SEPARATORS = "' \u2019\u00a0\u202f"  # between thousands, whatever the decimal mark is
_FLOAT = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan(\(\w*\))?)"
_WITH_POINT = rf"[-+]?(\d*|[1-9]\d{{0,2}}((,\d\d)*[,{_SEPARATORS}]\d{{3}})+)(\.\d*)?([eE][-+]?\d+)?"
_WITH_COMMA = rf"[-+]?(\d*|[1-9]\d{{0,2}}([.{_SEPARATORS}]\d{{3}})+)(,\d*)?([eE][-+]?\d+)?"
_DECORATION = "[-+\u2212()<>$\u20ac\u00a3\u00a5% \u00a0]*"
_UNIT = r" [a-zA-Z\x{b0}/]{1,4}"
_DECORATED = f"{_DECORATION}({_WITH_POINT}|{_WITH_COMMA})({_DECORATION}|{_UNIT})"
# A value looks like a number if it matches both patterns in full.
NUMBER_PATTERNS = f"{_DECORATED}|{_FLOAT}", rf".*\d.*|{_FLOAT}"

_MISSING, _NULL, _BOOLEANS = pa.array(MISSING), pa.scalar(None, pa.string()), pa.array(["true", "false"])
_INT64_LIMITS = [pa.scalar(Decimal(limit), pa.decimal128(38)) for limit in (-(2**63), 2**63 - 1)]
_FIRST_FEW = 16


def cleaned(texts: pa.Array) -> pa.Array:
    """Without the spaces around each value, and with null for whatever stands for a missing one."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(texts, _MISSING), _NULL, texts)


def plain_floats(texts: pa.Array) -> pa.Array | None:
    """The numbers, if Arrow reads every value as it stands. That is the usual case, and needs no pattern."""
    with suppress(pa.ArrowInvalid):
        texts[:_FIRST_FEW].cast(pa.float64())  # Arrow goes on after a value that fails, and each failure is slow.
        numbers = texts.cast(pa.float64())
        return None if pc.is_nan(numbers).true_count else numbers
    return None


def floats(texts: pa.Array) -> pa.Array:
    numbers = plain_floats(texts)
    return _only(texts, fully_matches(texts, _FLOAT)).cast(pa.float64()) if numbers is None else numbers


def integers(texts: pa.Array) -> pa.Array:
    unsigned = pc.ascii_ltrim(texts, "+-")
    is_whole = pc.ascii_is_decimal(unsigned)
    if not is_whole.true_count:
        return pa.nulls(len(texts), pa.int64())
    with suppress(pa.ArrowInvalid):
        return _only(texts, is_whole).cast(pa.int64())
    numbers = _only(texts, fully_matches(texts, r"[-+]?\d{1,38}")).cast(pa.decimal128(38))
    fits = pc.and_(pc.greater_equal(numbers, _INT64_LIMITS[0]), pc.less_equal(numbers, _INT64_LIMITS[1]))
    return pc.if_else(fits, numbers, None).cast(pa.int64())


def booleans(texts: pa.Array) -> pa.Array:
    return pc.invert(pc.index_in(pc.ascii_lower(texts), _BOOLEANS).cast(pa.bool_()))


def with_decimal_point(texts: pa.Array) -> pa.Array:
    return floats(_without(_only(texts, fully_matches(texts, _WITH_POINT)), ","))


def with_decimal_comma(texts: pa.Array) -> pa.Array:
    return floats(pc.replace_substring(_without(_only(texts, fully_matches(texts, _WITH_COMMA)), "."), ",", "."))


def looks_like_number(texts: pa.Array) -> pa.Array:
    """Whether a value is a number, perhaps with separators, a currency or a unit."""
    return pc.and_(*(fully_matches(texts, pattern) for pattern in NUMBER_PATTERNS))


def fully_matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$")


def are_blank(columns: Iterable[pa.Array], count: int, null_is_blank: bool = True) -> np.ndarray:
    """Which of `count` rows have nothing but spaces in every column."""
    blank = np.ones(count, bool)
    for texts in columns:
        is_blank = pc.equal(pc.utf8_trim_whitespace(texts), "").fill_null(null_is_blank)
        blank &= is_blank.to_numpy(zero_copy_only=False)
        if not blank.any():
            break
    return blank


def _only(texts: pa.Array, is_kept: pa.Array) -> pa.Array:
    return texts if is_kept.true_count + texts.null_count == len(texts) else pc.if_else(is_kept, texts, _NULL)


def _without(texts: pa.Array, thousands: str) -> pa.Array:
    return pc.replace_substring_regex(texts, f"[{thousands}{_SEPARATORS}]", "")

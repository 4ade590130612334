"""Comparing a column with a literal of `where` exactly, whatever the column's type."""

import math
import operator
import re
from decimal import Decimal
from fractions import Fraction
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.inputs.arrow import plain_numbers

type Literal = Decimal | str  # True and false are 1 and 0.

# By the names of Arrow's functions.
_OPERATORS = {"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le}
_OPERATORS |= {"greater": operator.gt, "greater_equal": operator.ge}
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_LARGEST_EXPONENT = 400  # Beyond any column's range. An exact fraction of 1e999999999 would fill the memory.
_FRACTION_OF_A_SECOND = re.compile(r"(?<=:\d\d:\d\d)\.\d+")
ZONE = re.compile(r"(?<=\d)[ T]\d\d.*(Z|[+-]\d\d(:?\d\d)?)$")


def compare(values: pa.Array, test: str, literal: Literal) -> pa.Array:
    """Apply Arrow's comparison function `test`. Raises ValueError, ArithmeticError or an Arrow error if it cannot."""
    kind = values.type
    if pa.types.is_boolean(kind):
        return compare(values.cast(pa.int8()), test, literal)
    if pa.types.is_floating(kind):
        return _compare_floats(plain_numbers(values), test, float(as_number(literal)))
    if pa.types.is_integer(kind):
        return _compare_ticks(values, test, Fraction(as_number(literal)))
    if pa.types.is_decimal(kind):
        wide = values if kind.bit_width >= 128 else values.cast(pa.decimal128(kind.precision, kind.scale))
        return _compare_ticks(wide, test, Fraction(as_number(literal)) * Fraction(10) ** kind.scale)
    if pa.types.is_temporal(kind):
        seconds = Fraction(as_number(literal)) if pa.types.is_duration(kind) else _seconds(literal, kind)
        per_second = Fraction(1, 86_400) if kind == pa.date32() else _TICKS_PER_SECOND[getattr(kind, "unit", "ms")]
        ticks = values.view(pa.int64() if kind.bit_width == 64 else pa.int32())
        return _compare_ticks(ticks, test, seconds * per_second)
    if kind == pa.uuid():
        return pc.call_function(test, [values.storage, pa.scalar(UUID(str(literal)).bytes, kind.storage_type)])
    if isinstance(literal, str):
        return pc.call_function(test, [values, pa.scalar(literal).cast(kind)])
    if not is_text(kind):
        raise ValueError("the column holds no numbers")
    # Such text is usually a partition key, as in month=07, so it has few distinct values.
    texts = values.dictionary_encode()
    outcomes = [_OPERATORS[test](as_number(text), literal) for text in texts.dictionary.to_pylist()]
    return pa.array(outcomes, pa.bool_()).take(texts.indices)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def as_number(literal: Literal) -> Decimal:
    if isinstance(literal, Decimal):
        return literal
    try:
        number = Decimal({"true": "1", "false": "0"}.get(literal.lower(), literal))
    except ArithmeticError:
        number = Decimal("NaN")
    if number.is_nan():
        raise ValueError(f"{literal!r} is not a number")
    if abs(number.adjusted()) > _LARGEST_EXPONENT:
        raise ValueError(f"{literal} is out of range")
    return number


def _compare_floats(values: pa.Array, test: str, number: float) -> pa.Array:
    # A float32 column is compared with the nearest float32, so that `x = 0.1` finds its rows.
    limits = np.finfo(np.float32)
    is_single = values.type == pa.float32() and (
        not number or limits.smallest_subnormal <= np.float64(abs(number)) <= limits.max
    )
    return pc.call_function(test, [values, pa.scalar(number, pa.float32() if is_single else pa.float64())])


def _compare_ticks(values: pa.Array, test: str, ticks: Fraction) -> pa.Array:
    """Compare integers, or decimals in units of their last digit, with a number that the column may not hold."""
    kind = values.type
    if pa.types.is_decimal(kind):
        low, high = 1 - 10**kind.precision, 10**kind.precision - 1
    else:
        limits = np.iinfo(kind.to_pandas_dtype())
        low, high = limits.min, limits.max
    if not low <= ticks <= high or (ticks.denominator > 1 and test in ("equal", "not_equal")):
        return pa.repeat(_OPERATORS[test](low, ticks), len(values))  # Every value gives the same answer.
    whole = math.ceil(ticks) if test in ("less", "greater_equal") else math.floor(ticks)
    bound = Decimal(f"{whole}e{-kind.scale}") if pa.types.is_decimal(kind) else whole
    return pc.call_function(test, [values, pa.scalar(bound, kind)])


def _seconds(literal: Literal, kind: pa.DataType) -> Fraction:
    """A date or time as exact seconds since 1970, or since midnight. A time without a zone is in the column's zone."""
    if not isinstance(literal, str):
        raise ValueError("a date or time needs quotes")
    fraction, zone = _FRACTION_OF_A_SECOND.search(literal), getattr(kind, "tz", None)
    text = "1970-01-01 " * pa.types.is_time(kind) + _FRACTION_OF_A_SECOND.sub("", literal)
    if ZONE.search(text):
        if not zone:
            raise ValueError("the column has no time zone")
        moment = pa.scalar(text).cast(pa.timestamp("s", "UTC"))
    else:
        moment = pa.scalar(text).cast(pa.timestamp("s"))
        moment = pc.assume_timezone(moment, zone) if zone else moment
    return moment.value + Fraction(fraction[0] if fraction else 0)

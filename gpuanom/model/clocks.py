"""Which clock a time is read on, when its hour, weekday or month decides a row's group."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.errors import InputError
from gpuanom.inputs.arrow import UTC_NAMES, is_text
from gpuanom.model.fields import BLANK_PATTERN, matches

_OFFSET = r"(:\d\d(?:\.\d+)?)\s?(Z|UTC|[+-]\d\d(?::?\d\d)?)$"
_ZERO_OFFSET = r":\d\d(\.\d+)?\s?(Z|UTC|[+-]00(:?00)?)\s*$"
_DAYLIGHT_SAVING = timedelta(hours=1)
_FIRST_FEW = 16


def is_offset(zone: str | None) -> bool:
    """Whether a zone is only an offset, as in a CSV file, which says nothing of daylight saving."""
    return bool(zone and zone[0] in "+-")


def utc_share(texts: Sequence[pa.Array]) -> float:
    """The share of ISO times whose offset is zero."""
    times = pa.chunked_array(texts, pa.large_string())
    return pc.mean(matches(times.filter(matches(times, r"\d")), _ZERO_OFFSET)).as_py() or 0.0


def has_lost_its_clock(values: pa.Array, fitted_utc_share: float) -> bool:
    """Whether these times are in UTC, where the fitted text was local. London's winter has a zero offset too."""
    if is_text(values.type):
        return not fitted_utc_share and bool(pc.any(matches(values, _ZERO_OFFSET)).as_py())
    zone = getattr(values.type, "tz", None)
    return fitted_utc_share < 1 if zone in UTC_NAMES else zone == "+00:00" and not fitted_utc_share


def on_clock(values: pa.Array, zone: str | None) -> pa.Array:
    """Times, or ISO text, in the fitted column's `zone`.

    A time stays as it was written if it or the column has no zone, or if daylight saving explains the difference.
    """
    if is_text(values.type):
        with suppress(pa.ArrowInvalid):  # Plain ISO times without an offset need none of the slow patterns.
            values[:_FIRST_FEW].cast(pa.timestamp("us"))  # Arrow would go on after a failure, and slowly.
            return values.cast(pa.timestamp("us"))
        values = pc.if_else(matches(values, BLANK_PATTERN), None, pc.ascii_trim_whitespace(values))
        values = pc.replace_substring_regex(values, r"(\.\d{6})\d+", r"\1")
        clock = pc.replace_substring_regex(values, _OFFSET, r"\1")
        written = clock.cast(pa.timestamp("us"))
        if not zone:
            return written
        values = pc.replace_substring(pc.replace_substring_regex(values, _OFFSET, r"\1\2"), "UTC", "Z")
        instants = pc.if_else(pc.equal(clock, values), None, values).cast(pa.timestamp("us", zone))
    elif zone and getattr(values.type, "tz", None):
        instants = values.cast(pa.timestamp(values.type.unit, zone))
        if not is_offset(zone) or values.type.tz in (zone, *UTC_NAMES):
            return instants
        written = pc.local_timestamp(values)
    else:
        return values
    converted = pc.coalesce(pc.local_timestamp(instants), written)
    if not is_offset(zone):
        return converted
    is_near = pc.less_equal(pc.abs(pc.subtract(converted, written)), _DAYLIGHT_SAVING)
    has_moved = pc.and_(is_near, pc.not_equal(converted, written))
    # Programs write both UTC and London's winter time as +00:00 or Z.
    is_unclear = pc.and_(has_moved, zone == "+00:00" or pc.equal(written, instants.cast(written.type)))
    if pc.any(is_unclear).as_py():
        raise InputError(
            f"the fitted times had the offset {zone}, and {values.filter(is_unclear)[0]} has another, which may mean "
            "daylight saving or a change to or from UTC. Fit again on times with a named zone, such as a Parquet "
            "file's, or for daylight saving on rows from both sides of the change"
        )
    return pc.if_else(has_moved, written, converted)

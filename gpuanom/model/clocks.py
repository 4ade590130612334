"""Which clock a time is read on, when its hour, weekday or month decides a row's group."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.inputs.arrow import is_text
from gpuanom.model.fields import BLANK_PATTERN, matches

_OFFSET = r"(:\d\d(?:\.\d+)?)\s?(Z|[+-]\d\d(?::?\d\d)?)$"
_DAYLIGHT_SAVING = timedelta(hours=1)


def on_clock(values: pa.Array, zone: str | None) -> pa.Array:
    """Times, or ISO text, in the fitted column's `zone`. If it or a time has no zone, the time stays as it was written.

    A zone that is only an offset, as in a CSV file, says nothing of daylight saving. So a time whose own offset is
    within an hour of it stays as it was written too.
    """
    is_offset = bool(zone and zone[0] in "+-")
    if is_text(values.type):
        values = pc.if_else(matches(values, BLANK_PATTERN), None, pc.ascii_trim_whitespace(values))
        clock = pc.replace_substring_regex(values, _OFFSET, r"\1")
        written = clock.cast(pa.timestamp("ns"))
        if not zone:
            return written
        with_offsets = pc.if_else(pc.equal(clock, values), None, pc.replace_substring_regex(values, _OFFSET, r"\1\2"))
        instants, is_local = with_offsets.cast(pa.timestamp("ns", zone)), pc.invert(pc.ends_with(values, "Z"))
    elif zone and getattr(values.type, "tz", None):
        instants = values.cast(pa.timestamp(values.type.unit, zone))
        if not is_offset or values.type.tz in (zone, "UTC"):
            return instants
        written, is_local = pc.local_timestamp(values), True
    else:
        return values
    converted = pc.coalesce(pc.local_timestamp(instants), written)
    if not is_offset:
        return converted
    is_near = pc.less_equal(pc.abs(pc.subtract(converted, written)), _DAYLIGHT_SAVING)
    return pc.if_else(pc.and_(is_near, is_local), written, converted)

"""pandas Period columns, as the timestamps at which the periods start.

Arrow stores a period as a count since 1970. It shows that count as a plain integer unless pandas has registered
its extension type, so without this a column would be a number in one process and not in another.
"""

import json

import numpy as np
import pyarrow as pa

from gpuanom.errors import InputError

_MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_WEEKDAYS = ["MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN"]
_MONTHS_PER_PERIOD = {"Y": 12, "A": 12, "Q": 3}
# pandas' names for NumPy's units, with those that it used before version 2.2.
_UNITS = {"M": "M", "D": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
_UNITS |= {"H": "h", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}


def period_frequency(field: pa.Field) -> str | None:
    """The frequency of a Period column, such as "M" or "Q-DEC". None for any other column."""
    metadata = field.metadata or {}
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def period_starts(periods: pa.Array, frequency: str) -> pa.Array:
    periods = getattr(periods, "storage", periods)
    counts = periods.fill_null(0).to_numpy()
    name, _, end = frequency.lstrip("0123456789").partition("-")
    if name in _MONTHS_PER_PERIOD:  # a fiscal year is named after the calendar year in which it ends
        starts = (counts * _MONTHS_PER_PERIOD[name] + _MONTHS.index(end or "DEC") - 11).astype("M8[M]")
    elif name == "W":  # week 0 of those that end on a Sunday starts 10 days before 1970
        starts = (counts * 7 + (_WEEKDAYS.index(end or "SUN") + 1) % 7 - 10).astype("M8[D]")
    elif name == "B":
        starts = np.busday_offset(np.datetime64("1970-01-01"), counts)
    elif name in _UNITS:
        starts = counts.astype(f"M8[{_UNITS[name]}]")
    else:
        raise InputError(f"A Period column has the unknown frequency {frequency!r}. Convert it with to_timestamp().")
    is_null = periods.is_null().to_numpy(zero_copy_only=False)
    return pa.array(starts.astype("M8[ns]" if starts.dtype == "M8[ns]" else "M8[us]"), mask=is_null)

"""Recognising dates that are stored as text or as numbers. Scoring one would make all of next month anomalous."""

import re
from collections.abc import Callable, Sequence

import numpy as np

_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
# Before a separator, any word that starts like a month will do, as in other languages. MARKET12 is no date.
_MONTH_IN_A_DATE = rf"({_MONTH}|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(\.?[- ]|\.))"
DATE_PATTERN = (
    r"^\s*((19|20)\d\d([-/]\d\d?([-/]\d\d?)?|\.\d\d?\.\d\d?|(0[1-9]|1[0-2])[0-3]\d|[- ]?[qw]\d\d?)"
    r"|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d?/(19|20)\d\d|\d\d?:\d\d(:\d\d(\.\d+)?)?"
    rf"|([a-z]+,? )?(\d\d?[- ]?)?{_MONTH_IN_A_DATE}(\d\d?,? )?\d\d(\d\d)?)([t ,].*)?$"
)
MONTH_PATTERN = rf"^\s*{_MONTH}\s*$"

_UNIX_TIMES = {unit: (5e8 * unit, 4e9 * unit) for unit in (1, 1e3, 1e6, 1e9)}  # by ticks per second
_DAYS, _MONTHS = (1900_01_01, 2200_12_31), (1900_01, 2200_12)
# By the last word of a column's name, the ranges of numbers that are dates.
_RANGES: dict[str, Sequence[tuple[float, float]]] = {
    "year": [(1900, 2200)],
    "month": [(1, 12), _MONTHS],
    "period": [_MONTHS, _DAYS],
    **dict.fromkeys(("date", "day", "dt", "datekey", "yyyymmdd"), (_DAYS, *_UNIX_TIMES.values())),
    **dict.fromkeys(("time", "timestamp", "ts", "at", "epoch", "datetime", "unixtime"), (*_UNIX_TIMES.values(),)),
}
# Last words that only say how a date is written, as in timestamp_ms or date_key.
_UNITS = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e3, "millis": 1e3, "us": 1e6, "micros": 1e6, "ns": 1e9}
_FORMS = {*_UNITS, "utc", "gmt", "local", "unix", "key", "int"}
_EVENTS = "created", "updated", "modified"
_MOST_YEARS = 10  # Years that span more, such as years of birth, describe the rows and not the batch.


def is_calendar(name: str, read_numbers: Callable[[], np.ndarray]) -> bool:
    """Whether a column of this name and these numbers holds dates, or parts of them."""
    words = [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    unit = 0.0
    while words and words[-1] in _FORMS:
        unit = _UNITS.get(words.pop(), unit)
    if words and words[-1] in _EVENTS and set(words[:-1]) <= {"last", "date", "time"}:
        words = ["date"]
    if not words or words[-1] not in _RANGES or "per" in words or not len(numbers := read_numbers()):
        return False
    low, high = np.quantile(numbers, [0.01, 0.99], method="nearest")
    if high < _UNIX_TIMES[1][0] and (numbers % 1).any():
        return False
    if name.strip().casefold() in ("year", "month", "day", "date"):
        return True
    ranges = [_UNIX_TIMES[unit]] if unit else _RANGES[words[-1]]  # 2e9 in time_ns is a duration.
    is_in_range = any(start <= low and high <= stop for start, stop in ranges)
    return is_in_range and (words[-1] != "year" or high - low < _MOST_YEARS)

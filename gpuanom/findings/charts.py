"""The geometry of the page's charts, which its template draws as SVG. Places and heights run from 0 to 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuanom.core.text import VALUE_DIGITS, digits_between, number, percent, plural, shortened
from gpuanom.findings.places import Level, Measure, Places, Suspects, natural_order
from gpuanom.model.profile import ABOVE, BELOW, BINS, MISSING
from gpuanom.model.reasons import Feature
from gpuanom.model.series import Series

_MOST_PLACES, _MOST_LEVELS = 60, 4
_AXIS_CHARACTERS = 56


class Bar(NamedTuple):
    left: float
    width: float
    height: float
    style: str
    tip: str


class Tick(NamedTuple):
    place: float
    text: str


class Line(NamedTuple):
    points: list[tuple[float, float]]  # each point's place and height
    style: str


class Chart(NamedTuple):
    title: str
    bars: list[Bar]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    note: str = ""
    x_mark: Tick | None = None
    y_mark: Tick | None = None
    lines: Sequence[Line] = ()
    dot: tuple[float, float] | None = None


def score_chart(counts: np.ndarray, low: float, high: float, threshold: float) -> Chart:
    """`counts` are of equal bins from `low` to `high`, then of all above. The scale is logarithmic."""
    bins, span = len(counts) - 1, 0.95
    edges = np.linspace(low, high, bins + 1)
    decades = math.log10(max(counts.max(), 1)) + 0.5

    def place(score: float) -> float:
        return min(max((score - low) / (high - low), 0), 1) * span

    def height(count: int) -> float:
        return (math.log10(count) + 0.4) / decades

    bars = []
    for start, stop, count in zip(edges, edges[1:], counts.tolist(), strict=False):
        tip = f"{number(start, 4)} to {number(stop, 4)}: {plural(count, 'row')}"
        # The bin that holds the threshold changes colour there.
        for left, right, style in ((start, min(stop, threshold), "normal"), (max(start, threshold), stop, "flagged")):
            if count and right > left:
                bars.append(Bar(place(left), place(right) - place(left), height(count), style, tip))
    if beyond := int(counts[-1]):
        bars.append(Bar(0.975, 0.015, height(beyond), "flagged", f"above {number(high, 4)}: {plural(beyond, 'row')}"))
    x_ticks = [Tick(place(score), number(score)) for score in _round_numbers(low, high, 8) if place(score) < 0.93]
    y_ticks = [Tick(height(10**power), _thousands(power)) for power in range(int(decades - 0.5) + 1)]
    mark = Tick(place(threshold), f"threshold {number(threshold, 4)}")
    return Chart("Rows by anomaly score", bars, x_ticks + [Tick(0.982, "higher")] * bool(beyond), y_ticks, x_mark=mark)


def feature_chart(feature: Feature, normal: np.ndarray, flagged: np.ndarray) -> Chart:
    """The share of flagged rows in each bin of the usual range, and on either side of it, over that of normal rows."""
    shares = {"normal": normal / max(normal.sum(), 1), "flagged over": flagged / max(flagged.sum(), 1)}
    # On a square-root scale, or one common value would flatten all others.
    tallest = math.sqrt(max(own[:MISSING].max() for own in shares.values())) or 1.0
    start, span = 0.15, 0.7
    slots = {at: (start + span * at / BINS, span / BINS, "in this bin") for at in range(BINS)}
    slots |= {BELOW: (0.005, 0.05, "below the usual range"), ABOVE: (0.945, 0.05, "above the usual range")}
    bars = [
        Bar(left, width, math.sqrt(own[at]) / tallest, style, f"{percent(own[at])} of {style.split()[0]} rows {where}")
        for style, own in shares.items()
        for at, (left, width, where) in slots.items()
        if own[at]
    ]
    ends = [Tick(start, feature.roughly(feature.low))]
    if feature.high > feature.low:
        ends.append(Tick(start + span, feature.roughly(feature.high)))
        middle = feature.roughly(feature.low / 2 + feature.high / 2)
        if len(middle) < 9 and middle != ends[-1].text and not feature.is_boolean:
            ends.append(Tick(start + span / 2, middle))
    y_ticks = [Tick(math.sqrt(share) / tallest, percent(share)) for share in (0.01, 0.1, 0.25, 0.5, 1)]
    ours, theirs = shares["flagged over"], shares["normal"]
    parts = {"Outside the usual range": [BELOW, ABOVE], "Missing": [MISSING]}
    note = " ".join(
        f"{what}: {percent(ours[at].sum())} of flagged rows, {percent(theirs[at].sum())} of normal."
        for what, at in parts.items()
        if max(ours[at].sum(), theirs[at].sum()) >= 0.01
    )
    if max(len(end.text) for end in ends) > 7:  # too long to stand between the two outer bars' marks
        x_ticks = [Tick(0.5, feature.usual)]
    else:
        x_ticks = [Tick(0.03, "<"), *ends, Tick(0.97, ">")]
    return Chart(feature.name, bars, x_ticks, [tick for tick in y_ticks if tick.place <= 1], note)


def place_charts(places: Places) -> list[Chart]:
    """One chart for each partition key, for folders that hold several files, and for files; coarsest first."""
    distinct = {level.of_file.tobytes(): level for level in places.levels}  # a coarser name for the same places wins
    levels = list(distinct.values())[::-1]
    levels = levels[: _MOST_LEVELS - 1] + levels[_MOST_LEVELS - 1 :][-1:]
    charts = [_place_chart(level, places.flagged, places.with_many_flagged, "Share flagged") for level in levels]
    if places.with_many_missing.places:
        telling = next((level for level in levels if places.missing.compare(level)[0].any()), levels[-1])
        charts.append(_place_chart(telling, places.missing, places.with_many_missing, "Missing values per row"))
    return charts


def _place_chart(level: Level, measure: Measure, suspects: Suspects, what: str) -> Chart:
    written = percent if what == "Share flagged" else lambda rate: number(rate, 2)
    events, rows = level.sums(measure.events), level.sums(measure.rows)
    rates, overall = events / np.maximum(rows, 1), events.sum() / max(rows.sum(), 1)
    is_suspect = measure.compare(level)[0] | (level.sums(measure.rows * (suspects.of_file < 0)) == 0)
    shown, note = np.flatnonzero(rows), ""
    if len(shown) > _MOST_PLACES:
        note = f"The {_MOST_PLACES} of {len(shown):,} that are furthest above the rate of the whole table."
        surprise = (rates - overall) * np.sqrt(rows)  # so that a tiny file's luck does not fill the chart
        shown = shown[np.argsort(-surprise[shown], kind="stable")[:_MOST_PLACES]]
    order = sorted(shown.tolist(), key=lambda at: natural_order(level.labels[at]))
    tallest, slot = 1.05 * rates[order].max(initial=0) or 0.01, 1 / max(len(order), 1)
    width = min(0.8 * slot, 0.1)
    bars = [
        Bar(
            (index + 0.5) * slot - width / 2, width, rates[at] / tallest, "flagged" if is_suspect[at] else "normal",
            f"{level.name(at)}: {written(rates[at])} over {plural(int(rows[at]), 'row')}",
        )
        for index, at in enumerate(order)
    ]  # fmt: skip
    labels = [shortened(level.labels[at], 24) for at in order]
    step = math.ceil(len(labels) * (max(map(len, labels), default=0) + 2) / _AXIS_CHARACTERS) or 1
    x_ticks = [Tick((index + 0.5) * slot, labels[index]) for index in range((step - 1) // 2, len(labels), step)]
    if step > 1:
        x_ticks = x_ticks if max(map(len, labels)) <= 10 else []
        highest = sorted(order, key=lambda at: -rates[at])[:3]
        note += f" Highest: {', '.join(f'{shortened(level.name(at), 80)} ({written(rates[at])})' for at in highest)}."
    y_ticks = [Tick(rate / tallest, written(rate)) for rate in _round_numbers(0, tallest, 4)]
    mark = Tick(overall / tallest, f"whole table: {written(overall)}")
    return Chart(f"{what}, by {level.noun}", bars, x_ticks, y_ticks, note.strip(), y_mark=mark)


def series_chart(series: Series, title: str, note: str) -> Chart:
    """A column over time, on the band that is usual for each row's group, with a dot on the top row."""
    low, high = np.quantile(series.values, [0.01, 0.99]).tolist()  # other wild values must not flatten the line
    low, high = min(low, series.lows.min(), series.value), max(high, series.highs.max(), series.value)
    margin = 0.05 * (high - low) or 1.0
    low, high, first, last = low - margin, high + margin, series.times[0], series.times[-1]

    def points(times: np.ndarray, values: np.ndarray) -> list[tuple[float, float]]:
        places, heights = (times - first) / (last - first), np.clip((values - low) / (high - low), 0, 1)
        return list(zip(places.tolist(), heights.tolist(), strict=True))

    # The band is flat within a group, so it needs only the points on either side of a step.
    steps = (np.diff(series.lows) != 0) | (np.diff(series.highs) != 0)
    corners = np.append(True, steps) | np.append(steps, True)
    upper, lower = (points(series.times[corners], edge[corners]) for edge in (series.highs, series.lows))
    lines = [Line(upper + lower[::-1], "band"), Line(points(series.times, series.values), "series")]
    x_ticks = [Tick(place, series.write_time(first + place * (last - first))) for place in (0.17, 0.5, 0.83)]
    digits = max(VALUE_DIGITS, digits_between(low, high))
    y_ticks = [Tick((value - low) / (high - low), number(value, digits)) for value in _round_numbers(low, high, 5)]
    (dot,) = points(np.array([series.time]), np.array([series.value]))
    return Chart(title, [], x_ticks, y_ticks, note, lines=lines, dot=dot)


def _round_numbers(low: float, high: float, most: int) -> list[float]:
    if not 0 < (least_step := (high - low) / most) < math.inf:
        return []
    unit = 10.0 ** math.floor(math.log10(least_step))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least_step)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)][: most + 1]


def _thousands(power: int) -> str:
    return f"{10 ** (power % 3)}{['', 'k', 'M', 'G', 'T', 'P', 'E'][power // 3]}"

"""Rates by file, folder and partition, and the places whose rates are far above the rest."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammainc

from gpuanom.core.text import number, percent, plural
from gpuanom.sources.listing import partition_of

FAR_ABOVE = 5
_FEWEST_EVENTS = 5
_FALSE_ALARMS = 1e-3  # the accepted chance that any place of a level stands out by luck
# Excesses of missing values per row: the smallest that is worth reporting, and one that is reported whatever the
# other places' rate, because it amounts to most of a column.
_SOME_OF_A_COLUMN, _MOST_OF_A_COLUMN = 0.05, 0.75
_MOST_OF_A_PLACE = 0.75


class FileCounts(NamedTuple):
    """Each field has one entry per file."""

    names: Sequence[str]
    rows: np.ndarray
    flagged: np.ndarray
    missing: np.ndarray  # the number of missing values in the scored columns


class Level(NamedTuple):
    """One way to divide the files into places."""

    key: str | None  # None for files and folders
    noun: str
    labels: list[str]
    of_file: np.ndarray

    def sums(self, counts: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_file, counts, len(self.labels))

    def name(self, place: int) -> str:
        return self.labels[place] if self.key is None else f"{self.key}={self.labels[place]}"


class Suspect(NamedTuple):
    name: str
    evidence: str
    events: int


@dataclass(frozen=True)
class Suspects:
    places: list[Suspect]  # those with the most events first
    of_file: np.ndarray  # an index into `places`, or -1


@dataclass(frozen=True)
class Measure:
    """Something counted in each file."""

    events: np.ndarray
    rows: np.ndarray
    together: int = 1  # the most events that one row can hold; the more, the further luck can move a rate
    least_excess: float = 0.0
    ample_excess: float = np.inf

    def compare(self, level: Level, counted: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Which places are far above the rest over the `counted` files, and for each place the rate of the rest."""
        events, rows = level.sums(self.events * counted), level.sums(self.rows * counted)
        # Places well above the mean are left out of the rest, or several bad ones would hide each other.
        is_calm = ~is_beyond_luck(events, rows, events.sum() / max(rows.sum(), 1) * 2, self.together)
        rest_events, rest_rows = ((counts * is_calm).sum() - counts * is_calm for counts in (events, rows))
        rest = rest_events / np.maximum(rest_rows, 1)
        excess = events / np.maximum(rows, 1) - rest
        is_far = ((excess >= (FAR_ABOVE - 1) * rest) & (excess >= self.least_excess)) | (excess >= self.ample_excess)
        # If the rest has few events, its own rate may be low by luck.
        highest_rest = (rest_events + 2 * np.sqrt(rest_events * self.together) + 3) / np.maximum(rest_rows, 1)
        return is_far & (rest_rows > 0) & is_beyond_luck(events, rows, highest_rest, self.together), rest


def is_beyond_luck(events: np.ndarray, rows: np.ndarray, rate: np.ndarray | float, together: int = 1) -> np.ndarray:
    """Which counts are too high to have come from `rate`, even among this many counts."""
    chance = gammainc(np.maximum(events / together, 1), rows * rate / together)  # Poisson's upper tail
    return (events >= _FEWEST_EVENTS) & (chance * len(events) < _FALSE_ALARMS)


class Places:
    """A table's places, and those that stand out. `gappy_columns` counts the scored columns with missing values."""

    def __init__(self, files: FileCounts, gappy_columns: int) -> None:
        self.files = files
        self.levels = [level for level in _levels(files.names) if np.count_nonzero(level.sums(files.rows)) > 1]
        self.flagged = Measure(files.flagged, files.rows)
        self.missing = Measure(files.missing, files.rows, max(gappy_columns, 1), _SOME_OF_A_COLUMN, _MOST_OF_A_COLUMN)
        self.with_many_flagged, self.with_many_missing = self._suspects(self.flagged), self._suspects(self.missing)

    def _suspects(self, measure: Measure) -> Suspects:
        """Name a bad day rather than its hundred files, and a bad file rather than its day."""
        owners = np.full(len(measure.rows), -1)
        found: list[Suspect] = []
        for level in self.levels:
            events, rows = level.sums(measure.events), level.sums(measure.rows)
            is_far, rest = measure.compare(level)
            is_made_of_suspects = level.sums(measure.rows * (owners >= 0)) > _MOST_OF_A_PLACE * rows
            accepted = np.flatnonzero(is_far & (is_made_of_suspects | measure.compare(level, owners < 0)[0]))
            numbers = np.full(len(rows), -1)
            numbers[accepted] = len(found) + np.arange(len(accepted))
            owners = np.maximum(owners, numbers[level.of_file])
            for at in accepted.tolist():
                evidence = self._evidence(measure, int(events[at]), int(rows[at]), rest[at], level.name(at))
                found.append(Suspect(level.name(at), evidence, int(events[at])))
        kept = sorted(np.unique(owners[owners >= 0]), key=lambda at: -found[at].events)
        numbers = np.full(len(found) + 1, -1)
        numbers[kept] = range(len(kept))
        return Suspects([found[at] for at in kept], numbers[owners])

    def _evidence(self, measure: Measure, events: int, rows: int, rest: float, name: str) -> str:
        if measure is self.flagged:
            share = percent(events / rows)
            return f"{share} of the {plural(rows, 'row')} of {name} are flagged, against {percent(rest)} elsewhere"
        return f"missing values per row in {name}: {number(events / rows, 3)}, against {number(rest, 3)} elsewhere"


def _levels(names: Sequence[str]) -> list[Level]:
    """Finest first."""
    folders = _level(None, "folder", [posixpath.dirname(name) or "." for name in names])
    partitions = [partition_of(folder) for folder in folders.labels]
    levels = [Level(None, "file", list(names), np.arange(len(names))), folders]
    for key in dict.fromkeys(key for partition in partitions for key in partition):
        of_folders = _level(key, key, [partition.get(key) or "(null)" for partition in partitions])
        levels.append(of_folders._replace(of_file=of_folders.of_file[folders.of_file]))
    return sorted(levels, key=lambda level: -len(level.labels))


def _level(key: str | None, noun: str, labels: list[str]) -> Level:
    places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
    return Level(key, noun, list(places), np.array([places[label] for label in labels]))


def natural_order(label: str) -> list[str | int]:
    """A sort key that puts month=2 before month=10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", label))]

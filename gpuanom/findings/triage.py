"""Sorts the top rows into groups, each with its evidence. A hint says what was seen, and never dismisses a row."""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gpuanom.core.text import number, percent
from gpuanom.findings.places import Places, Suspect
from gpuanom.model.reasons import Feature, Reason

FEWEST_REPEATS = 3
_DOMINATED = 0.5  # if the second reason weighs less than this, the first describes the row alone
_FEWEST_ROWS_TO_NAME = 10  # a category's values that fewer top rows hold are described together, as rare
_NINES = re.compile(r"-?9{3,}(\.(9+|25))?")
_INTEGER_LIMITS = {sign * 2.0**bits - less for bits in (15, 16, 31, 32, 63, 64) for sign, less in ((1, 1), (-1, 0))}


class Kind(StrEnum):
    EXTREME = "extreme value"
    PATTERN = "recurring pattern"
    ISOLATED = "isolated"
    MEASUREMENT = "possible measurement error"
    ARTEFACT = "possible processing artefact"


class TopRow(NamedTuple):
    reasons: list[Reason]
    file_index: int
    is_flagged: bool


@dataclass(frozen=True)
class Group:
    kind: Kind
    title: str
    evidence: str
    rows: list[int]  # indices into the top rows, ascending


class _Rows(NamedTuple):
    """What a rule looks at."""

    left: dict[int, TopRow]  # the rows that no earlier rule took
    doubtful: list[tuple[int, Reason, Feature]]  # the reasons that a rule about values could take, and their rows
    n_top: int
    places: Places


# A feature's index, and words such as "high fare".
_Trait = tuple[int, str]


def group_rows(rows: Sequence[TopRow], places: Places) -> list[Group]:
    """No row is in two groups. A row that is not flagged is grouped only by a rule about its values."""
    groups: list[Group] = []
    doubtful = [
        (index, reason, feature)
        for index, row in enumerate(rows)
        for reason in row.reasons
        if (feature := reason.feature)
        and (
            reason.fences_out > 1 or not feature.low < reason.value < feature.high or reason.value < 0 <= feature.median
        )
    ]
    state = _Rows(dict(enumerate(rows)), doubtful, len(rows), places)
    # A bad batch explains its own wild values, but not a placeholder, so the order matters.
    for rule in (_infinities, _placeholders, _artefacts, _negatives, _extremes, _patterns, _isolated):
        for group in list(rule(state)):
            groups.append(group)
            for index in group.rows:
                del state.left[index]
    return sorted(groups, key=lambda group: group.rows[0])


def hint_of(row: TopRow, group: Group | None, places: Places) -> str | None:
    if group is None:
        return None if row.is_flagged else "not flagged"
    place = _suspect_place(row, places) if group.kind is Kind.MEASUREMENT else None
    return f"{group.kind}: {group.evidence}" + (f"; also, {place.evidence}" if place else "")


def _first_reasons(rows: _Rows, test: Callable[[Reason, Feature], bool]) -> dict[Feature, dict[int, Reason]]:
    """Each remaining row's first reason that passes `test`, by feature and then by row."""
    found: dict[Feature, dict[int, Reason]] = defaultdict(dict)
    last = -1
    for index, reason, feature in rows.doubtful:
        if index != last and index in rows.left and test(reason, feature):
            found[feature][index], last = reason, index
    return found


def _infinities(rows: _Rows) -> Iterator[Group]:
    for feature, reasons in _first_reasons(rows, lambda reason, _: math.isinf(reason.value)).items():
        evidence = f"{feature.name} is infinite, as after an overflow or a division by zero"
        yield Group(Kind.MEASUREMENT, f"infinite {feature.name}", evidence, list(reasons))


def _looks_like_a_placeholder(reason: Reason, feature: Feature) -> bool:
    """Repeating is not enough: a file that is sent many times has the same size each time."""
    value, is_past_fence = reason.value, reason.fences_out > 1
    if value in (0, -1):
        return is_past_fence and not feature.low <= value <= feature.high  # in the whole table, not only in a group
    # A placeholder in more than 5% of rows moves the fence and the usual range out to itself.
    is_outermost = is_past_fence or not feature.low < value < feature.high
    is_nines = any(_NINES.fullmatch(f"{value:.{digits}g}") for digits in (7, 15))  # in float32 or float64
    return is_outermost and (value in _INTEGER_LIMITS or is_nines)


def _placeholders(rows: _Rows) -> Iterator[Group]:
    counts = Counter((feature, reason.value) for _, reason, feature in rows.doubtful)

    def is_placeholder(reason: Reason, feature: Feature) -> bool:
        return counts[feature, reason.value] >= FEWEST_REPEATS and _looks_like_a_placeholder(reason, feature)

    for feature, reasons in _first_reasons(rows, is_placeholder).items():
        holders = defaultdict(list)
        for index, reason in reasons.items():
            holders[reason.value].append(index)
        for value, own in holders.items():
            name, text = feature.name, feature.exactly(value)
            evidence = f"{name} is exactly {text} in {counts[feature, value]:,} top rows"
            evidence += ", and that value often stands in for a missing one"
            yield Group(Kind.MEASUREMENT, f"repeated {name} = {text}", evidence, own)


def _suspect_place(row: TopRow, places: Places) -> Suspect | None:
    flagged, missing = places.with_many_flagged, places.with_many_missing
    if not row.is_flagged:
        return None
    if flagged.places and (place := flagged.of_file[row.file_index]) >= 0:
        return flagged.places[place]
    if missing.places and (place := missing.of_file[row.file_index]) >= 0:
        return missing.places[place] if any(reason.is_missing for reason in row.reasons) else None
    return None


def _artefacts(rows: _Rows) -> Iterator[Group]:
    found = defaultdict(list)
    for index, row in rows.left.items():
        if place := _suspect_place(row, rows.places):
            found[place].append(index)
    for place, own in found.items():
        evidence = f"{place.evidence}; a bad batch can do that, and so can a real event"
        yield Group(Kind.ARTEFACT, f"from {place.name}", evidence, own)


def _negatives(rows: _Rows) -> Iterator[Group]:
    for feature, reasons in _first_reasons(
        rows, lambda own, feature: own.value < 0 and feature.is_rarely_negative
    ).items():
        others = (
            f"only {percent(feature.negative_share)} of its values were" if feature.negative_share else "it never was"
        )
        evidence = f"{feature.name} is negative, which {others} when the model was fitted"
        yield Group(Kind.MEASUREMENT, f"negative {feature.name}", evidence, list(reasons))


def _extremes(rows: _Rows) -> Iterator[Group]:
    """Distance alone cannot tell a wrong value from a real one, so this rule does not try."""
    for feature, reasons in _first_reasons(rows, lambda reason, _: reason.fences_out > 1).items():
        multiples = [reason.fences_out for reason in reasons.values()]
        times = " to ".join(dict.fromkeys(number(pick(multiples), 3) for pick in (min, max)))
        evidence = f"{feature.name} is {times} times as far from its median as the limit for ordinary values"
        evidence += "; either it is wrong, or something exceptional happened"
        yield Group(Kind.EXTREME, f"extreme {feature.name}", evidence, list(reasons))


def _shared_traits(rows: list[list[Reason]]) -> dict[_Trait, _Trait]:
    """A category's many scattered values become one trait, so that a scan of forty services is one pattern."""
    counts = Counter(
        (own.index, own.trait, own.name) for row in rows for own in row if not (own.feature or own.is_missing)
    )
    scattered = [key for key, count in counts.items() if count < _FEWEST_ROWS_TO_NAME]
    n_values = Counter(index for index, _, _ in scattered)
    return {
        (index, trait): (index, f"rare {name}") for index, trait, name in scattered if n_values[index] >= FEWEST_REPEATS
    }


def _patterns(rows: _Rows) -> Iterator[Group]:
    """The description that fits the most rows takes them, then the one that fits the most of the rest, and so on.

    A row's descriptions are its leading reason with each of its others, and that reason alone if it dominates.
    """
    flagged = {index: row.reasons for index, row in rows.left.items() if row.is_flagged and row.reasons}
    shared = _shared_traits(list(flagged.values()))
    fitting: dict[tuple[_Trait, ...], list[int]] = defaultdict(list)
    for index, reasons in flagged.items():
        leading, *others = [shared.get(trait := (reason.index, reason.trait), trait) for reason in reasons]
        if not others or reasons[1].weight < _DOMINATED:
            fitting[leading,].append(index)
        for other in others:
            fitting[(leading, other) if leading < other else (other, leading)].append(index)
    queue, taken = sorted((-len(own), traits) for traits, own in fitting.items()), set[int]()
    while queue and -queue[0][0] >= FEWEST_REPEATS:
        count, traits = heapq.heappop(queue)
        own = fitting[traits] = [index for index in fitting[traits] if index not in taken]
        if len(own) < -count:
            heapq.heappush(queue, (-len(own), traits))
            continue
        taken.update(own)
        title = " and ".join(trait for _, trait in traits)
        yield Group(Kind.PATTERN, title, f"{len(own):,} of the top {rows.n_top:,} rows have {title}", own)


def _isolated(rows: _Rows) -> Iterator[Group]:
    if own := [index for index, row in rows.left.items() if row.is_flagged and row.reasons]:
        yield Group(Kind.ISOLATED, "isolated", "it is in none of the patterns that the top rows form", own)

"""Sorting the top rows into groups, each with the evidence for it. The evidence is a hint, never a verdict."""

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

FEWEST_REPEATS, FAR_FENCES = 3, 2
VARIANTS = "variants of other patterns"
_DOMINATED = 0.5  # a second reason below this weight leaves the first to describe the row
_NINES = re.compile(r"-?9{3,}(\.(9+|25))?")
_INTEGER_LIMITS = {sign * 2.0**bits - less for bits in (15, 16, 31, 32, 63, 64) for sign, less in ((1, 1), (-1, 0))}


class Kind(StrEnum):
    MEASUREMENT = "possible measurement error"
    ARTEFACT = "possible processing artefact"
    PATTERN = "recurring pattern"
    ISOLATED = "isolated"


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


# A feature's index, and the side of its median that a value is on.
_Trait = tuple[int, str]


def group_rows(rows: Sequence[TopRow], places: Places) -> list[Group]:
    """No row is in two groups. One that is not flagged is only grouped for a doubtful value."""
    groups: list[Group] = []
    left = dict(enumerate(rows))
    # A bad batch explains its own wild values, but not a sentinel, so the order matters.
    for rule in (_infinities, _sentinels, _artefacts, _far_values, _negatives, _patterns, _isolated):
        for group in list(rule(_Rows(left, len(rows), places))):
            groups.append(group)
            for index in group.rows:
                del left[index]
    return sorted(groups, key=lambda group: group.rows[0])


def hint_of(row: TopRow, group: Group | None, places: Places) -> str | None:
    if group is None:
        return None if row.is_flagged else "not flagged"
    place = _suspect_place(row, places) if group.kind is Kind.MEASUREMENT else None
    return f"{group.kind}: {group.evidence}" + (f"; also, {place.evidence}" if place else "")


class _Rows(NamedTuple):
    """What a rule looks at."""

    left: dict[int, TopRow]  # those that no earlier rule took
    n_top: int
    places: Places


def _first_reasons(rows: _Rows, test: Callable[[Reason], bool]) -> dict[Feature, dict[int, Reason]]:
    """By feature, the rows whose first reason to pass `test` is in it, and their values."""
    found: dict[Feature, dict[int, Reason]] = defaultdict(dict)
    for index, row in rows.left.items():
        reason = next((own for own in row.reasons if own.feature and test(own)), None)
        if reason and reason.feature:
            found[reason.feature][index] = reason
    return found


def _infinities(rows: _Rows) -> Iterator[Group]:
    for feature, values in _first_reasons(rows, lambda reason: math.isinf(reason.value)).items():
        evidence = f"{feature.name} is infinite, as after an overflow or a division by zero"
        yield Group(Kind.MEASUREMENT, f"infinite {feature.name}", evidence, list(values))


def _could_be_a_sentinel(reason: Reason) -> bool:
    feature, value = reason.feature, reason.value
    if feature is None or reason.fences_out >= FAR_FENCES:
        return feature is not None
    # A sentinel in more than 5% of rows moves the fence and the usual range out to itself.
    is_outermost = value <= feature.low or value >= feature.high
    return is_outermost and (value in _INTEGER_LIMITS or bool(_NINES.fullmatch(f"{value:.7g}")))


def _sentinels(rows: _Rows) -> Iterator[Group]:
    counts = Counter((own.feature, own.value) for row in rows.left.values() for own in row.reasons)
    repeated = _first_reasons(
        rows, lambda own: counts[own.feature, own.value] >= FEWEST_REPEATS and _could_be_a_sentinel(own)
    )
    for feature, values in repeated.items():
        holders = defaultdict(list)
        for index, reason in values.items():
            holders[reason.value].append(index)
        for value, own in holders.items():
            name, text = feature.name, feature.exactly(value)
            evidence = f"{name} is exactly {text} in {counts[feature, value]:,} top rows, like a code for no reading"
            yield Group(Kind.MEASUREMENT, f"repeated {name} = {text}", evidence, own)


def _suspect_place(row: TopRow, places: Places) -> Suspect | None:
    blames_a_gap = any(reason.is_missing for reason in row.reasons)
    for suspects, applies in ((places.with_many_flagged, True), (places.with_many_missing, blames_a_gap)):
        if row.is_flagged and applies and suspects.of_file[row.file_index] >= 0:
            return suspects.places[suspects.of_file[row.file_index]]
    return None


def _artefacts(rows: _Rows) -> Iterator[Group]:
    found = defaultdict(list)
    for index, row in rows.left.items():
        if place := _suspect_place(row, rows.places):
            found[place].append(index)
    for place, own in found.items():
        yield Group(Kind.ARTEFACT, f"from {place.name}", place.evidence, own)


def _far_values(rows: _Rows) -> Iterator[Group]:
    for feature, values in _first_reasons(rows, lambda own: own.fences_out >= FAR_FENCES).items():
        multiples = [reason.fences_out for reason in values.values()]
        times = " to ".join(dict.fromkeys(number(pick(multiples), 2) for pick in (min, max)))
        evidence = f"{feature.name} is {times} times as far from its median as any ordinary value"
        yield Group(Kind.MEASUREMENT, f"extreme {feature.name}", evidence, list(values))


def _negatives(rows: _Rows) -> Iterator[Group]:
    for feature, values in _first_reasons(
        rows, lambda own: own.value < 0 and bool(own.feature and own.feature.is_rarely_negative)
    ).items():
        others = f"only {percent(feature.negative_share)}" if feature.negative_share else "none"
        evidence = f"{feature.name} is negative, as {others} of its sampled values are"
        yield Group(Kind.MEASUREMENT, f"negative {feature.name}", evidence, list(values))


def _descriptions(reasons: list[Reason]) -> Iterator[tuple[_Trait, ...]]:
    """The leading reason with each other one, and alone if it dominates."""
    leading, *others = ((reason.index, reason.trait) for reason in reasons)
    if not others or reasons[1].weight < _DOMINATED:
        yield (leading,)
    for other in others:
        yield tuple(sorted((leading, other)))


def _patterns(rows: _Rows) -> Iterator[Group]:
    """The description that fits the most rows takes them, then the one that fits the most of the rest, and so on."""
    fitting: dict[tuple[_Trait, ...], list[int]] = defaultdict(list)
    for index, row in rows.left.items():
        for traits in _descriptions(row.reasons) if row.is_flagged and row.reasons else ():
            fitting[traits].append(index)
    queue, taken = sorted((-len(own), traits) for traits, own in fitting.items()), set[int]()
    alike = {index for own in fitting.values() if len(own) >= FEWEST_REPEATS for index in own}
    while queue and -queue[0][0] >= FEWEST_REPEATS:
        count, traits = heapq.heappop(queue)
        own = fitting[traits] = [index for index in fitting[traits] if index not in taken]
        if len(own) < -count:
            heapq.heappush(queue, (-len(own), traits))
            continue
        taken.update(own)
        title = " and ".join(trait for _, trait in traits)
        yield Group(Kind.PATTERN, title, f"{len(own):,} of the top {rows.n_top:,} rows have {title}", own)
    # These lost their fellows to larger patterns, which does not make them isolated.
    if variants := sorted(alike - taken):
        yield Group(Kind.PATTERN, VARIANTS, "shares reasons with rows of the other patterns", variants)


def _isolated(rows: _Rows) -> Iterator[Group]:
    if own := [index for index, row in rows.left.items() if row.is_flagged and row.reasons]:
        evidence = "no sign of a bad value or a bad batch, and hardly any other top row has these reasons"
        yield Group(Kind.ISOLATED, "isolated", evidence, own)

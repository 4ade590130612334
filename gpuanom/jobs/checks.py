"""The verdict on a batch: which columns differ from the rows that the model was fitted on, and how.

Every check compares a share of the rows with the same share when fitted. A change is reported only if it is both
large and beyond chance. The first keeps a billion rows from making every column differ, and the second keeps fifty
rows from doing so.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from gpuanom.core.text import percent, shortened
from gpuanom.inputs.arrow import stored_type
from gpuanom.inputs.text import as_texts
from gpuanom.jobs.census import FIRST_SHARED_BIN, rows_by_bin
from gpuanom.jobs.tally import Tally
from gpuanom.model.batch import MISSING_CODE, UNSEEN_CODE
from gpuanom.model.columns import Levels
from gpuanom.model.fields import read_fields
from gpuanom.model.quantile_bins import MISSING_BIN
from gpuanom.model.reasons import Feature, number_features
from gpuanom.model.stages.groups import GroupBaseline
from gpuanom.model.table_model import TableModel

# Any share has changed if it moves this far, as half of a bell curve does when it shifts by two thirds of its spread.
LARGE_CHANGE = 0.25
# A share of bad values has also changed if its odds grow this many times, and it rises by at least the second figure.
ODDS_RATIO, LEAST_RISE = 5.0, 0.01
# About how often a batch from the fitted distribution may be reported, at most.
FALSE_ALARM_RATE = 1e-4

# Nulls that were filled in, with zeros for example, show as a fall in the missing share.
_LEAST_FALL = 0.1
# The rarer values of a category are pooled, since their fitted shares are mostly noise.
_FEWEST_LEVEL_ROWS = 20
# One group may well hold a single value, but not this many groups, nor most of them.
_MANY_GROUPS = 10
# A constant group's centre is drawn towards its parent's, by less than this many spreads unless it has very few rows.
_NEAR_CENTER = 0.1
_AT_CENTER = 0.35  # in spreads, which is near enough to hold a group's mean as well as its median
_CHECKS_PER_COLUMN = 4
_LONGEST_VALUE = 40


class Check(TypedDict):
    """One change in one column. `fitted` and `now` are the shares that the message compares."""

    column: str
    kind: str
    message: str
    fitted: float
    now: float


@dataclass(frozen=True)
class _Share:
    """A share of some rows, when fitted and now."""

    fitted: float
    now: float
    fitted_rows: float
    rows: float
    needed: float  # the log-likelihood ratio that chance cannot explain

    @property
    def is_beyond_chance(self) -> bool:
        """A G-test of two proportions, so that a small fitting sample is allowed for as a small batch is."""
        samples = (self.fitted, self.fitted_rows), (self.now, self.rows)
        pooled = sum(share * rows for share, rows in samples) / (self.fitted_rows + self.rows)
        return 0 < pooled < 1 and self.needed < sum(
            rows * own * math.log(own / expected)
            for share, rows in samples
            for own, expected in ((share, pooled), (1 - share, 1 - pooled))
            if own > 0
        )

    @property
    def has_moved(self) -> bool:
        return abs(self.now - self.fitted) >= LARGE_CHANGE and self.is_beyond_chance

    def has_risen(self, least: float = LEAST_RISE) -> bool:
        odds_grew = self.now * (1 - self.fitted) >= ODDS_RATIO * self.fitted * (1 - self.now)
        return self.now - self.fitted >= (least if odds_grew else LARGE_CHANGE) and self.is_beyond_chance

    def has_fallen(self, least: float) -> bool:
        return replace(self, fitted=1 - self.fitted, now=1 - self.now).has_risen(least)


class _Change(NamedTuple):
    kind: str
    share: _Share
    message: str

    @classmethod
    def stating(cls, kind: str, share: _Share, claim: str) -> "_Change":
        """`claim` follows the share, as in "of the values are missing"."""
        return cls(kind, share, f"{percent(share.now)} {claim}, against {percent(share.fitted)} when fitted.")


@dataclass(frozen=True)
class _Counts:
    """A column's rows in each bin, when fitted and now. `scale` turns the counts now into independent rows."""

    fitted: np.ndarray
    now: np.ndarray
    scale: float
    needed: float

    def share(self, bins: int | slice | np.ndarray, choices: float = 1) -> _Share:
        """The share in `bins`, which were picked as the most striking of this many `choices`."""
        before, after = float(self.fitted.sum()), float(self.now.sum())
        fitted, now = float(self.fitted[bins].sum()) / before, float(self.now[bins].sum()) / after
        return _Share(fitted, now, before, after * self.scale, self.needed + math.log(choices))

    def within(self, bins: slice) -> "_Counts | None":
        """The counts in `bins` alone, or None if either side has no rows there."""
        fitted, now = self.fitted[bins], self.now[bins]
        return replace(self, fitted=fitted, now=now) if fitted.any() and now.any() else None

    @property
    def gains(self) -> np.ndarray:
        return self.now / self.now.sum() - self.fitted / self.fitted.sum()


def check_columns(
    model: TableModel, tally: Tally, names: Sequence[str], examples: Sequence[pa.RecordBatch]
) -> list[Check]:
    """The changes in the tallied rows, largest first.

    `names` are the table's spellings of the model's features. The model keeps only hashes of a category's values, so a
    message can quote a value only if it is in `examples`, which hold the model's inputs for some of the rows.
    """
    changes = _changes(model, tally, names, examples) if tally.census.effective_rows else ()
    checks = [
        Check(column=name, kind=kind, message=message, fitted=round(share.fitted, 6), now=round(share.now, 6))
        for name, (kind, share, message) in changes
    ]
    return sorted(checks, key=lambda check: -abs(check["now"] - check["fitted"]))


def _changes(
    model: TableModel, tally: Tally, names: Sequence[str], examples: Sequence[pa.RecordBatch]
) -> Iterator[tuple[str, _Change]]:
    census, groups, n_numbers = tally.census, model.groups, len(model.columns.numbers)
    needed = math.log(_CHECKS_PER_COLUMN * len(names) / FALSE_ALARM_RATE)
    every = "Every value" if census.is_complete else "Practically every value"

    def counts(fitted: np.ndarray, now: np.ndarray) -> _Counts:
        return _Counts(fitted, now, census.effective_rows / now.sum(), needed)

    for index, feature in enumerate(number_features(model.columns, model.profile, model.columns.schema, names)):
        own = counts(model.profile.cut_shares[index] * model.sample_rows, census.numbers[index])
        yield from ((feature.name, change) for change in _missing(own.share(MISSING_BIN)))
        change = _number_change(own, model.profile.cuts[index], census.extremes[index], feature, every)
        if groups:
            own = counts(groups.profile.cut_shares[index] * model.sample_rows, census.within_groups[index])
            cuts, value, met = groups.profile.cuts[index], census.extremes[index, 0], tally.groups[:, 0]
            is_real = bool(change and _number_change(own, cuts, np.array([-np.inf, np.inf]), feature, every))
            if change and change.kind == "constant":
                is_real = _groups_have_collapsed(groups, met, index, value, change.share.fitted, own, is_real)
            # A different mix of groups moves the values too, and is no fault.
            change = change if is_real else _frozen_groups(groups, met, own, cuts)
        if change:
            yield feature.name, change
    typed = list(map(model.fitted_types.applied, examples))
    as_given, as_fitted = ([read_fields(chunk, model.columns.categories) for chunk in own] for own in (examples, typed))
    for index, levels in enumerate(model.columns.levels):
        at = n_numbers + index
        fitted = _fitted_codes(
            levels.counts, round(model.fitted_missing_share(at) * model.sample_rows), model.sample_rows
        )
        own = counts(fitted, census.normal_codes[index] + census.flagged_codes[index])
        yield from ((names[at], change) for change in _missing(own.share(MISSING_CODE)))
        quoted = partial(_quoted, levels, [own[index] for own in as_given], [own[index] for own in as_fitted])
        if change := _category_change(own, levels.counts, census.extremes[at], quoted, every):
            yield names[at], change
    if groups:
        rows, unseen = int(tally.groups[:, 1].sum()), tally.rows_in_unseen_groups(model)
        if (share := _Share(groups.lone_share, unseen / rows, model.sample_rows, rows, needed)).has_risen():
            message = f"{percent(share.now)} of the rows are in groups that the model never saw."
            yield ", ".join(key.name for key in groups.keys), _Change("unseen_groups", share, message)


def _groups_have_collapsed(
    groups: GroupBaseline, met: np.ndarray, column: int, value: float, fitted_share: float, standardized: _Counts,
    has_shifted: bool,
) -> bool:  # fmt: skip
    """Whether a column that holds only `value` is a change for the groups that the batch `met`.

    The model does not record which groups were constant, so a batch of a few gets the benefit of the doubt.
    """
    n_met, n_fitted = _groups_met(groups, met)
    if len(met) >= _MANY_GROUPS or 2 * n_met > n_fitted:
        present = standardized.within(slice(MISSING_BIN))
        return has_shifted or bool(present and present.share(present.now > 0, MISSING_BIN).has_risen())
    # Groups that always held this value have it as their centre, and gave it about their share of the fitted rows.
    is_central = all(
        abs(float(value) - center) * scale < _NEAR_CENTER for center, scale in groups.table[met, column].tolist()
    )
    return has_shifted and not (is_central and 2 * fitted_share * n_fitted >= n_met)


def _frozen_groups(groups: GroupBaseline, met: np.ndarray, standardized: _Counts, cuts: np.ndarray) -> _Change | None:
    """Groups that each stay at their own usual value leave the whole table's distribution much as it was."""
    # A fitted row that was alone in its group is that group's centre.
    if groups.lone_share > 0.1 or not (present := standardized.within(slice(MISSING_BIN))):
        return None
    start, stop = np.searchsorted(cuts, [-_AT_CENTER, _AT_CENTER])
    share = present.share(slice(start, stop + 1))
    if not (share.fitted <= 0.5 and share.now >= 0.95 and share.is_beyond_chance):
        return None
    n_met, n_fitted = _groups_met(groups, met)
    if n_met < 0.9 * n_fitted:  # Some groups may always have been constant.
        return None
    return _Change.stating("constant", share, "of the values are close to their group's usual value")


def _groups_met(groups: GroupBaseline, met: np.ndarray) -> tuple[int, int]:
    """How many fitted groups the batch has met, and how many there are."""
    return int((~groups.is_unseen(met)).sum()), int((groups.depths == len(groups.keys)).sum())


def _missing(share: _Share) -> Iterator[_Change]:
    if share.has_risen() or share.has_fallen(_LEAST_FALL):
        yield _Change.stating("missing", share, "of the values are missing")


def _number_change(
    counts: _Counts, cuts: np.ndarray, extremes: np.ndarray, feature: Feature, every: str
) -> _Change | None:
    """The most specific account of how the values that are present have changed."""
    cuts = cuts[cuts < np.inf]
    if not (present := counts.within(slice(len(cuts) + 1))) or not len(cuts):
        return None
    least, greatest = extremes.tolist()
    if least == greatest and (share := present.share(int(present.now.argmax()), len(cuts))).has_risen():
        was = "varied" if feature.low == feature.high == least else f"were usually {feature.usual}"
        return _Change("constant", share, f"{every} is {feature.exactly(least)}. When fitted, the values {was}.")
    last = len(cuts)
    ends = [
        _Change.stating("range", share, f"of the values are {side}")
        for share, side in (
            (present.share(0), f"below {feature.exactly(feature.low)}"),
            (present.share(last), f"above {feature.exactly(feature.high)}"),
        )
        if share.has_risen()
    ]
    # Kuiper's statistic: the run of bins whose share changed most. It sees a change of spread as well as of level.
    gaps = np.append(0, np.cumsum(present.gains)).round(9)
    start, stop = sorted((int(gaps.argmin()), int(gaps.argmax())))
    share = present.share(slice(start, stop), len(gaps) ** 2 / 2)
    end = max(ends, key=lambda end: end.share.now - end.share.fitted, default=None)
    if not share.has_moved or (end and 2 * (end.share.now - end.share.fitted) > abs(share.now - share.fitted)):
        return end
    # If one end of the run accounts for nearly all of the change, a tail is simpler to read than a range.
    tails = [(0, stop), (start, last + 1), (start, stop)]
    start, stop = next(run for run in tails if abs(gaps[run[1]] - gaps[run[0]]) >= 0.9 * np.ptp(gaps))
    if start and stop <= last:  # Without its empty ends, "above 3 and at most 4" may be just "4".
        used = start + np.flatnonzero((present.fitted + present.now)[start:stop])
        start, stop = int(used[0]), int(used[-1]) + 1
    return _Change.stating(
        "shift", present.share(slice(start, stop)), f"of the values are {_run(start, stop, cuts, feature)}"
    )


def _run(start: int, stop: int, cuts: np.ndarray, feature: Feature) -> str:
    """The values in these bins, in words."""

    def quantile(cut: int) -> str:
        pair = cuts[cut - cut % 2 :][:2] / 2
        return feature.exactly(0.0 if pair[0] <= 0 <= pair[1] else float(pair.sum()))

    if start % 2 and stop == start + 1:
        return quantile(start)
    bounds = [f"{'at least' if start % 2 else 'above'} {quantile(start - 1)}"] if start else []
    bounds += [f"{'below' if stop % 2 else 'at most'} {quantile(stop - 1)}"] if stop <= len(cuts) else []
    return " and ".join(bounds)


def _fitted_codes(level_rows: np.ndarray, missing: int, n_rows: int) -> np.ndarray:
    """The counts by code that more rows like the fitted ones would have.

    Unseen values are as common as those that were seen once (the Good-Turing estimate) or that the model did not keep.
    """
    repeated = level_rows[level_rows > 1]
    counts = rows_by_bin(repeated)
    counts[MISSING_CODE], counts[UNSEEN_CODE] = missing, n_rows - missing - repeated.sum()
    return counts


def _quoted(levels: Levels, as_given: Sequence[pa.Array], as_fitted: Sequence[pa.Array], code: int) -> str | None:
    """The first value that has this code, in quotes and as its file gave it."""
    for values, own in zip(as_given, as_fitted, strict=True):
        found = values.take(np.flatnonzero(levels.codes(own) == code)[:1]).cast(stored_type(values.type))
        for text in as_texts(pa.chunked_array([found])):
            return repr(shortened(text or "", _LONGEST_VALUE))
    return None


def _category_change(
    counts: _Counts, level_rows: np.ndarray, extremes: np.ndarray, quoted: Callable[[int], str | None], every: str
) -> _Change | None:
    if not (present := counts.within(slice(UNSEEN_CODE, None))):
        return None
    if (share := present.share(0)).has_risen():
        example = f", such as {text}" if (text := quoted(UNSEEN_CODE)) else ""
        usual = f" About {percent(share.fitted)} would be usual." if share.fitted >= LEAST_RISE / ODDS_RATIO else ""
        return _Change(
            "unseen", share, f"{percent(share.now)} of the values were never seen when fitted{example}.{usual}"
        )
    if extremes[0] == extremes[1] != UNSEEN_CODE:
        share = present.share(slice(None), len(level_rows))
        share = replace(share, fitted=float(level_rows[int(extremes[0]) - 2]) / share.fitted_rows)
        if share.has_risen():
            message = (
                f"{every} is {quoted(int(extremes[0])) or 'the same'}, against {percent(share.fitted)} when fitted."
            )
            return _Change("constant", share, message)
    common = min(int(np.count_nonzero(level_rows >= _FEWEST_LEVEL_ROWS)), FIRST_SHARED_BIN - 2)
    fitted, now = (
        np.append(own[1 : common + 1], own[0] + own[common + 1 :].sum()) for own in (present.fitted, present.now)
    )
    pooled = replace(present, fitted=fitted, now=now)
    # The total variation distance, or else the one value that moved most, which takes fewer rows to show.
    for bins, choices in (pooled.gains > 0, 2.0 ** len(now)), (np.abs(pooled.gains).argmax(keepdims=True), len(now)):
        if (share := pooled.share(bins, choices)).has_moved:
            place = int(np.abs(pooled.gains).argmax())
            text = quoted(place + 2) if place < common else None
            if text and (single := pooled.share(place, len(now))).has_moved:
                return _Change.stating("shift", single, f"of the values are {text}")
            return _mix_change(share)
    # Pooling hides rare values that have taken over from other rare values. Here the values that were fitted once keep
    # their rows, so that scoring the fitted rows again is no change.
    fitted = rows_by_bin(level_rows)[UNSEEN_CODE:]
    fitted[0] = max(present.fitted.sum() - fitted.sum(), 0)
    apart = replace(present, fitted=fitted)
    gains = np.append(-np.inf, apart.gains[1:])  # Unseen values were judged above.
    for bins, choices in (gains.argmax(0, keepdims=True), len(gains)), (gains > 0, 2.0 ** len(gains)):
        if (share := apart.share(bins, choices)).has_moved and share.now > share.fitted:
            return _mix_change(share)
    return None


def _mix_change(share: _Share) -> _Change:
    message = f"The mix of values has changed: some that made up {percent(share.fitted)} when fitted"
    return _Change("shift", share, f"{message} now make up {percent(share.now)}.")

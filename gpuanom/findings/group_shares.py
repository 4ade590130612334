"""The groups of `by` that have the highest shares of flagged rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv

from gpuanom.findings.places import is_beyond_luck
from gpuanom.model.stages.groups import GroupBaseline

_MOST_LISTED = 10
_BOUND_CHANCE = 0.001


class GroupShare(NamedTuple):
    label: str
    rows: int
    flagged: int


def highest_shares(groups: GroupBaseline, counts: np.ndarray) -> list[GroupShare]:
    """`counts` has a line for each group with rows: its number in the model, its rows and its flagged rows.

    A group is listed only if chance does not explain its share. Those are ranked by the lowest share that their counts
    leave plausible, so that a small group's luck does not outrank a large group's evidence.
    """
    numbers, rows, flagged = counts.T
    candidates = np.flatnonzero(is_beyond_luck(flagged, rows, flagged.sum() / max(rows.sum(), 1)))
    lower_bounds = gammaincinv(flagged[candidates], _BOUND_CHANCE) / rows[candidates]
    return [
        GroupShare(_label(groups, numbers[at]), int(rows[at]), int(flagged[at]))
        for at in candidates[np.argsort(-lower_bounds, kind="stable")[:_MOST_LISTED]]
    ]


def _label(groups: GroupBaseline, number: np.ndarray) -> str:
    label = groups.labels[number].as_py()
    return f"unseen groups within {label}" if groups.is_unseen(number) else label

"""Which columns moved, when a model flags far more rows than it was fitted to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuanom.model.profile import ABOVE, BELOW, MISSING, Profile

_FAR_MORE = 3
_MOST_NAMED = 5


def moved_columns(
    names: Sequence[str], profile: Profile, expected_share: float, normal: np.ndarray, flagged: np.ndarray, n_rows: int
) -> list[dict[str, Any]]:
    """The columns whose histograms changed most, from those of all flagged rows and of a subsample of the others."""
    if not len(flagged):
        return []
    n_flagged, n_normal = int(flagged[0].sum()), int(normal[0].sum())
    expected = max(expected_share * n_rows, 1)
    if n_flagged < max(_FAR_MORE * expected, expected + 5 * np.sqrt(expected)):
        return []
    shares = (flagged + normal * (n_rows - n_flagged) / max(n_normal, 1)) / n_rows
    # The share of rows that would have to change bins, less what sampling alone would give.
    noise = np.sqrt(profile.shares * (1 - profile.shares) / (n_flagged + n_normal)).sum(axis=1) / 2
    moved = np.abs(shares - profile.shares).sum(axis=1) / 2 - noise
    order = np.argsort(-moved, kind="stable")[:_MOST_NAMED]
    return [
        {"column": names[at], "share": round(float(moved[at]), 4), "change": _change(profile, at, shares[at])}
        for at in order
        if moved[at] > max(moved[order[0]] / 3, 0)
    ]


def _change(profile: Profile, column: int, shares: np.ndarray) -> str:
    before, low, high = profile.shares[column], profile.low[column], profile.high[column]
    changes = {ABOVE: f"above {high:.4g}", BELOW: f"below {low:.4g}", MISSING: "missing"}
    slot = max(changes, key=lambda slot: abs(shares[slot] - before[slot]))
    if abs(shares[slot] - before[slot]) < np.abs(shares - before).sum() / 10:
        return f"shifted within its usual range, {low:.4g} to {high:.4g}"
    return f"{shares[slot]:.1%} of values are {changes[slot]}, against {before[slot]:.1%} when fitted"

"""Tables like those that users have: prices, counts, categories, nulls and fleets of devices."""

import numpy as np
import pyarrow as pa

from bench.data import column_names, generate

FLEETS = {"fleet-10k": 10_000, "fleet-100k": 100_000}
TYPICAL = ("prices", "categories", "mixed", *FLEETS)

_CATEGORIES, _LEVELS, _NULL_SHARE = 4, 200, 0.05


def typical_table(n_rows: int, n_columns: int, kind: str, seed: int) -> pa.Table:
    """The usual clusters with their planted anomalies, in other types. A fleet has the further column `device`."""
    rng, X = np.random.default_rng([seed, 3]), generate(n_rows, n_columns, "f4", False, seed)
    if kind in FLEETS:
        devices = rng.integers(0, FLEETS[kind], n_rows)
        X += np.random.default_rng(0).normal(0, 1000, (FLEETS[kind], n_columns)).astype("f4")[devices]
        names = pa.array([f"pump-{index}" for index in range(FLEETS[kind])]).take(devices)
        return pa.table([*np.asfortranarray(X).T, names], [*column_names(n_columns), "device"])
    columns = list(np.asfortranarray(X).T)
    if kind != "categories":  # prices in cents as float64, and counts as int64
        columns[::2] = [np.exp(3 + own.astype("f8") / 8).round(2) for own in columns[::2]]
        columns[1::2] = [(100 + 5 * own).astype("i8") for own in columns[1::2]]
    arrays = [pa.array(own, mask=rng.random(n_rows) < _NULL_SHARE if kind == "mixed" else None) for own in columns]
    if kind != "prices":
        levels = pa.array([f"level {index}" for index in range(_LEVELS)])
        arrays[-_CATEGORIES:] = [levels.take(rng.zipf(1.5, n_rows) % _LEVELS) for _ in range(_CATEGORIES)]
    return pa.table(arrays, column_names(n_columns))

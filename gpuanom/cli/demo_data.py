"""A generated fleet of pumps, with planted faults."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_DAYS, _DAY_SECONDS, _MOST_FILE_ROWS = 8, 86_400, 1 << 20
_START = np.datetime64("2025-03-01", "s")
_FEWEST_PUMPS, _MOST_PUMPS, _ROWS_PER_PUMP = 8, 200, 4000
# How many rows of each file get each fault.
FAULTS = {
    "dead temperature sensor": 4,
    "vibration that is high for its own pump": 4,
    "daytime flow at night": 4,
    "status that hardly ever occurs": 1,
    "missing voltage": 1,
}


def write_readings(folder: Path, n_rows: int) -> pa.Table:
    """Write the readings in one folder per day. Return the `source_file`, `source_row` and `fault` of planted rows."""
    n_files = _DAYS * -(-n_rows // (_DAYS * _MOST_FILE_ROWS))
    n_pumps = min(max(n_rows // _ROWS_PER_PUMP, _FEWEST_PUMPS), _MOST_PUMPS)
    planted = []
    for index in range(n_files):
        name = f"day={index * _DAYS // n_files + 1}/readings-{index}.parquet"
        count, rng = (n_rows + index) // n_files, np.random.default_rng(index)
        seconds = ((index + np.arange(count) / count) * _DAYS * _DAY_SECONDS / n_files).astype(np.int64)
        table, faults = _readings(rng, seconds, np.arange(count) % n_pumps)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, folder / name)
        planted += [{"source_file": name, "source_row": row, "fault": fault} for row, fault in faults]
    return pa.Table.from_pylist(planted)


def _readings(
    rng: np.random.Generator, seconds: np.ndarray, pumps: np.ndarray
) -> tuple[pa.Table, list[tuple[int, str]]]:
    """Each pump has its own size, and all work hardest at noon."""
    count, size = len(pumps), 1 + (pumps * 0.618 % 1) * 4
    load = 0.6 - 0.3 * np.cos(2 * np.pi * seconds / _DAY_SECONDS)
    numbers = {
        "flow_lpm": size * (100 * load + rng.normal(0, 2, count)),
        "pressure_bar": 2 + size * load + rng.normal(0, 0.1, count),
        "temperature_c": 30 + 3 * size + 20 * load + rng.normal(0, 1, count),
        "vibration_mms": size * rng.normal(1, 0.04, count),
        "voltage_v": rng.normal(400, 4, count),
    }
    statuses = rng.choice(2, count, p=[0.7, 0.3])
    # Faults go where the wrong value is ordinary for the fleet: in small pumps, at times of low load.
    is_small = size < 2.5
    candidates = np.flatnonzero(is_small & (load <= np.quantile(load, 0.25)))
    rows = np.split(rng.choice(candidates, sum(FAULTS.values()), replace=False), np.cumsum(list(FAULTS.values()))[:-1])
    dead, shaking, leaking, tripped, unpowered = rows
    numbers["temperature_c"][dead] = -9999
    numbers["vibration_mms"][shaking] *= rng.uniform(1.7, 2, len(shaking))
    numbers["flow_lpm"][leaking] += size[leaking] * rng.uniform(45, 55, len(leaking))
    statuses[tripped] = 2
    numbers["voltage_v"][unpowered] = np.nan
    columns = {
        "pump_id": pa.array([f"P-{number + 1:03}" for number in range(_MOST_PUMPS)]).take(pumps),
        "ts": _START + seconds,
        "status": pa.array(["auto", "manual", "tripped"]).take(statuses),
    }
    columns |= {
        name: pa.array(values.round(3).astype(np.float32), from_pandas=True) for name, values in numbers.items()
    }
    return pa.table(columns), [(row, fault) for fault, own in zip(FAULTS, rows, strict=True) for row in own.tolist()]

"""A generated dataset with planted anomalies."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_DAYS, _MOST_FILE_ROWS, _PLANTED_A_KIND = 8, 1 << 20, 4


def write_readings(folder: Path, n_rows: int) -> None:
    """Pump sensor readings in a folder a day. The text column `planted` says what was done to a row."""
    n_files = max(_DAYS, -(-n_rows // _MOST_FILE_ROWS))
    for index in range(n_files):
        path = folder / f"day={index % _DAYS + 1}" / f"readings-{index}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(_readings(np.random.default_rng(index), (n_rows + index) // n_files), path)


def _readings(rng: np.random.Generator, count: int) -> pa.Table:
    load = rng.beta(4, 3, count)
    columns = {
        "speed_rpm": 900 + 1800 * load + rng.normal(0, 40, count),
        "flow_lpm": 20 + 160 * load + rng.normal(0, 5, count),
        "pressure_bar": 2 + 6 * load**2 + rng.normal(0, 0.2, count),
        "temperature_c": 35 + 25 * load + rng.normal(0, 3, count),
        "vibration_mms": rng.lognormal(0.4, 0.3, count),
        "voltage_v": rng.normal(400, 4, count),
    }
    planted = np.full(count, None, object)
    dead, spiked, seized = rng.choice(count, (3, _PLANTED_A_KIND), replace=False)
    columns["temperature_c"][dead], planted[dead] = -9999, "dead temperature sensor"
    columns["vibration_mms"][spiked], planted[spiked] = rng.uniform(40, 400, len(spiked)), "vibration spike"
    for name, value in (("speed_rpm", 2750), ("flow_lpm", 4), ("pressure_bar", 11), ("temperature_c", 85)):
        columns[name][seized], planted[seized] = rng.normal(value, value / 50, len(seized)), "blocked outlet"
    readings = {name: values.astype(np.float32) for name, values in columns.items()}
    return pa.table({"pump_id": rng.integers(1, 200, count), **readings, "planted": pa.array(planted, pa.string())})

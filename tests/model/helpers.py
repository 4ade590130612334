import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import gpuanom


def fitted(tmp_path, columns, /, **options):
    pq.write_table(pa.table(columns), tmp_path / "fitted.parquet")
    return gpuanom.fit(tmp_path / "fitted.parquet", **{"device": "cpu"} | options)


def gaussian(rng, count, width=3):
    return pd.DataFrame(rng.normal(50, 5, (count, width))).add_prefix("x")


def ranks(scores):
    """1 for the strangest row."""
    return (-pd.Series(np.asarray(scores))).rank(method="min").to_numpy()


def fleet(rng, devices, readings):
    """Devices whose levels differ by a hundred times their own spread."""
    device = np.repeat(np.arange(devices), readings)
    levels = rng.normal(0, 100, (devices, 2))[device] + rng.normal(size=(len(device), 2))
    return pd.DataFrame({"device": np.char.add("d", device.astype(str)), "load": levels[:, 0], "heat": levels[:, 1]})


def mixed(rng, count):
    """A table that gives every stage something to do."""
    frame = fleet(rng, 20, count // 20).sample(frac=1, random_state=0, ignore_index=True)
    frame["single"] = rng.normal(size=count).round(1).astype("f4")
    frame["state"] = rng.choice(["on", "off", "fault"], count, p=[0.6, 0.39, 0.01])
    frame["ts"] = pd.Timestamp("2024-03-01", tz="Europe/Paris") + pd.to_timedelta(rng.integers(0, 3, count), "h")
    frame.loc[::17, "heat"], frame.loc[::50, "state"] = np.nan, None
    frame.loc[[1, 2], "load"] = np.inf, 1e6
    return frame

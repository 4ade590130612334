"""Freezers that each hold their own temperature, and defrost every night. Only `by` finds the readings that are off."""

import numpy as np
import pandas as pd

import gpuanom

FREEZERS, DAYS, FAULTS = 40, 14, 30
rng = np.random.default_rng(0)
times = pd.date_range("2025-03-01", periods=DAYS * 144, freq="10min")
readings = pd.MultiIndex.from_product([times, range(FREEZERS)], names=["ts", "freezer"]).to_frame(index=False)
is_defrosting = readings.ts.dt.hour.between(2, 4).to_numpy()
set_points = rng.uniform(-30, -15, FREEZERS)
readings["temperature"] = set_points[readings.freezer] + 6 * is_defrosting + rng.normal(0, 0.4, len(readings))

# A door left open looks like a defrost, but at the wrong hour.
opened = rng.choice(np.flatnonzero(~is_defrosting), FAULTS, replace=False)
readings.loc[opened, "temperature"] += 6
readings.to_parquet("freezers.parquet")

for by in (None, ["freezer"], ["freezer", "hour(ts)"]):
    result = gpuanom.score("freezers.parquet", "freezers-job", columns="temperature", by=by, top=FAULTS, overwrite=True)
    found = np.isin(result.top["source_row"], opened).sum()
    print(f"by={by}: the top {FAULTS} rows hold {found} of the {FAULTS} open doors.")
print(f"The strangest: {result.top['reasons'][0]}")
print("Open freezers-job/report.html to see it in its series.")

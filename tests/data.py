"""Real data lives outside the project; tests that read it skip where it is absent."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"
TAXI = SHARED / "real" / "green_tripdata_2023-01.parquet"

needs_real_data = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")
NSL_KDD, NAB_TAXI = TAXI.with_name("nsl_kdd.parquet"), TAXI.with_name("nab_taxi.parquet")

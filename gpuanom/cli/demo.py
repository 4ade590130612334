"""gpuanom demo."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

import gpuanom
from gpuanom.cli import options as o


def demo(
    output: Annotated[str, Option("--output", "-o", metavar="OUT", help="The folder to write.")] = "gpuanom-demo",
    rows: Annotated[int, Option(min=10_000, max=10**9, help="Sensor readings to generate.")] = 2_000_000,
    device: o.Device = "auto",
) -> None:
    """Score a generated dataset with planted anomalies, and count how many are found."""
    import pyarrow.dataset as ds

    from gpuanom.cli.demo_data import write_readings
    from gpuanom.cli.summary import say, show_job
    from gpuanom.core.storage import Location
    from gpuanom.jobs.manifest import read_manifest

    earlier = read_manifest(Location.of(output))
    is_ours = earlier is None or "gpuanom-demo-" in earlier["sources"][0]  # never replace a real job
    with tempfile.TemporaryDirectory(prefix="gpuanom-demo-") as folder:
        say(f"Generating {rows:,} sensor readings with planted faults.")
        write_readings(Path(folder), rows)
        result = gpuanom.score(folder, output, keep="planted", device=device, overwrite=is_ours, progress=True)
    show_job(result)
    planted = ds.dataset(result.scores).to_table(["planted", "is_anomaly"], filter=ds.field("planted").is_valid())
    for line in planted.group_by("planted").aggregate([("is_anomaly", "sum"), ([], "count_all")]).to_pylist():
        say(f"Found {line['is_anomaly_sum']} of {line['count_all']} planted rows: {line['planted']}")

"""The `gpuanom demo` command."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

import gpuanom
from gpuanom.cli import options as o
from gpuanom.errors import OutputError


def demo(
    output: Annotated[str, Option("--output", "-o", metavar="OUT", help="The folder to write.")] = "gpuanom-demo",
    rows: Annotated[int, Option(min=10_000, max=10**9, help="Sensor readings to generate.")] = 1_000_000,
    device: o.Device = "auto",
    generate: Annotated[Path | None, Option(metavar="FOLDER", help="Only write the table, into a new folder.")] = None,
) -> None:
    """Score a generated fleet of pumps with planted faults, and count how many are found."""
    import pyarrow.dataset as ds

    from gpuanom.cli.demo_data import write_readings
    from gpuanom.cli.summary import say, show_job
    from gpuanom.core.storage import Location
    from gpuanom.jobs.manifest import read_manifest

    if generate:
        if generate.exists():
            raise OutputError(f"{generate} exists already. Choose a new folder.")
        say(f"Wrote {rows:,} readings into {generate}, with {len(write_readings(generate, rows))} planted faults.")
        return
    earlier = read_manifest(Location.of(output))
    is_ours = earlier is None or "gpuanom-demo-" in earlier["sources"][0]  # never replace a real job
    with tempfile.TemporaryDirectory(prefix="gpuanom-demo-") as temporary:
        say(f"Generating {rows:,} readings from a fleet of pumps, with planted faults.")
        planted = write_readings(folder := Path(temporary, "pumps"), rows)
        say("Scoring them as `gpuanom score pumps --by 'pump_id,hour(ts)'` would.")
        result = gpuanom.score(
            folder, output, by=["pump_id", "hour(ts)"], device=device, overwrite=is_ours, progress=True
        )
    show_job(result)
    keys = ["source_file", "source_row"]
    flagged = ds.dataset(result.scores).to_table(keys, filter=ds.field("is_anomaly"))
    found = planted.join(flagged, keys, join_type="left semi")["fault"].to_pylist()
    for fault, count in Counter(planted["fault"].to_pylist()).items():
        say(f"Found {found.count(fault)} of {count} planted rows: {fault}")

"""manifest.json, which records a job's inputs, model, options, devices, timings and results."""

import hashlib
import json
from collections import Counter
from typing import Any

import numpy as np

from gpuanom.core.storage import Location, write_bytes
from gpuanom.errors import OutputError
from gpuanom.jobs import tally as columns
from gpuanom.jobs.checks import Check
from gpuanom.jobs.tally import Tally
from gpuanom.model.stages.fences import Fences
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset
from gpuanom.version import __version__

MANIFEST = "manifest.json"
FORMAT, FORMAT_VERSION = "gpuanom job", 2


def fingerprint(dataset: Dataset) -> str:
    """Changes if a file is added, removed, renamed or rewritten."""
    digest = hashlib.sha256()
    for file in dataset.listing.files:
        digest.update(json.dumps([str(file.location), file.name, file.size, file.version]).encode())
    return digest.hexdigest()


def describe_model(model: TableModel) -> dict[str, Any]:
    parameters = {name: value for own in model.detectors for name, value in own.saved_parameters().items()}
    if "tail_guard" in parameters:  # the model's own stage does that work
        parameters["tail_guard"] |= any(isinstance(stage, Fences) for stage in model.stages)
    return {
        "detector": " and ".join(type(detector).__name__ for detector in model.detectors) or "category rarity",
        "parameters": as_json(parameters | {"contamination": model.contamination}),
        "by": [key.name for key in model.groups.keys] if model.groups else [],
        "features": model.features,
        "principal_components": model.principal_components,
        "threshold": model.threshold,
        "expected_share": model.expected_share,
        "sample_rows": model.sample_rows,
    }


def describe_job(
    dataset: Dataset,
    model: TableModel,
    roles: dict[str, str],
    only_flagged: bool,
    tally: Tally,
    checks: list[Check] | None,
) -> dict[str, Any]:
    """The manifest's account of the inputs, the model and the rows."""
    scored, flagged = tally.total(columns.ROWS), tally.total(columns.FLAGGED)
    counted = ("rows_scored", "flagged", "unscored", "missing_cells")
    inputs = [
        {"file": file.name, "bytes": file.size, "version": file.version, "rows": rows}
        | dict(zip(counted, line, strict=True))
        for file, rows, line in zip(dataset.listing.files, dataset.file_rows, tally.files[:, 1:].tolist(), strict=True)
    ]
    for entry in inputs:
        entry["rows_written"] = entry["flagged" if only_flagged else "rows_scored"]
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "gpuanom": __version__,
        "sources": list(map(str, dataset.listing.inputs)),
        "snapshot": dataset.listing.snapshot,
        "rows": {
            "read": dataset.n_rows,
            "scored": scored,
            "written": flagged if only_flagged else scored,
            "flagged": flagged,
            "unscored": tally.total(columns.UNSCORED),
            "empty": dataset.n_empty_rows,
            "in_unseen_groups": tally.rows_in_unseen_groups(model),
        },
        "model": describe_model(model),
        "columns": roles,
        "checks": checks,
        "devices": sorted(tally.devices),
        "thread_seconds": rounded(tally.seconds),
        "skipped_files": dataset.listing.skipped,
        "inputs": inputs,
    }


def rounded(seconds: Counter[str]) -> dict[str, float]:
    return {stage: round(value, 4) for stage, value in seconds.items()}


def write_manifest(manifest: dict[str, Any], target: Any) -> None:
    """Writes one line per key, which is readable and still quick for 100,000 files."""
    lines = (f" {json.dumps(key)}: {json.dumps(value, default=_plain)}" for key, value in manifest.items())
    write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode(), target)


def as_json(options: dict[str, Any]) -> dict[str, Any]:
    """`options` as they are read back from JSON. It has no infinite number, so one becomes text."""
    return json.loads(json.dumps(options, default=_plain), parse_constant=str)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)


def read_manifest(folder: Location) -> dict[str, Any] | None:
    """The manifest in `folder`, or None if it has none that gpuanom wrote."""
    try:
        manifest = json.loads((folder / MANIFEST).read())
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError):
        return None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise OutputError(f"{folder} was written by gpuanom {manifest['gpuanom']}, in a later format. Upgrade gpuanom.")
    if manifest["format_version"] == 1:  # which always wrote every row that it scored
        manifest["rows"]["scored"] = manifest["rows"]["written"]
        manifest["inputs"] = [entry | {"rows_scored": entry["rows_written"]} for entry in manifest["inputs"]]
    return manifest


def is_cut_short(file: Location) -> bool:
    """Whether a file that is no whole manifest begins as ours do, and so is not somebody else's manifest.json."""
    start = f'{{\n "format": "{FORMAT}"'.encode()
    return start.startswith(file.read(0, len(start)))

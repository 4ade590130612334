"""What --json says about a model or a job. docs/nightly.md documents every key."""

from gpuanom.cli.answers import Answer
from gpuanom.cli.summary import leading_rows
from gpuanom.detector.base import Detector
from gpuanom.jobs.manifest import describe_model
from gpuanom.jobs.output import REPORT
from gpuanom.jobs.score import ScoreResult
from gpuanom.model.table_model import TableModel


def model_record(model: TableModel | Detector) -> Answer:
    if isinstance(model, TableModel):
        return {"model": describe_model(model), "columns": model.roles}
    described = {"detector": type(model).__name__, "parameters": model.saved_parameters(), "threshold": -model.offset_}
    return {"model": described | {"features": getattr(model, "feature_names_in_", None)}, "columns": None}


def job_record(result: ScoreResult) -> Answer:
    manifest = result.manifest
    return {
        "output": str(result.folder),
        "scores": result.scores,
        "report": str(result.folder / REPORT) if REPORT in manifest["files"] else None,
        "sources": manifest["sources"],
        "rows": {"empty": 0, "in_unseen_groups": 0} | manifest["rows"],  # Older output lacks these.
        "flagged_share": result.flagged / max(result.rows, 1),
        "checks": result.checks,
        "top": leading_rows(result),
        "model": describe_model(result.model),
        "columns": manifest["columns"],
        "devices": manifest["devices"],
        "seconds": manifest["seconds"],
    }

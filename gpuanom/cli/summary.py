"""What the commands print about a model or a job."""

from collections import defaultdict
from typing import Any

import pyarrow as pa
from rich.console import Console

from gpuanom.cli.flags import with_flags
from gpuanom.core.text import plural
from gpuanom.findings.labels import row_labels
from gpuanom.jobs.manifest import MANIFEST
from gpuanom.jobs.output import REPORT
from gpuanom.jobs.progress import printable, roles_table
from gpuanom.jobs.score import ScoreResult
from gpuanom.model.table_model import TableModel

_TOP_ROWS_SHOWN, _CHANGES_SHOWN = 5, 20


def say(text: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(printable(text), soft_wrap=True)


def show_model(model: Any) -> None:
    if not isinstance(model, TableModel):
        say(f"A fitted {' '.join(repr(model).split())} for {plural(model.n_features_in_, 'column')}.")
        say(f"Threshold: anomaly score {-model.offset_:.6g}.")
        return
    detectors = " and ".join(" ".join(repr(detector).split()) for detector in model.detectors) or "category rarity"
    say(f"A table model: {detectors}, fitted on {plural(model.sample_rows, 'row')}.")
    if groups := model.groups:
        count = int((groups.depths == len(groups.keys)).sum())
        say(f"Rows are judged within {plural(count, 'group')} of {', '.join(k.name for k in groups.keys)}.")
    say(f"Threshold: anomaly score {model.threshold:.6g}, which flags {model.expected_share:.2%} of those rows.")
    Console().print(roles_table(model.roles))


def show_job(result: ScoreResult) -> None:
    manifest = result.manifest
    rows, seconds, units = manifest["rows"], manifest["seconds"], manifest["units"]
    files = sum(file["rows_scored"] > 0 for file in manifest["inputs"])
    say(
        f"Scored {plural(result.rows, 'row')} of {plural(files, 'file')} with "
        f"{manifest['model']['detector']} on {' and '.join(manifest['devices'])} in {sum(seconds.values()):.1f} s "
        f"({', '.join(f'{stage} {value:.1f}' for stage, value in seconds.items()).replace('_', ' ')})."
    )
    if seconds["top_rows"] > max(2, seconds["score"]):
        say("Fetching the top rows' other columns took longer than scoring. A lower --top, or 0, saves that.")
    if units["resumed"]:
        say(f"Resumed: {units['resumed']:,} of {plural(units['all'], 'part')} were already done.")
    if empty := [name for name, reason in manifest["skipped_files"].items() if reason == "empty"]:
        say(f"Skipped {plural(len(empty), 'zero-byte file')}, such as {empty[0]}.")
    share = result.flagged / max(result.rows, 1)
    usual = f", against {result.model.expected_share:.2%} when fitted" * ("model" in manifest["identity"])
    say(f"Flagged {plural(result.flagged, 'row')} ({share:.2%}) above {result.model.threshold:.4g}{usual}.")
    if rows["unscored"]:
        say(f"{plural(rows['unscored'], 'row')} had every feature missing and got a null score.")
    if unseen := rows.get("in_unseen_groups"):
        say(f"Judged by a wider group, because the model never saw their own: {plural(unseen, 'row')}.")
    _show_verdict(result)
    _show_top_rows(result)
    say(f"Scores: {result.scores}")
    if REPORT in manifest["files"]:
        say(f"Report: {result.folder / REPORT}")


def _show_verdict(result: ScoreResult) -> None:
    """Version 1 output has `moved_columns` in place of the verdict."""
    changes = [(check["column"], check["message"]) for check in result.checks or ()]
    changes += [(moved["column"], moved["change"]) for moved in result.manifest.get("moved_columns", ())]
    if changes:
        say(f"Changed since the model was fitted: {plural(len(dict(changes)), 'column')}.")
    elif result.checks is not None and result.rows:
        say("No column has changed since the model was fitted.")
    for column, message in changes[:_CHANGES_SHOWN]:
        say(f"  {column}: {with_flags(message)}")
    if len(changes) > _CHANGES_SHOWN:
        say(f"  and {len(changes) - _CHANGES_SHOWN:,} more, listed in {result.folder / MANIFEST}")


def leading_rows(result: ScoreResult) -> list[dict[str, Any]]:
    """The first top row of each pattern, so that one kind of anomaly does not fill the screen."""
    top, groups = result.top, defaultdict(list)
    for index, pattern in enumerate(top["pattern"].to_pylist()):
        groups[pattern or index].append(index)
    shown = list(groups.values())[:_TOP_ROWS_SHOWN]
    top = top.take(pa.array([first for first, *_ in shown], pa.int64()))
    rows = top.select(
        ["rank", "anomaly_score", "is_anomaly", "reasons", "hint", "source_file", "source_row"]
    ).to_pylist()
    return [
        row | {"label": label, "more_like_it": len(group) - 1}
        for row, label, group in zip(rows, row_labels(top, result.manifest), shown, strict=True)
    ]


def _show_top_rows(result: ScoreResult) -> None:
    for row in leading_rows(result):
        notes = [row["label"], f"score {row['anomaly_score']:.6g}", f"{row['source_file']}, row {row['source_row']}"]
        notes += [with_flags((row["hint"] or "").partition(":")[0])]
        notes += [f"{row['more_like_it']:,} more like it"] * bool(row["more_like_it"])
        say(f"{row['rank']:>3}. {row['reasons']}")
        say(f"     {'; '.join(filter(None, notes))}")

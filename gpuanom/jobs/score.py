"""Scoring a dataset into an output folder."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from numbers import Integral
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.core import model_file
from gpuanom.core.names import as_names, matching
from gpuanom.core.storage import Location
from gpuanom.device import choose_device
from gpuanom.errors import InputError, OutputError
from gpuanom.jobs.checks import Check, check_columns
from gpuanom.jobs.columns import feature_names, find_columns, needs_of
from gpuanom.jobs.executors.threads import Executor, limited_threads, open_executor
from gpuanom.jobs.fit import fit_dataset
from gpuanom.jobs.folders import stored_columns
from gpuanom.jobs.lock import LOCK_NAME, locked
from gpuanom.jobs.manifest import MANIFEST, describe_job, read_manifest, rounded, write_manifest
from gpuanom.jobs.output import (
    MODEL,
    SCORES,
    TOP_PARQUET,
    Output,
    input_fingerprint,
    refuse_overlap,
    unfinished_snapshot,
)
from gpuanom.jobs.progress import Progress
from gpuanom.jobs.requirements import require_spelled_files
from gpuanom.jobs.results import result_files, write_results
from gpuanom.jobs.sample import require_kept_row
from gpuanom.jobs.tally import ROWS, Tally
from gpuanom.jobs.top import top_rows
from gpuanom.jobs.unit import Unit, Work, plan_units, score_unit, timed
from gpuanom.model import loading
from gpuanom.model.options import FitOptions
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset, open_dataset
from gpuanom.sources.listing import Inputs, Url
from gpuanom.sources.reading import Reader
from gpuanom.version import __version__

MOST_TOP_ROWS = 100_000


@dataclass(frozen=True, repr=False)
class ScoreResult:
    """A finished job.

    Attributes
    ----------
    rows : int
        The number of rows that were written, which is all that `where` kept.
    flagged : int
        How many of them are above the model's threshold.
    checks : list of dict or None
        The verdict on the batch: how its columns differ from the rows that a saved model was fitted on, largest change
        first. Each entry has the `column`, the `kind` of change, a `message` in plain words, and the shares `fitted`
        and `now` that were compared. The list is empty if nothing changed. It is None if the job fitted its own model.
    scores : str
        The path or URL of the folder of scores.
    top : pyarrow.Table
        The strangest rows, with all their columns and their reasons. It is read from the output on each access.
    model : TableModel
        The model that gave the scores.
    manifest : dict
        The content of manifest.json: the inputs, options, counts, devices and timings.
    folder : Location
        The output folder. ``str(result.folder)`` is its path or URL.

    Examples
    --------
    >>> import gpuanom, pandas as pd
    >>> trips = pd.DataFrame({"fare": [value / 10 % 30 for value in range(1000)], "tip": [0.0, 1.0] * 500})
    >>> trips.to_parquet("monday.parquet")
    >>> trips.assign(tip=float("nan")).to_parquet("tuesday.parquet")
    >>> result = gpuanom.score("tuesday.parquet", "tuesday", model=gpuanom.fit("monday.parquet"))
    >>> [(check["column"], check["message"]) for check in result.checks]
    [('tip', '100% of the values are missing, against 0% when fitted.')]
    """

    folder: Location
    manifest: dict[str, Any]
    model: TableModel

    @property
    def rows(self) -> int:
        return self.manifest["rows"]["scored"]

    @property
    def flagged(self) -> int:
        return self.manifest["rows"]["flagged"]

    @property
    def checks(self) -> list[Check] | None:
        return self.manifest.get("checks")  # Version 1 output has no verdict.

    @property
    def scores(self) -> str:
        return str(self.folder / SCORES)

    @property
    def top(self) -> pa.Table:
        # A copy in Arrow's own memory: an Arrow thread that frees a Python buffer during exit aborts the process.
        copy = pa.BufferOutputStream()
        copy.write((self.folder / TOP_PARQUET).read())
        return pq.ParquetFile(copy.getvalue()).read()

    def __repr__(self) -> str:
        return f"ScoreResult({str(self.folder)!r}, rows={self.rows}, flagged={self.flagged})"


def score(
    inputs: Inputs,
    output: Url,
    *,
    model: TableModel | Url | None = None,
    detector: str | Sequence[str] | None = None,
    params: Mapping[str, Any] | None = None,
    columns: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    categorical: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    contamination: float | str | None = None,
    seed: int | None = None,
    reference_rows: int | str | None = None,
    pca: int | None = None,
    where: str | None = None,
    keep: str | Sequence[str] | None = None,
    write: str = "all",
    top: int = 200,
    report: bool = True,
    overwrite: bool = False,
    device: str = "auto",
    threads: int | None = None,
    client: Any = None,
    cluster: str | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: Progress | bool = False,
) -> ScoreResult:
    """Score every row of a table into a folder. After a failure, the same call resumes the job.

    Parameters
    ----------
    inputs : path or URL, a list of them, or a data frame
        Parquet or CSV files, folders or globs; a Delta or Iceberg table; or a pandas, Polars, Arrow or cuDF frame.
    output : path or URL
        The folder to write the scores, the top rows and the report into.
    model : TableModel, path or URL, optional
        A model from `fit`, with whose fitted rows each column is then compared. Without one, a model is fitted on
        `inputs` first.
    detector, params, columns, exclude, categorical, by, seed, reference_rows, pca : optional
        How to fit that model, with the meanings and defaults of `fit`. They cannot change a saved model.
    contamination : float, optional
        As for `fit`. Beside `model`, it moves that model's threshold without a new fit.
    where : str, optional
        A condition that picks the rows, such as ``"year = 2023 and fare > 0"``.
    keep : list of str or "all", optional
        Names or globs of columns to copy beside the scores.
    write : {"all", "flagged"}, default="all"
        Which rows to write into the scores. Either way, every row is scored and counted.
    top : int, default=200
        How many of the strangest rows to write whole, with their reasons.
    report : bool, default=True
        Whether to write report.html.
    overwrite : bool, default=False
        Whether to discard the job in `output`, finished or not, and start afresh.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where the scores are computed.
    threads : int, optional
        The number of cores to use. By default, all of them.
    client : distributed.Client, optional
        A Dask client whose workers run the job.
    cluster : {"local", "cuda", "auto"} or a scheduler's address, optional
        A Dask cluster to start or join for this call. A script that starts one needs a `__main__` guard.
        "auto" is "cuda" for ten million rows or more on several GPUs, and otherwise no cluster.
    storage_options : dict, optional
        Passed to fsspec, to reach URLs.
    progress : bool, default=False
        Whether to show the job's progress.

    Returns
    -------
    ScoreResult
        The job's counts, verdict, top rows, model and manifest, and where its scores are.

    Examples
    --------
    >>> import gpuanom, pandas as pd
    >>> pd.DataFrame({"fare": [value / 10 % 30 for value in range(999)] + [5000.0]}).to_parquet("trips.parquet")
    >>> result = gpuanom.score("trips.parquet", "out")
    >>> result.rows, result.top["fare"][0].as_py()
    (1000, 5000.0)
    """
    if not (isinstance(top, Integral) and 0 <= top <= MOST_TOP_ROWS):
        raise InputError(f"`top` must be a whole number from 0 to {MOST_TOP_ROWS:,}, not {top!r}.")
    if write not in ("all", "flagged"):
        raise InputError(f"`write` must be all or flagged, not {write!r}.")
    options = FitOptions.given(locals())
    fitting, loaded = FitOptions(**options), _saved_model(model, options, storage_options)
    saved = model_file.encode(loaded.to_state()) if loaded else None
    if device == "cuda" and client is None and cluster in (None, "none", "auto"):
        choose_device(device)
    folder, seconds = Location.of(output, storage_options), Counter[str]()
    with limited_threads(threads, fitting.params), Progress.of(progress) as shown, _storage_errors(folder):
        shown.stage("Reading footers")
        with timed(seconds, "plan"):
            snapshot = None if overwrite else unfinished_snapshot(folder, where)
            dataset = open_dataset(inputs, storage_options, where, snapshot=snapshot, needs=needs_of(loaded or fitting))
            refuse_overlap(folder, dataset.listing)
            kept = _kept_columns(dataset, as_names(keep) or [])
        identity = {"gpuanom": __version__, "inputs": input_fingerprint(dataset), "where": where, "keep": kept}
        identity |= {"top": int(top), "report": bool(report), "write": write, "snapshot": dataset.listing.snapshot}
        identity |= {"model": hashlib.sha256(saved).hexdigest()} if saved else asdict(fitting)
        with locked(folder) as lock:
            out = Output(folder, identity, overwrite, lock)
            if not out.only_needs_publishing:
                with open_executor(client, cluster, device, dataset.n_rows) as executor:
                    _Job(dataset, out, executor, shown, seconds, device, identity).run(saved, fitting)
            manifest = read_manifest(folder) or {}
            out.publish(manifest["files"])
            return ScoreResult(folder, manifest, loading.from_bytes((folder / MODEL).read(), device, MODEL))


@dataclass
class _Job:
    dataset: Dataset
    out: Output
    executor: Executor
    shown: Progress
    seconds: Counter[str]
    device: str
    identity: dict[str, Any]

    def run(self, saved: bytes | None, fitting: FitOptions) -> None:
        """Everything up to the manifest. An earlier job's output stays until this one is known to be sound."""
        dataset, out, executor, report = self.dataset, self.out, self.executor, self.identity["report"]
        executor.require_access(dataset.row_groups[0].file.location, out.folder / LOCK_NAME)
        saved = out.read_model() if out.resumes else saved or self._fit(fitting)
        model = loading.from_bytes(saved, self.device, "The model")
        inputs, roles = find_columns(dataset, model)
        if "model" in self.identity:
            require_kept_row(dataset, executor)
            require_spelled_files(dataset, model)
        self.shown.columns(roles)
        reader = Reader.of(dataset, inputs, self.identity["keep"])
        units = plan_units(dataset, reader)
        if not out.resumes:
            out.begin(saved, units, result_files(report))
        with timed(self.seconds, "score"):
            device = executor.scoring_device(self.device)
            work = Work(
                model,
                reader,
                device,
                dataset.n_rows,
                self.identity["top"],
                out.scores,
                out.tallies,
                self.identity["write"] == "flagged",
                out.lock.guard(),
            )
            tally, redone = self._score(work, units)
        self.shown.stage("Collecting the strangest rows")
        with timed(self.seconds, "top_rows"):
            top, as_read = top_rows(dataset, model, tally, executor)
        checks = None
        if "model" in self.identity:
            examples = as_read.selected(inputs, model.inputs).chunks
            checks = check_columns(model, tally, feature_names(dataset, model), examples)
        manifest = describe_job(dataset, model, roles, work.only_flagged, tally, checks)
        manifest |= {"executor": executor.describe(), "units": {"all": len(units), "resumed": len(units) - redone}}
        manifest |= {"seconds": rounded(self.seconds), "identity": out.identity, "model_sha256": out.model_sha256}
        out.lock.require_held()
        with timed(self.seconds, "report"):
            write_results(out, dataset, top, as_read, model, tally, manifest, report, executor)
        manifest |= {"seconds": rounded(self.seconds), "files": out.files}
        out.write_result(MANIFEST, partial(write_manifest, manifest))

    def _fit(self, fitting: FitOptions) -> bytes:
        self.shown.stage("Fitting")
        with timed(self.seconds, "fit"):
            device = self.executor.fitting_device(self.device)
            return model_file.encode(fit_dataset(self.dataset, fitting, device, self.executor).to_state())

    def _score(self, work: Work, units: list[Unit]) -> tuple[Tally, int]:
        tally = Tally.empty(range(len(self.dataset.listing.files)), work.model)
        todo = self.out.collect_finished(units, lambda own: tally.add(own, work.top))
        todo.sort(key=lambda unit: -unit.n_rows.bit_length())  # a giant row group must not start last
        unshown = [unit.n_rows for unit in todo]
        self.shown.stage("Scoring", work.n_rows, work.n_rows - sum(unshown))

        def on_rows(index: int, rows: int) -> None:
            self.out.lock.stop_if_lost()
            unshown[index] -= rows
            self.shown.advance(rows)

        def on_result(index: int, own: Tally) -> None:
            tally.add(own, work.top)
            on_rows(index, unshown[index])

        self.executor.run(score_unit, work, todo, on_result, on_rows)
        if self.dataset.where is None and tally.total(ROWS) != work.n_rows:
            raise OutputError(f"{work.n_rows:,} rows were read but {tally.total(ROWS):,} written. Pass `overwrite`.")
        return tally, len(todo)


def _saved_model(model: TableModel | Url | None, options: dict[str, Any], storage_options: Any) -> TableModel | None:
    if model is None:
        return None
    if given := ", ".join(f"`{name}`" for name in options if name != "contamination"):
        raise InputError(f"{given} cannot change a saved model. Leave out `model`, or refit with `gpuanom.fit`.")
    loaded = loading.load(model, "auto", storage_options) if isinstance(model, str | os.PathLike) else model
    if not isinstance(loaded, TableModel):
        raise InputError(f"A job needs a table model from `gpuanom.fit`, not a bare {type(loaded).__name__}.")
    if "contamination" in options:
        loaded = loaded.with_contamination(options["contamination"])
    return loaded


def _kept_columns(dataset: Dataset, keep: list[str]) -> list[str]:
    names = list(dataset.columns) if keep == ["all"] else matching(keep, list(dataset.columns), "`keep`")
    return stored_columns(dataset, names)


@contextmanager
def _storage_errors(folder: Location) -> Iterator[None]:
    """Reading raises its own errors, so any `OSError` that is left came from writing."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write to {folder}: {error}. Fix that, then run the job again without `overwrite` to resume it."
        ) from error

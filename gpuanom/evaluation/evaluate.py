"""Measuring detectors against a label column."""

import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from gpuanom.core.names import as_names
from gpuanom.core.text import plural
from gpuanom.device import CPU
from gpuanom.errors import InputError
from gpuanom.evaluation.labels import Label, blank_normal_labels, read_labels
from gpuanom.evaluation.metrics import measure
from gpuanom.evaluation.results import Evaluation
from gpuanom.evaluation.trials import Run, Trial
from gpuanom.jobs.columns import Sample, needs_of, read_sample
from gpuanom.jobs.executors.threads import Executor, limited_threads
from gpuanom.jobs.groups import sample_groups
from gpuanom.jobs.progress import Progress
from gpuanom.jobs.sample import sample_positions, take_from_chunks
from gpuanom.model.catalog import DETECTORS
from gpuanom.model.group_sample import GroupSample
from gpuanom.model.options import NEIGHBOR_OPTIONS, SAMPLE_ROWS, FitOptions, takes
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset, open_dataset
from gpuanom.sources.listing import Inputs

_MOST_CELLS, _FEWEST_ROWS = 1 << 25, 1 << 14
_WARM_UP_ROWS = 1000
_FEW_ANOMALIES = 30


def evaluate(
    inputs: Inputs,
    label: str,
    *,
    detectors: str | Sequence[str | Sequence[str]] | None = None,
    seeds: int = 3,
    sweep: Mapping[str, Iterable[object]] | None = None,
    anomaly_value: Label | Sequence[Label] | None = None,
    recall: float = 0.8,
    max_rows: int | str | None = None,
    detector: str | Sequence[str] | None = None,
    params: Mapping[str, Any] | None = None,
    columns: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    categorical: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    contamination: float | str = 0.01,
    seed: int = 0,
    reference_rows: int | str | None = None,
    pca: int | None = None,
    where: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: Progress | bool = False,
) -> Evaluation:
    """Fit and score as `score` would, without the labels, and measure the scores against them.

    Parameters
    ----------
    inputs : path or URL, a list of them, or a data frame
        Parquet or CSV files, folders or globs; a Delta or Iceberg table; or a pandas, Polars, Arrow or cuDF frame.
    label : str
        The column of labels, which is never a feature. A row whose label is null is scored but not measured.
    detectors : list of str, optional
        The detectors to compare; an entry that is itself a list is one model that combines them.
        By default all six, or with a sweep those that have the swept parameter.
    seeds : int, default=3
        How many seeds to run, from `seed` up.
    sweep : dict, optional
        One parameter, or `contamination`, `pca` or `reference_rows`, and the values to try.
    anomaly_value : value or list of values, optional
        The labels that mark an anomaly. It is not needed if the labels are 1 and 0, True and False, or -1 and 1,
        and the first of the pair is the rarer.
    recall : float, default=0.8
        The recall at which to give the precision.
    max_rows : int or "all", optional
        The most rows to measure on; a larger table is sampled. By default 262,144, or fewer past 128 features.
    detector : str or list of str, optional
        One detector or one combination, as for `fit`, in place of `detectors`.
    params, columns, exclude, categorical, by, contamination, seed, reference_rows, pca : optional
        As for `fit`. Each goes to the detectors that take it.
    where, device, threads, storage_options : optional
        As for `fit`.
    progress : bool, default=False
        Whether to show the progress.

    Returns
    -------
    Evaluation
        Each detector's figures. Printing it shows them as a table.

    Examples
    --------
    >>> import gpuanom, pandas as pd
    >>> load = [value / 10 % 7 for value in range(495)] + [90.0, 91.0, 92.0, 93.0, 94.0]
    >>> pd.DataFrame({"load": load, "broken": [value > 50 for value in load]}).to_parquet("pumps.parquet")
    >>> gpuanom.evaluate("pumps.parquet", "broken", detectors="iforest").summary["auroc"].to_pylist()
    [1.0]
    """
    given = FitOptions.given(locals())
    if not (isinstance(seeds, Integral) and seeds > 0):
        raise InputError(f"`seeds` must be a positive whole number, not {seeds!r}.")
    if not (isinstance(recall, Real) and 0 < recall <= 1):
        raise InputError(f"`recall` must be above 0 and at most 1, not {recall!r}.")
    if not (max_rows in (None, "all") or (isinstance(max_rows, Integral) and int(max_rows) > 1)):
        raise InputError(f"`max_rows` must be a whole number above 1, or all, not {max_rows!r}.")
    entries = [detector] if detector and not detectors else [detectors] if isinstance(detectors, str) else detectors
    plan = _plan([",".join(as_names(entry) or ()) for entry in entries or ()], given, sweep or {})
    shared = plan[0][0]
    anomalous: Any = (
        anomaly_value if anomaly_value is None or isinstance(anomaly_value, list | tuple) else [anomaly_value]
    )
    with limited_threads(threads, params), Progress.of(progress) as shown:
        shown.stage("Reading")
        dataset = open_dataset(inputs, storage_options, where, may_resume=False, needs=needs_of(shared))
        table = _Labelled.read(dataset, label, anomalous, shared, max_rows)
        shown.columns(table.sample.roles)
        trials = []
        for index, (fitting, setting) in enumerate(plan):
            trials.append(Trial(fitting.name, setting, []))
            shown.stage(f"Evaluating {fitting.name} ({index + 1} of {len(plan)})")
            trials[-1].runs.extend(table.runs(fitting, int(seeds), device, float(recall)))
    notes = table.notes + _notes_on_runs(trials, shared, int(seeds))
    anomalies = int(table.is_anomaly.sum())
    return Evaluation(trials, len(table.is_anomaly), anomalies, table.sample.columns.features, float(recall), notes)


def _plan(
    chosen: list[str], given: dict[str, Any], sweep: Mapping[str, Iterable[object]]
) -> list[tuple[FitOptions, dict[str, Any]]]:
    """Each trial's options and its swept value. All options are checked before any row is read."""
    if len(sweep) > 1:
        raise InputError(f"`sweep` takes one parameter at a time, not {' and '.join(sweep)}.")
    lists = {name: values for name, values in sweep.items() if np.iterable(values) and not isinstance(values, str)}
    settings = [{name: _plain(value)} for name, values in lists.items() for value in values]
    settings = list({str(setting): setting for setting in settings}.values())
    if sweep and not settings:
        raise InputError(f"`sweep` {next(iter(sweep))} needs a list of at least one value.")
    swept = [detector for detector in DETECTORS if all(takes(detector, name) for name in sweep)]
    detectors = list(dict.fromkeys(chosen or swept or DETECTORS))
    params = given.get("params", {})
    for name in (*sweep, *(given.keys() & NEIGHBOR_OPTIONS), *params):
        if not any(takes(detector, name) for detector in detectors):
            raise InputError(f"{name} is not a parameter of {' or '.join(detectors)}.")
    plan = []
    for detector in detectors:
        own = {name: value for name, value in given.items() if name not in NEIGHBOR_OPTIONS or takes(detector, name)}
        own |= {"detector": detector, "params": {name: params[name] for name in params if takes(detector, name)}}
        for setting in settings if sweep and all(takes(detector, name) for name in sweep) else [{}]:
            is_option = setting.keys() & {"contamination", *NEIGHBOR_OPTIONS}
            plan.append((FitOptions(**own | (setting if is_option else {"params": own["params"] | setting})), setting))
    return plan


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class _Labelled:
    """The rows to measure on, read once."""

    sample: Sample
    groups: GroupSample | None
    is_known: np.ndarray
    is_anomaly: np.ndarray  # of the rows whose label is known
    notes: list[str]

    @classmethod
    def read(
        cls,
        dataset: Dataset,
        label: str,
        anomalous: Sequence[Label] | None,
        options: FitOptions,
        max_rows: int | str | None,
    ) -> "_Labelled":
        label = dataset.match(label, "`label`")
        for option in ("columns", "categorical", "by"):
            if label.casefold() in (name.casefold() for name in as_names(getattr(options, option)) or ()):
                raise InputError(f"`{option}` names the label {label!r}, which cannot be a feature.")
        sizes: list[int | None] = []

        def size_for(n_features: int) -> int | None:
            default = min(SAMPLE_ROWS, max(_FEWEST_ROWS, _MOST_CELLS // n_features))
            sizes.append(None if max_rows == "all" else int(max_rows or default))
            return sizes[-1]

        unlabelled = replace(options, exclude=[*(as_names(options.exclude) or ()), label])
        sample = read_sample(dataset, unlabelled, Executor(), size_for, [label])
        sample.roles[label] = "the label"
        rows = sample.columns.encode(sample.chunks, CPU)
        X, (is_known, is_anomaly) = rows.numbers, read_labels(sample.carried[0], label, anomalous)
        notes = []
        if sizes[-1] == len(X) < dataset.n_rows:
            among = "those that `where` keeps" if dataset.where else f"the {dataset.n_rows:,}"
            notes.append(f"The rows are a random sample of {among}; `max_rows` changes its size.")
        if unknown := len(X) - len(is_anomaly):
            notes.append(f"Fitted and scored, but not measured: {plural(unknown, 'row')} without a label.")
        if blank := blank_normal_labels(sample.carried[0].filter(is_known).filter(~is_anomaly)):
            notes.append(
                f"Counted as normal: {plural(blank, 'row')} with a label such as '' or 'NA'. If that means no label, "
                "store nulls there."
            )
        if is_anomaly.sum() < _FEW_ANOMALIES:
            notes.append("With so few anomalies, a small difference between detectors means little.")
        for name, values in zip(sample.columns.features, [*X.T, *rows.codes], strict=True):
            if _repeats_labels(values[is_known], is_anomaly):
                notes.append(f"The feature {name} repeats the label. If it was made from it, `exclude` it.")
        return cls(sample, sample_groups(dataset, sample, options.seed, Executor()), is_known, is_anomaly, notes)

    def runs(self, options: FitOptions, seeds: int, device: str, recall: float) -> list[Run]:
        size, count = options.sample_size(len(self.sample.columns.features)), len(self.is_known)
        is_random = options.takes("max_samples") or (size is not None and size < count)
        # Loading compiled code would count against whichever detector came first.
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            self._scores(
                take_from_chunks(self.sample.chunks, np.arange(min(count, _WARM_UP_ROWS))), options, size, device
            )
        runs = []
        for seed in range(options.seed, options.seed + (seeds if is_random else 1)):
            start = time.perf_counter()
            scores, threshold = self._scores(self.sample.chunks, replace(options, seed=seed), size, device)
            seconds = time.perf_counter() - start
            metrics, curve = measure(self.is_anomaly, scores[self.is_known], threshold, recall)
            runs.append(Run(seed, metrics, seconds, curve))
        return runs

    def _scores(
        self, chunks: list[pa.RecordBatch], options: FitOptions, size: int | None, device: str
    ) -> tuple[np.ndarray, float]:
        """The scores and the threshold that a job would give, so no row counts as its own neighbour."""
        count = sum(map(len, chunks))
        sample = take_from_chunks(chunks, sample_positions(count, size, options.seed))
        model = TableModel.fit(
            sample, self.sample.columns, self.sample.roles, self.groups, options, device, Executor().spreading
        )
        chosen = model.device_for(count)
        return model.score_batch(model.encode(chunks, chosen), chosen), model.threshold


def _repeats_labels(values: np.ndarray, is_anomaly: np.ndarray) -> bool:
    anomalous, normal = values[is_anomaly.argmax()], values[is_anomaly.argmin()]
    return bool(anomalous != normal and (values == np.where(is_anomaly, anomalous, normal)).all())


def _notes_on_runs(trials: list[Trial], options: FitOptions, seeds: int) -> list[str]:
    notes = []
    if not any("contamination" in trial.setting for trial in trials):
        notes.append(f"Precision and recall are at the threshold for `contamination` {options.contamination}.")
    if any(len(trial.runs) > 1 for trial in trials):
        notes.append(f"± is the standard deviation over {seeds} seeds; a detector that no seed changes ran once.")
    return notes

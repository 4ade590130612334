"""Measuring detectors against a label column."""

import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuanom.core.names import as_names
from gpuanom.core.text import plural
from gpuanom.errors import InputError
from gpuanom.evaluation.labels import read_labels
from gpuanom.evaluation.metrics import measure
from gpuanom.evaluation.results import Evaluation, Run, Trial
from gpuanom.inputs import MatrixRows
from gpuanom.jobs.executors.threads import Executor
from gpuanom.jobs.fit import REFERENCE_ROWS, FitOptions, fit_sample, without_empty_columns
from gpuanom.jobs.progress import Progress
from gpuanom.jobs.roles import features_of
from gpuanom.jobs.sample import sample_positions, sample_rows
from gpuanom.model.catalog import DETECTORS, detector_class
from gpuanom.sources.dataset import Dataset, open_dataset
from gpuanom.sources.listing import Inputs
from gpuanom.sources.reading import Reader

_MOST_CELLS, _FEWEST_ROWS = 1 << 25, 1 << 14
_NEIGHBOR_OPTIONS = "pca", "reference_rows"
_WARM_UP_ROWS = 1000
_FEW_ANOMALIES = 30


def evaluate(
    inputs: Inputs,
    label: str,
    *,
    detectors: str | Sequence[str] | None = None,
    seeds: int = 3,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    anomaly_value: Any = None,
    recall: float = 0.8,
    max_rows: int | str | None = None,
    where: str | None = None,
    device: str = "auto",
    storage_options: dict[str, Any] | None = None,
    progress: Progress | bool = False,
    **options: Any,
) -> Evaluation:
    """Fit and score as `score` would, without the labels, and measure the scores against them.

    Parameters
    ----------
    inputs, where, device, storage_options
        As for `fit`.
    label : str
        The column of labels, which is never a feature. A row whose label is null is scored but not measured.
    detectors : list of str, optional
        By default all six, or with a sweep those that have the swept parameter.
    seeds : int, default=3
        How many seeds to run, from `seed` up.
    sweep : dict, optional
        One parameter, or `contamination`, `pca` or `reference_rows`, and the values to try.
    anomaly_value : value or list of values, optional
        The labels that mark an anomaly. Needless for 1 beside 0, True beside False or -1 beside 1, if it is the rarer.
    recall : float, default=0.8
        The recall at which to give the precision.
    max_rows : int or "all", optional
        A larger table is sampled. By default 262,144, and fewer if there are over 128 features.
    progress : bool, default=False
    params, columns, exclude, contamination, seed, reference_rows, pca
        As for `fit`. Each goes to the detectors that take it.
    """
    if not (isinstance(seeds, Integral) and seeds > 0):
        raise InputError(f"--seeds must be a positive whole number, not {seeds!r}.")
    if not (isinstance(recall, Real) and 0 < recall <= 1):
        raise InputError(f"--recall must be above 0 and at most 1, not {recall!r}.")
    if not (max_rows in (None, "all") or (isinstance(max_rows, Integral) and int(max_rows) > 1)):
        raise InputError(f"--max-rows must be a whole number above 1, or all, not {max_rows!r}.")
    chosen = as_names(detectors or options.pop("detector", None))
    shared = FitOptions(**options)
    plan = _plan(chosen, shared, sweep or {}, device)
    anomalous = anomaly_value if anomaly_value is None or isinstance(anomaly_value, list | tuple) else [anomaly_value]
    with Progress.of(progress) as shown:
        shown.stage("Reading")
        table = _Labelled.read(open_dataset(inputs, storage_options, where), label, anomalous, shared, max_rows)
        shown.columns(table.roles)
        trials = []
        for index, (fitting, setting) in enumerate(plan):
            trials.append(Trial(fitting.detector, setting, []))
            shown.stage(f"Evaluating {fitting.detector} ({index + 1} of {len(plan)})")
            trials[-1].runs.extend(table.runs(fitting, int(seeds), device, float(recall)))
    notes = table.notes + _notes_on_runs(trials, shared, int(seeds))
    anomalies = int(table.is_anomaly.sum())
    return Evaluation(trials, len(table.is_anomaly), anomalies, features_of(table.roles), float(recall), notes)


def _takes(detector: str, name: str) -> bool:
    kind = detector_class(detector)
    return name in kind().get_params() or (name in _NEIGHBOR_OPTIONS and kind.compares_distances)


def _plan(
    chosen: list[str] | None, shared: FitOptions, sweep: Mapping[str, Iterable[Any]], device: str
) -> list[tuple[FitOptions, dict[str, Any]]]:
    """The options of each trial, all checked before any row is read, and its part in the sweep."""
    if len(sweep) > 1:
        raise InputError(f"--sweep takes one parameter at a time, not {' and '.join(sweep)}.")
    lists = {name: values for name, values in sweep.items() if np.iterable(values) and not isinstance(values, str)}
    settings = [{name: _plain(value)} for name, values in lists.items() for value in values]
    settings = list({str(setting): setting for setting in settings}.values())
    if sweep and not settings:
        raise InputError(f"--sweep {next(iter(sweep))} needs a list of at least one value.")
    swept = [detector for detector in DETECTORS if all(_takes(detector, name) for name in sweep)]
    detectors = list(dict.fromkeys(chosen or swept or DETECTORS))
    given = {name: getattr(shared, name) for name in _NEIGHBOR_OPTIONS if getattr(shared, name) is not None}
    for name in (*sweep, *given, *shared.params):
        if not any(_takes(detector, name) for detector in detectors):
            raise InputError(f"{name} is not a parameter of {' or '.join(detectors)}.")
    plan = []
    for detector in detectors:
        params = {name: value for name, value in shared.params.items() if _takes(detector, name)}
        unused: dict[str, Any] = {name: None for name in given if not _takes(detector, name)}
        own = replace(shared, detector=detector, params=params, **unused)
        for setting in settings if sweep and detector in swept else [{}]:
            is_option = setting.keys() & {"contamination", *_NEIGHBOR_OPTIONS}
            fitting = replace(own, **setting) if is_option else replace(own, params=params | setting)
            fitting.new_detector(device)
            plan.append((fitting, setting))
    return plan


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class _Labelled:
    """The rows to measure on, read once."""

    X: np.ndarray
    roles: dict[str, str]
    is_known: np.ndarray
    is_anomaly: np.ndarray  # of the rows whose label is known
    notes: list[str]

    @classmethod
    def read(
        cls, dataset: Dataset, label: str, anomalous: Sequence[Any] | None, options: FitOptions, max_rows: Any
    ) -> "_Labelled":
        label = dataset.match(label, "--label")
        if label.casefold() in (name.casefold() for name in as_names(options.columns) or ()):
            raise InputError(f"--columns names the label {label!r}, which cannot be a feature.")
        roles = replace(options, exclude=[*(as_names(options.exclude) or ()), label]).roles(dataset)
        features = features_of(roles := roles | {label: "the label"})
        size = max_rows or min(REFERENCE_ROWS, max(_FEWEST_ROWS, _MOST_CELLS // len(features)))
        reader = Reader.of(dataset, features, [label])
        X, carried = sample_rows(dataset, reader, None if size == "all" else int(size), options.seed, Executor())
        X, roles = without_empty_columns(X, roles, options, dataset)
        is_known, is_anomaly = read_labels(carried[0], label, anomalous)
        notes = []
        if len(X) == size < dataset.n_rows:
            among = "those that --where keeps" if dataset.where else f"the {dataset.n_rows:,}"
            notes.append(f"The rows are a random sample of {among}; --max-rows changes its size.")
        if unknown := len(X) - len(is_anomaly):
            notes.append(f"Fitted and scored, but not measured: {plural(unknown, 'row')} without a label.")
        if is_anomaly.sum() < _FEW_ANOMALIES:
            notes.append("With so few anomalies, a small difference between detectors means little.")
        for name, values in zip(features_of(roles), X.T, strict=True):
            if _repeats_labels(values[is_known], is_anomaly):
                notes.append(f"The feature {name} repeats the label. If it was made from it, --exclude it.")
        return cls(X, roles, is_known, is_anomaly, notes)

    def runs(self, options: FitOptions, seeds: int, device: str, recall: float) -> list[Run]:
        detector = options.new_detector(device)
        size = options.sample_size(detector, self.X.shape[1])
        is_random = "random_state" in detector.get_params() or (size is not None and size < len(self.X))
        # Loading compiled code would count against whichever detector came first.
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            self._scores(self.X[:_WARM_UP_ROWS], options, size, device)
        runs = []
        for seed in range(options.seed, options.seed + (seeds if is_random else 1)):
            start = time.perf_counter()
            scores, threshold = self._scores(self.X, replace(options, seed=seed), size, device)
            seconds = time.perf_counter() - start
            metrics, curve = measure(self.is_anomaly, scores[self.is_known], threshold, recall)
            runs.append(Run(seed, metrics, seconds, curve))
        return runs

    def _scores(self, X: np.ndarray, options: FitOptions, size: int | None, device: str) -> tuple[np.ndarray, float]:
        """A job's own, so a neighbour detector leaves each row out of its own neighbourhood."""
        model = fit_sample(X[sample_positions(len(X), size, options.seed)], self.roles, options, device, Executor())
        rows = MatrixRows(X)
        return model._compute(rows, "anomaly_score", model.detector.device_for(rows)), model.threshold


def _repeats_labels(values: np.ndarray, is_anomaly: np.ndarray) -> bool:
    anomalous, normal = values[is_anomaly.argmax()], values[is_anomaly.argmin()]
    return bool(anomalous != normal and (values == np.where(is_anomaly, anomalous, normal)).all())


def _notes_on_runs(trials: list[Trial], options: FitOptions, seeds: int) -> list[str]:
    notes = []
    if not any("contamination" in trial.setting for trial in trials):
        notes.append(f"Precision and recall are at the threshold for --contamination {options.contamination}.")
    if any(len(trial.runs) > 1 for trial in trials):
        notes.append(f"± is the standard deviation over {seeds} seeds; a detector that no seed changes ran once.")
    return notes

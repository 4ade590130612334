"""Fitting a table model on a sample of a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Self

import numpy as np

from gpuanom.core.names import as_names
from gpuanom.core.quantiles import weighted_quantile
from gpuanom.detector.base import Detector
from gpuanom.device import CPU
from gpuanom.errors import InputError
from gpuanom.inputs import MatrixRows
from gpuanom.jobs.executors.threads import Executor, open_executor
from gpuanom.jobs.roles import decide_roles, features_of, require_features
from gpuanom.jobs.sample import sample_rows
from gpuanom.model.catalog import detector_class
from gpuanom.model.profile import Profile
from gpuanom.model.table_model import TableModel
from gpuanom.sources.dataset import Dataset, open_dataset
from gpuanom.sources.listing import Inputs
from gpuanom.sources.reading import Reader

REFERENCE_ROWS = 262_144
_MOST_SAMPLE_CELLS, _FEWEST_SAMPLE_ROWS = 1 << 24, 1 << 14
_FLAGGED_IN_SAMPLE = 1000  # enough to place a threshold to 3%
_OWN_OPTIONS = {"contamination": "--contamination", "random_state": "--seed", "device": "--device"}


@dataclass(frozen=True)
class FitOptions:
    """The options that decide a table model; see `fit`."""

    detector: str = "iforest"
    params: Mapping[str, Any] = field(default_factory=dict)
    columns: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    contamination: float | str = 0.01
    seed: int = 0
    reference_rows: int | str | None = None
    pca: int | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        for name in options.keys() - known:
            raise InputError(f"There is no option {name!r}. A model's options are {', '.join(known)}.")
        return cls(**options)

    def new_detector(self, device: str) -> Detector:
        """The unfitted detector. Every option that can be judged without the data is judged here."""
        detector = detector_class(self.detector)(contamination=self.contamination, device=device)
        known = [name for name in detector.get_params() if name not in (*_OWN_OPTIONS, "novelty", "warm_start")]
        for name in self.params.keys() - known:
            hint = f"Use {_OWN_OPTIONS[name]}." if name in _OWN_OPTIONS else f"It takes {', '.join(known)}."
            raise InputError(f"{self.detector} takes no --param {name}. {hint}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise InputError(f"--seed must be a whole number from 0 to {2**32 - 1}, not {self.seed!r}.")
        for option, value in (("--pca", self.pca), ("--reference-rows", self.reference_rows)):
            if value is not None and not detector.compares_distances:
                raise InputError(f"{option} is for lof, kde, glosh and knn; {self.detector} has no use for it.")
            if not (value is None or (option, value) == ("--reference-rows", "all") or _is_count(value)):
                raise InputError(f"{option} must be a positive whole number, not {value!r}.")
        defaults = {"random_state": self.seed, "tail_guard": True, "novelty": True}
        defaults = {name: value for name, value in defaults.items() if name in detector.get_params()}
        detector.set_params(**defaults | dict(self.params)).validate_parameters()
        return detector

    def roles(self, dataset: Dataset) -> dict[str, str]:
        return decide_roles(dataset, as_names(self.columns), as_names(self.exclude) or ())

    def sample_size(self, detector: Detector, n_features: int) -> int | None:
        """None for all rows."""
        if detector.compares_distances:
            return None if self.reference_rows == "all" else int(self.reference_rows or REFERENCE_ROWS)
        for_threshold = 0 if isinstance(self.contamination, str) else int(_FLAGGED_IN_SAMPLE / self.contamination)
        size = min(max(REFERENCE_ROWS, for_threshold), max(_FEWEST_SAMPLE_ROWS, _MOST_SAMPLE_CELLS // n_features))
        a_tree = self.params.get("max_samples", 1)
        return max(size, 4 * a_tree) if _is_count(a_tree) else size


def _is_count(value: Any) -> Any:
    return isinstance(value, Integral) and int(value) > 0


def fit(
    inputs: Inputs,
    *,
    where: str | None = None,
    device: str = "auto",
    client: Any = None,
    cluster: str | None = None,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> TableModel:
    """Fit a table model on a sample of Parquet data.

    Parameters
    ----------
    inputs : path or URL, or a list of them
        Files, folders or globs.
    where : str, optional
        A condition on the rows, such as ``"year = 2023 and fare > 0"``.
    device : {"auto", "cpu", "cuda"}, default="auto"
    client : distributed.Client, optional
        Whose workers do the reading.
    cluster : {"local", "cuda"} or a scheduler's address, optional
        A cluster to start or join for this call. A script that starts one needs a `__main__` guard.
    storage_options : dict, optional
        For fsspec.
    detector : {"iforest", "eif", "lof", "kde", "glosh", "knn"}, default="iforest"
    params : dict, optional
        The detector's own parameters. Forests have ``tail_guard=True`` here.
    columns, exclude : list of str, optional
        Names or globs: the features, in place of the default choice, and columns to leave out.
    contamination : float or "auto", default=0.01
        The share of the sample that the threshold flags.
    seed : int, default=0
    reference_rows : int or "all", default=262144
        The rows that a neighbour detector compares with.
    pca : int, optional
        Give a neighbour detector this many principal components in place of the columns.
    """
    chosen = FitOptions.of(options)
    chosen.new_detector(device)
    dataset = open_dataset(inputs, storage_options, where)
    with open_executor(client, cluster, device) as executor:
        executor.require_access(dataset.row_groups[0].file.location)
        return fit_dataset(dataset, chosen, executor.fitting_device(device), executor)


def fit_dataset(dataset: Dataset, options: FitOptions, device: str, executor: Executor) -> TableModel:
    roles = options.roles(dataset)
    features = features_of(roles)
    size = options.sample_size(options.new_detector(device), len(features))
    sample, _ = sample_rows(dataset, Reader.of(dataset, features), size, options.seed, executor)
    return fit_sample(*without_empty_columns(sample, roles, options, dataset), options, device, executor)


def without_empty_columns(
    sample: np.ndarray, roles: dict[str, str], options: FitOptions, dataset: Dataset
) -> tuple[np.ndarray, dict[str, str]]:
    features, is_empty = features_of(roles), np.isnan(sample).all(axis=0)
    if is_empty.any() and (options.columns is None or is_empty.all()):
        roles |= {name: "holds no values" for name, empty in zip(features, is_empty, strict=True) if empty}
        require_features(roles, dataset)
        sample = np.ascontiguousarray(sample[:, ~is_empty])
    return sample, roles


def fit_sample(
    sample: np.ndarray, roles: dict[str, str], options: FitOptions, device: str, executor: Executor
) -> TableModel:
    """The model of `sample`, whose columns are `features_of(roles)`."""
    detector: Any = options.new_detector(device)
    model = TableModel(features_of(roles), roles, detector, Profile.of(sample), len(sample))
    if (is_blank := np.isnan(sample).all(axis=1)).any():
        sample = sample[~is_blank]
    detector.set_params(contamination="auto")  # the threshold is taken below, from scores as a job gives them
    if detector.compares_distances:
        if len(sample := sample[~np.isinf(sample).any(axis=1)]) < 2:
            raise InputError(
                f"{options.detector} needs two rows without infinities to compare, and the sample has {len(sample)}. "
                "Check --where and --reference-rows."
            )
        standardized = model._standardized(sample, CPU)
        model.components = _principal_components(standardized, options.pca)
        detector.fit(executor.spreading(model._points(standardized, CPU)))
    else:
        detector.fit(sample)
    rows = MatrixRows(sample)
    scores = model._compute(rows, "anomaly_score", detector.device_for(rows))
    if not isinstance(options.contamination, str):
        detector.contamination = options.contamination
        detector.offset_ = -weighted_quantile(scores, 1 - options.contamination)
    model.expected_share = float((scores > model.threshold).mean())
    model.score_range = _score_range(scores, model.threshold)
    return model


def _principal_components(standardized: np.ndarray, count: int | None) -> np.ndarray | None:
    if count is None:
        return None
    if count > standardized.shape[1]:
        raise InputError(f"--pca {count} is more than the {standardized.shape[1]} scored columns.")
    # Clipped, or one wild value would claim a component for itself.
    clipped = np.clip(standardized[:: -(-len(standardized) // REFERENCE_ROWS)], -10, 10)
    clipped -= clipped.mean(axis=0)
    return np.ascontiguousarray(np.linalg.eigh(clipped.T @ clipped)[1][:, ::-1][:, :count])


def _score_range(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Bounds for a histogram that shows the bulk and the threshold, whatever the most extreme scores are."""
    low, high = scores.min(), max(weighted_quantile(scores, 0.99), threshold)
    return np.array([low, high + (0.6 * (high - low) or 1.0)])

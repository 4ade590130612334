"""The options that decide a table model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from gpuanom.detector.base import Detector
from gpuanom.errors import InputError
from gpuanom.model.catalog import detector_class

SAMPLE_ROWS = 262_144
NEIGHBOR_OPTIONS = "pca", "reference_rows"

_MOST_SAMPLE_CELLS, _FEWEST_SAMPLE_ROWS = 1 << 24, 1 << 14
_FLAGGED_IN_SAMPLE = 1000  # enough to place a threshold within 3%
# Detector parameters that the table model sets, and the option that sets each.
_SET_BY_OPTION = {"contamination": "contamination", "random_state": "seed", "device": "device"}


@dataclass(frozen=True)
class FitOptions:
    """See `gpuanom.fit`. Creating this checks every option that can be judged without the data."""

    detector: str = "iforest"
    params: Mapping[str, Any] = field(default_factory=dict)
    columns: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    contamination: float | str = 0.01
    seed: int = 0
    reference_rows: int | str | None = None
    pca: int | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "FitOptions":
        """From a function's arguments, where None stands for the default."""
        return cls(**cls.given(arguments))

    @classmethod
    def given(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments[name] for name in cls.__dataclass_fields__ if arguments.get(name) is not None}

    def __post_init__(self) -> None:
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise InputError(f"`seed` must be a whole number from 0 to {2**32 - 1}, not {self.seed!r}.")
        for name in NEIGHBOR_OPTIONS:
            value = getattr(self, name)
            if value is not None and not takes(self.detector, name):
                raise InputError(f"`{name}` is for lof, kde, glosh and knn; {self.detector} has no use for it.")
            if not (value is None or (name, value) == ("reference_rows", "all") or _is_count(value)):
                raise InputError(f"`{name}` must be a positive whole number, not {value!r}.")
        for name in self.params.keys() - (known := _parameters(self.detector)):
            hint = f"Use `{_SET_BY_OPTION[name]}`." if name in _SET_BY_OPTION else f"It takes {', '.join(known)}."
            raise InputError(f"`params` names {name}, which {self.detector} does not take. {hint}")
        self.new_detector("auto").set_params(contamination=self.contamination).validate_parameters()

    def new_detector(self, device: str) -> Detector:
        detector = detector_class(self.detector)(device=device)
        defaults = {"random_state": self.seed, "tail_guard": True, "novelty": True}
        defaults = {name: value for name, value in defaults.items() if name in detector.get_params()}
        return detector.set_params(**defaults | dict(self.params))

    def sample_size(self, n_features: int) -> int | None:
        """How many rows to fit on; None for all."""
        if takes(self.detector, "reference_rows"):
            return None if self.reference_rows == "all" else int(self.reference_rows or SAMPLE_ROWS)
        for_threshold = 0 if isinstance(self.contamination, str) else int(_FLAGGED_IN_SAMPLE / self.contamination)
        size = min(max(SAMPLE_ROWS, for_threshold), max(_FEWEST_SAMPLE_ROWS, _MOST_SAMPLE_CELLS // n_features))
        rows_per_tree = self.params.get("max_samples", 1)
        return max(size, 4 * rows_per_tree) if _is_count(rows_per_tree) else size


def takes(detector: str, name: str) -> bool:
    """Whether `name` is a parameter of the detector, or a model option that applies to it."""
    if name in NEIGHBOR_OPTIONS:
        return detector_class(detector).compares_distances
    return name == "contamination" or name in _parameters(detector)


def _parameters(detector: str) -> list[str]:
    names = detector_class(detector)().get_params()
    return [name for name in names if name not in (*_SET_BY_OPTION, "novelty", "warm_start")]


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0

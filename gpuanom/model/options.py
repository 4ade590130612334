"""The options that decide a table model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from gpuanom.core.names import as_names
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

    detector: str | Sequence[str] = "iforest"
    params: Mapping[str, Any] = field(default_factory=dict)
    columns: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    by: Sequence[str] | None = None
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
        detectors, share = self.detectors, self.contamination
        if not isinstance(self.params, Mapping):
            raise InputError(f"`params` must be a dictionary, not {self.params!r}.")
        if not detectors:
            raise InputError("`detector` must name at least one detector.")
        if not (share == "auto" or (isinstance(share, Real) and 0 <= float(share) <= 0.5)):
            raise InputError(f"`contamination` must be a share from 0 to 0.5, or auto, not {share!r}.")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise InputError(f"`seed` must be a whole number from 0 to {2**32 - 1}, not {self.seed!r}.")
        for name in NEIGHBOR_OPTIONS:
            value = getattr(self, name)
            if value is not None and not self.takes(name):
                raise InputError(f"`{name}` is for lof, kde, glosh and knn; {self.name} has no use for it.")
            if not (value is None or (name, value) == ("reference_rows", "all") or _is_count(value)):
                raise InputError(f"`{name}` must be a positive whole number, not {value!r}.")
        known = list(dict.fromkeys(name for detector in detectors for name in _parameters(detector)))
        for name in self.params.keys() - known:
            hint = f"Use `{_SET_BY_OPTION[name]}`." if name in _SET_BY_OPTION else f"It takes {', '.join(known)}."
            raise InputError(f"`params` names {name}, which {self.name} does not take. {hint}")
        for detector in detectors:
            self.new_detector(detector, "auto").set_params(**self._params_for(detector)).validate_parameters()

    @property
    def detectors(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for text in as_names(self.detector) or () for name in text.split(",")))

    @property
    def name(self) -> str:
        return ",".join(self.detectors)

    @property
    def reference_size(self) -> int | None:
        """How many rows a neighbour detector compares with; None for all."""
        return None if self.reference_rows == "all" else int(self.reference_rows or SAMPLE_ROWS)

    def takes(self, name: str) -> bool:
        return takes(self.name, name)

    def new_detector(self, name: str, device: str) -> Detector:
        """A forest's own tail guard stays off, because the model has a stage for fences."""
        detector = detector_class(name)(device=device)
        params = {"random_state": self.seed, "novelty": True} | self._params_for(name) | {"tail_guard": False}
        return detector.set_params(**{key: params[key] for key in params.keys() & detector.get_params().keys()})

    def sample_size(self, n_features: int) -> int | None:
        """How many rows to fit on; None for all."""
        sizes = [self.reference_size] if self.takes("reference_rows") else []
        if self.takes("max_samples"):
            share = self.contamination
            for_threshold = 0 if isinstance(share, str) else int(_FLAGGED_IN_SAMPLE / max(share, 1e-9))
            size = min(max(SAMPLE_ROWS, for_threshold), max(_FEWEST_SAMPLE_ROWS, _MOST_SAMPLE_CELLS // n_features))
            rows_per_tree = self.params.get("max_samples", 1)
            sizes.append(max(size, 4 * rows_per_tree) if _is_count(rows_per_tree) else size)
        return None if None in sizes else max(filter(None, sizes))

    def _params_for(self, detector: str) -> dict[str, Any]:
        return {name: value for name, value in self.params.items() if takes(detector, name)}


def takes(detectors: str, name: str) -> bool:
    """Whether `name` is a parameter of one of these comma-separated detectors, or an option that applies to one."""
    if name in NEIGHBOR_OPTIONS:
        return any(detector_class(detector).compares_distances for detector in detectors.split(","))
    return name == "contamination" or any(name in _parameters(detector) for detector in detectors.split(","))


def _parameters(detector: str) -> list[str]:
    names = detector_class(detector)().get_params()
    return [name for name in names if name not in (*_SET_BY_OPTION, "novelty", "warm_start")]


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0

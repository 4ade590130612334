"""Extended Isolation Forest."""

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from gpuanom.errors import InputError
from gpuanom.forest.base import Forest
from gpuanom.forest.scaling import SCALE


class ExtendedIsolationForest(Forest):
    """An isolation forest whose cuts lie at random angles (Hariri, Carrasco Kind and Brunner, 2019).

    It has none of the axis-parallel bands and ghost clusters of `IsolationForest`, whose other parameters
    and attributes it shares.

    Parameters
    ----------
    extension_level : int, optional
        A cut weighs this many columns and one more: 0 is axis-parallel, and the default is all columns.
    scale : {"range", "none"}, default="range"
        "range" divides each weight by its column's range in the node, so that units do not matter.
        "none" is the paper's rule, under which the column with the largest numbers decides.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = Forest._parameter_constraints | {
        "extension_level": [None, Interval(Integral, 0, None, closed="left")],
        "scale": [StrOptions({"range", "none"})],
    }

    extension_level: int | None
    scale: str

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_samples: str | float = "auto",
        contamination: str | float = "auto",
        extension_level: int | None = None,
        scale: str = "range",
        max_features: float = 1.0,
        bootstrap: bool = False,
        max_depth: int | None = None,
        tail_guard: bool = False,
        device: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        warm_start: bool = False,
    ) -> None:
        self._set_parameters(locals())

    def _terms(self, n_columns: int, pool_size: int) -> int:
        level = n_columns - 1 if self.extension_level is None else int(self.extension_level)
        if level >= n_columns:
            raise InputError(f"extension_level={level} must be below the number of columns, n_features={n_columns}.")
        terms = min(level + 1, pool_size)
        return terms if terms > 1 else 0

    def _units(self) -> np.ndarray:
        return 1 / self._scaling[:, SCALE] if self.scale == "none" else np.empty(0)

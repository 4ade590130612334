"""Anomaly detection for very large tables, on GPUs and CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuanom.core.caches import use_writable_caches
from gpuanom.errors import GpuanomError
from gpuanom.version import __version__

if TYPE_CHECKING:
    from gpuanom.evaluation.evaluate import evaluate
    from gpuanom.forest import ExtendedIsolationForest, IsolationForest
    from gpuanom.jobs.fit import fit
    from gpuanom.jobs.score import score
    from gpuanom.model.loading import load
    from gpuanom.model.table_model import TableModel
    from gpuanom.neighbors import GLOSH, KernelDensity, LocalOutlierFactor, NeighborDistance

use_writable_caches()

# Each name is imported on first use, so that `gpuanom --help` and a forest do not wait for everything else.
_MODULES = {
    "ExtendedIsolationForest": "forest",
    "GLOSH": "neighbors",
    "IsolationForest": "forest",
    "KernelDensity": "neighbors",
    "LocalOutlierFactor": "neighbors",
    "NeighborDistance": "neighbors",
    "TableModel": "model.table_model",
    "evaluate": "evaluation.evaluate",
    "fit": "jobs.fit",
    "load": "model.loading",
    "score": "jobs.score",
}

__all__ = [
    "GLOSH",
    "ExtendedIsolationForest",
    "GpuanomError",
    "IsolationForest",
    "KernelDensity",
    "LocalOutlierFactor",
    "NeighborDistance",
    "TableModel",
    "__version__",
    "evaluate",
    "fit",
    "load",
    "score",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gpuanom' has no attribute {name!r}")
    return getattr(import_module(f"gpuanom.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

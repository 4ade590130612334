"""Anomaly detection for very large tables, on GPUs and CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuanom.errors import GpuanomError
from gpuanom.version import __version__

if TYPE_CHECKING:
    from gpuanom.catalog import load
    from gpuanom.forest import ExtendedIsolationForest, IsolationForest
    from gpuanom.jobs.evaluate import evaluate
    from gpuanom.jobs.fit import fit
    from gpuanom.jobs.model import TableModel
    from gpuanom.jobs.score import score
    from gpuanom.neighbors import GLOSH, KernelDensity, LocalOutlierFactor, NeighborDistance

# Imported on first use, so that `gpuanom --help` and a forest do not wait for everything else.
_HOMES = {
    "ExtendedIsolationForest": "forest",
    "GLOSH": "neighbors",
    "IsolationForest": "forest",
    "KernelDensity": "neighbors",
    "LocalOutlierFactor": "neighbors",
    "NeighborDistance": "neighbors",
    "TableModel": "jobs.model",
    "evaluate": "jobs.evaluate",
    "fit": "jobs.fit",
    "load": "catalog",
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
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuanom' has no attribute {name!r}")
    return getattr(import_module(f"gpuanom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""Measuring cases and judging them against their targets."""

import gc
import platform
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gpuanom
from bench.case import Builder, Case, Rival, Scratch, Workload
from gpuanom.evaluation.timing import WrongResult, hardware, measure

Record = dict[str, Any]

_PACKAGES = (
    "numpy numba pyarrow pandas scikit-learn dask distributed dask-cuda coniferest isotree pyod hdbscan fast_hdbscan "
    "torch pykeops cupy-cuda12x cupy-cuda13x nvforest-cu12 nvforest-cu13 cuml-cu12 cuml-cu13"
)


def is_installed(rival: Rival) -> bool:
    return all(map(find_spec, rival.needs))


def describe_run(cases: list[Case]) -> Record:
    versions = {"gpuanom": gpuanom.__version__, "python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "arguments": sys.argv[1:],
        "hardware": hardware(),
        "versions": versions,
        "missing_peers": sorted({rival.name for case in cases for rival in case.rivals if not is_installed(rival)}),
        "planned": [case.workload.id for case in cases],
        "cases": [],
    }


@dataclass
class Runner:
    folder: Path
    repeats: int
    budget_seconds: float
    _measured: dict[tuple[Builder, Workload], Record] = field(default_factory=dict)  # cases share rivals

    def run(self, case: Case) -> Record:
        """A fault is recorded under "error"; rivals are skipped if the case itself has one."""
        start, own = time.perf_counter(), self._measure(case.build, case.workload)
        record: Record = {"id": case.workload.id, **own, "rivals": [], "limits": []}
        if "error" not in own:
            record["rivals"] = [self._against(rival, case, own) for rival in case.rivals]
            for kind, limits in (("at most", case.at_most), ("at least", case.at_least)):
                record["limits"] += [_limit(own[metric], metric, kind, limit) for metric, limit in limits.items()]
        margins = [entry["margin"] for entry in record["rivals"] + record["limits"] if "margin" in entry]
        return record | {"margin": min(margins, default=None), "elapsed_seconds": time.perf_counter() - start}

    def _against(self, rival: Rival, case: Case, own: Record) -> Record:
        record: Record = {
            "name": rival.name,
            "is_peer": bool(rival.needs),
            "target": rival.target,
            "metric": rival.metric,
        }
        if not is_installed(rival):
            return record | {"error": "not installed"}
        record |= self._measure(rival.build or case.build, rival.workload(case.workload))
        if "error" not in record:
            ours, theirs = own[rival.metric], record[rival.metric]
            record["ratio"] = ours / theirs if rival.metric == "rows_per_second" else theirs / ours
            if rival.target:
                record["margin"] = record["ratio"] / rival.target
        return record

    def _measure(self, build: Builder, work: Workload) -> Record:
        if (build, work) not in self._measured:
            try:
                with ExitStack() as resources:
                    if work.device != "cpu":
                        from gpuanom.device.cuda import keeping_allocator

                        resources.enter_context(keeping_allocator())  # so that a peer does not slow later cases
                    run = build(work, Scratch(self.folder, resources))
                    gc.collect()
                    record = measure(run, work.device != "cpu", self.repeats, self.budget_seconds)
            except WrongResult as error:
                record = {"error": f"wrong result: {error}"}
            except Exception as error:
                record = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
            self._measured[build, work] = record
        return self._measured[build, work]


def _limit(value: float, metric: str, kind: str, limit: float) -> Record:
    margin = limit / max(value, 1e-9) if kind == "at most" else value / limit
    return {"metric": metric, "kind": kind, "limit": limit, "value": value, "margin": margin}

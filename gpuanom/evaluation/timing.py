"""Timing a call after checking its answer, and data to time it on. `gpuanom bench` and the benchmark suite share it."""

import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from sklearn.metrics import roc_auc_score

from gpuanom.core.threads import core_count, in_callers_context, parallel_ranges
from gpuanom.device import Gpu, choose_device, to_host
from gpuanom.errors import GpuanomError

PLANTED_EVERY = 100

_CLUSTERS, _CHUNK_ROWS = 20, 200 * PLANTED_EVERY
_LEAST_AUROC, _MOST_RANKED = 0.75, 50_000
_SAMPLING_SECONDS = 0.01


class WrongResult(GpuanomError):
    """A call gave a wrong answer, so its time means nothing."""


@dataclass(frozen=True)
class Run:
    """A call to time."""

    call: Callable[[], Any]
    check: Callable[[Any], Any]  # raises WrongResult
    rows: int
    reset: Callable[[], Any] = lambda: None  # before each call, untimed
    details: Callable[[Any], dict[str, Any]] = lambda result: {}  # more figures, from the last result
    warm_up: bool = True  # False for a long call with nothing to compile: the first one then counts


def measure(run: Run, uses_gpu: bool, repeats: int, budget_seconds: float) -> dict[str, Any]:
    """Check the first call's answer, then time up to `repeats` calls: at least one, and more while the budget lasts."""

    def timed() -> tuple[float, Any]:
        run.reset()
        synchronize()
        start = time.perf_counter()
        result = run.call()
        synchronize()
        return time.perf_counter() - start, result

    synchronize, device_bytes = _gpu_probes() if uses_gpu else (lambda: None, lambda: 0)
    process = psutil.Process()
    with growth(lambda: process.memory_info().rss) as host, growth(device_bytes) as device:
        cold, result = timed()
    run.check(result)
    times = [] if run.warm_up else [cold]
    while not times or (len(times) < repeats and sum(times) + times[-1] <= budget_seconds):
        del result  # or two results would be held at once
        seconds, result = timed()
        times.append(seconds)
    median = statistics.median(times)
    return {
        "rows": run.rows,
        "seconds": median,
        "fastest_seconds": min(times),
        "slowest_seconds": max(times),
        "cold_seconds": cold,
        "repeats": len(times),
        "rows_per_second": run.rows / median,
        "peak_host_bytes": host(),
        "peak_device_bytes": device(),
    } | run.details(result)


def _gpu_probes() -> tuple[Callable[[], None], Callable[[], int]]:
    """A wait for every stream, and a gauge that also sees what other libraries allocate."""
    gpu = choose_device("cuda")
    gpu.release_memory()
    runtime = gpu.xp.cuda.runtime
    return runtime.deviceSynchronize, lambda: -runtime.memGetInfo()[0]


@contextmanager
def growth(gauge: Callable[[], int]) -> Iterator[Callable[[], int]]:
    """Samples `gauge` during the block, and gives a function for the most that it rose."""
    readings, done = [gauge()], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLING_SECONDS):
            readings.append(gauge())

    sampler = threading.Thread(target=in_callers_context(sample))
    sampler.start()
    try:
        yield lambda: max(readings) - readings[0]
    finally:
        done.set()
        sampler.join()
    readings.append(gauge())


def hardware() -> dict[str, Any]:
    """The GPU is None unless one works."""
    info, device = Path("/proc/cpuinfo"), choose_device("auto")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")]
    gpu = device.xp.cuda.runtime.getDeviceProperties(device.xp.cuda.Device().id) if isinstance(device, Gpu) else None
    return {
        "cpu": names[0] if names else platform.machine(),
        "cores": core_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": gpu and gpu["name"].decode(),
        "gpu_memory_bytes": gpu and gpu["totalGlobalMem"],
        "system": platform.platform(),
    }


def describe(machine: dict[str, Any]) -> str:
    return f"{machine['cpu']}, {machine['cores']} cores, {machine['gpu'] or 'no GPU'}"


def clustered_rows(n_rows: int, n_columns: int, seed: int = 0) -> np.ndarray:
    """float32 Gaussian clusters of unequal spread. Every hundredth row is a planted anomaly, drawn uniformly."""
    shape = np.random.default_rng(1)
    centers = shape.uniform(-10, 10, (_CLUSTERS, n_columns)).astype("f4")
    spreads = shape.uniform(0.3, 1.5, (_CLUSTERS, 1)).astype("f4")
    X = np.empty((n_rows, n_columns), "f4")

    def fill(start: int, stop: int) -> None:
        rng, rows = np.random.default_rng([seed, start, 1]), X[start:stop]
        cluster = rng.integers(0, _CLUSTERS, len(rows))
        rng.standard_normal(dtype=np.float32, out=rows)
        rows *= spreads[cluster]
        rows += centers[cluster]
        rows[::PLANTED_EVERY] = rng.uniform(-15, 15, rows[::PLANTED_EVERY].shape)

    parallel_ranges(fill, n_rows, _CHUNK_ROWS)
    return X


def require(condition: Any, fault: str) -> None:
    if not condition:
        raise WrongResult(fault)


def finite_scores(result: Any, count: int) -> np.ndarray:
    """Any kind of array or series as a NumPy vector, which must hold `count` finite numbers."""
    scores = np.asarray(to_host(result)).ravel()
    require(len(scores) == count, f"{len(scores):,} scores for {count:,} rows")
    require(np.isfinite(scores).all(), "some scores are not finite")
    return scores


def require_planted_found(result: Any, count: int, positions: np.ndarray | None = None) -> None:
    """Anomaly scores of `clustered_rows`, at these positions, must rank the planted rows high at both ends."""
    scores = finite_scores(result, count)
    for end in (slice(_MOST_RANKED), slice(-_MOST_RANKED, None)):
        rows = np.array(range(count)[end]) if positions is None else positions[end]
        auroc = roc_auc_score(rows % PLANTED_EVERY == 0, scores[end])
        require(auroc >= _LEAST_AUROC, f"the planted anomalies are found with an AUROC of only {auroc:.2f}")

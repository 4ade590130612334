"""The table of cases, with the targets that the project holds itself to."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from bench import clusters, estimators, jobs
from bench.case import FORESTS, Case, Rival, Workload
from bench.peers import forests, neighbors, pipelines
from gpuanom.model.catalog import DETECTORS

K, M = 1000, 1_000_000
TARGET, QUICK = ("targets",), ("targets", "quick")
# Each device, with the container that holds data where that device is.
PLACES = (("numpy", "cpu"), ("cupy", "cuda"))
CLIFF = 0.7  # a step of one column or neighbour should keep this share of the rate


def work(*fields: Any, dtype: str = "f4", data: str = "", **params: Any) -> Workload:
    return Workload(*fields, dtype=dtype, data=data, params=tuple(params.items()))


def cliff_presets(device: str) -> tuple[str, ...]:
    """Tile sizes and register limits make cliffs likely on a GPU, so there their absence is a target."""
    return TARGET if device == "cuda" else ()


def forest_peers(detector: str, device: str) -> tuple[Rival, ...]:
    if device == "cuda":
        return (forests.NVFOREST,) if detector == "iforest" else ()
    return (forests.CONIFEREST, forests.SKLEARN) if detector == "iforest" else (forests.ISOTREE,)


def forest_targets() -> Iterator[Case]:
    """The targets on the CPU also hold with AVX2 alone; docs/performance.md says how to compile for that."""
    score = estimators.score
    for d in (4, 16, 64):
        presets = QUICK if d == 16 else TARGET
        peers = forests.CONIFEREST.by(8), forests.SKLEARN, forests.ISOTREE, forests.PYOD
        yield Case(work("iforest", "score", "numpy", "cpu", 2 * M, d), score, peers, presets)
        yield Case(work("eif", "score", "numpy", "cpu", 500 * K, d), score, (forests.ISOTREE.by(14),), presets)
        peers = (forests.NVFOREST.by({4: 4, 16: 5, 64: 3.5}[d]),)
        yield Case(work("iforest", "score", "cupy", "cuda", 20 * M, d), score, peers, presets)
        peers = forests.NVFOREST.by(4), forests.PINNED_COPY
        yield Case(work("iforest", "score", "numpy", "cuda", 20 * M, d), score, peers, presets)
        least = {"rows_per_second": 700 * M} if d == 16 else {}
        yield Case(work("eif", "score", "cupy", "cuda", 20 * M, d), score, (), presets, at_least=least)
    flat = Rival("a tenth of the rows", target=0.8, row_share=0.1, metric="seconds")
    for detector, (interface, device) in product(FORESTS, PLACES):
        peers = tuple(replace(peer, most_rows=None) for peer in forest_peers(detector, "cpu") if device == "cpu")
        peers = tuple(peer.by(1) if peer.name == "coniferest" else peer for peer in peers)
        most = {"seconds": 0.01} if detector == "iforest" else {}
        yield Case(work(detector, "fit", interface, device, 2 * M, 16), estimators.fit, (flat, *peers), QUICK, most)


def forest_range() -> Iterator[Case]:
    """Every container, type and size of forest, and the places where a kernel changes."""
    score, tenth = estimators.score, Rival("a tenth of the rows", target=0.8, row_share=0.1)
    for detector, (interface, device) in product(FORESTS, PLACES):
        rows = 4 * M if device == "cuda" else 400 * K if detector == "iforest" else 100 * K
        base, peers = work(detector, "score", interface, device, rows, 16), forest_peers(detector, device)
        yield Case(replace(base, rows=25 * rows), score, (tenth,))
        for container in ("pandas", "arrow"):
            yield Case(replace(base, interface=container), score, peers)
        for dtype in ("f8", "i4", "nulls"):
            yield Case(replace(base, dtype=dtype), score, peers)
        for d in (2, 1000):
            yield Case(replace(base, rows=rows // (1 + d // 50), columns=d), score, peers)
        for d in (17, 33, 65, 129, 257):
            step = Rival(f"{d - 1} columns", target=CLIFF, changes={"columns": d - 1})
            yield Case(replace(base, rows=rows // 2, columns=d), score, (step, *peers), cliff_presets(device))
        for param in (("n_estimators", 1000), ("max_samples", 512), ("max_samples", 4096), ("max_samples", 65_536)):
            yield Case(replace(base, rows=rows // 2, params=(param,)), score, peers)
            yield Case(replace(base, operation="fit", rows=200 * K, params=(param,)), estimators.fit)
    for level in (1, 3):
        for interface, device in PLACES:
            sparse = work("eif", "score", interface, device, M, 16, extension_level=level)
            yield Case(sparse, score, forest_peers("eif", device))


def neighbor_peers(detector: str, operation: str, device: str, d: int, data: str) -> tuple[Rival, ...]:
    if detector == "glosh" and data and (operation, device) != ("fit", "cpu"):
        return ()  # where they find no cluster, the peers give every row the same score
    if device == "cpu":
        has_fast_hdbscan = operation == "fit" and d <= 8 and not data  # it needs an approximate search for wide data
        narrow = {
            "knn": (neighbors.SKLEARN, neighbors.PYOD),
            "lof": (neighbors.SKLEARN.by(3),),
            "kde": (neighbors.SKLEARN.by(20),),
            "glosh": (neighbors.HDBSCAN.by(4), neighbors.FAST_HDBSCAN)[: 1 + has_fast_hdbscan],
        }[detector]
        return narrow if d <= 8 else tuple(peer.by(1) for peer in narrow)
    if detector == "glosh":
        return (neighbors.CUML,) if operation == "fit" else ()
    if detector == "kde":
        return (neighbors.KEOPS.by(2 if data else 10),)
    searches = (neighbors.KEOPS, neighbors.TORCH, neighbors.CUML, neighbors.CUPY_TREE)[: 4 if d <= 8 else 3]
    target = 2 if data or d > 32 else 4 if d > 8 else 15
    # LOF is compared with the bare search, which is most of what it would take these peers.
    return tuple(replace(peer, target=target, changes={"detector": "knn"}) for peer in searches)


def neighbor_rows(detector: str, device: str, d: int, data: str) -> int:
    """Fewer where the work is quadratic."""
    if device == "cuda":
        return 250 * K if d >= 32 and (data or detector == "glosh") else M
    rows = {3: 100 * K, 8: 50 * K}.get(d, 20 * K)
    return rows // 2 if d > 3 and detector in ("kde", "glosh") else rows


def neighbor_targets() -> Iterator[Case]:
    for (interface, device), data, d, operation, detector in product(
        PLACES, ("", "uniform"), (3, 8, 32, 128), ("fit", "score"), ("knn", "lof", "kde", "glosh")
    ):
        own = work(detector, operation, interface, device, neighbor_rows(detector, device, d, data), d, data=data)
        presets = QUICK if (operation, d, data) == ("fit", 3, "") else TARGET
        peers = neighbor_peers(detector, operation, device, d, data)
        yield Case(own, getattr(estimators, operation), peers, presets)
    yield Case(work("glosh", "fit", "numpy", "cuda", 10 * M, 3), estimators.fit, (), TARGET, {"seconds": 5})


def neighbor_range() -> Iterator[Case]:
    tenth = Rival("a tenth of the rows", target=0.5, row_share=0.1)
    for interface, device in PLACES:
        rows = M if device == "cuda" else 100 * K
        for detector in ("knn", "lof", "glosh"):
            yield Case(work(detector, "fit", interface, device, 5 * rows, 3), estimators.fit, (tenth,))
        base = work("knn", "fit", interface, device, rows, 3)
        for k in (33, 65, 257):
            step = Rival(f"k = {k - 1}", target=CLIFF, changes={"params": (("n_neighbors", k - 1),)})
            yield Case(replace(base, params=(("n_neighbors", k),)), estimators.fit, (step,), cliff_presets(device))
        for d in (5, 9, 17, 33, 65, 129):
            step = Rival(f"{d - 1} columns", target=CLIFF, changes={"columns": d - 1})
            yield Case(replace(base, rows=rows // 4, columns=d), estimators.fit, (step,), cliff_presets(device))
        for changes in ({"dtype": "f8"}, {"rows": rows // 10, "columns": 1000}):
            own = replace(base, detector="lof", **changes)
            yield Case(own, estimators.fit, neighbor_peers("lof", "fit", device, max(own.columns, 3), ""))


def every_detector() -> Iterator[Case]:
    places = [Rival(f'device="{device}"', target=0.8, changes={"device": device}) for device in ("cpu", "cuda")]
    for detector in DETECTORS:
        for interface, device in PLACES:
            yield Case(work(detector, "explain", interface, device, 100 * K, 8), estimators.explain, (), TARGET)
        for operation in ("save", "load"):
            yield Case(work(detector, operation, "numpy", "cpu", 100 * K, 3), estimators.model_file)
        peer = {"iforest": forests.SKLEARN, "eif": forests.ISOTREE}.get(detector, neighbors.SKLEARN)
        if detector != "glosh":
            one_row = work(detector, "score", "numpy", "cpu", 1, 8)
            presets = QUICK if detector == "iforest" else ()
            yield Case(one_row, estimators.score, (peer.by(5 if peer.name == "scikit-learn" else 1),), presets)
    for detector, rows in product(("iforest", "lof"), (1, 100, K, 10 * K, 100 * K, M)):
        yield Case(work(detector, "score", "numpy", "auto", rows, 4), estimators.score, tuple(places), TARGET)


def job_rivals(device: str) -> tuple[Rival, ...]:
    switched_off = Rival("scoring switched off", jobs.without_scoring, 0.85, changes={"device": "cpu"})
    if device == "cuda":
        return pipelines.NVFOREST.by(3), switched_off, pipelines.DECODE
    in_memory = {"interface": "numpy", "data": "", "params": ()}
    estimator = Rival("the estimator in memory", estimators.score, 0.85, changes=in_memory, most_rows=4 * M)
    return pipelines.SKLEARN.by(5), estimator, switched_off.by(None), pipelines.DECODE


def table_jobs() -> Iterator[Case]:
    for device, rows in (("cpu", 8 * M), ("cuda", 128 * M)):
        base, rivals = work("iforest", "score", "parquet", device, rows, 16), job_rivals(device)
        yield Case(base, jobs.score, rivals, QUICK)
        yield Case(replace(base, operation="fit"), jobs.fit, (), TARGET)
        for changes in (
            {"data": "one-file"},
            {"data": "one-group", "rows": min(rows, 16 * M)},
            {"data": "small-files", "rows": 10 * M},
            {"dtype": "f8"},
            {"dtype": "nulls"},
            {"data": "of-500", "columns": 10, "rows": rows // 2, "params": (("top", 0),)},
            {"data": "of-500", "columns": 10, "rows": rows // 2},
        ):
            yield Case(replace(base, **changes), jobs.score, rivals, TARGET)
        yield Case(replace(base, rows=1000 * M), jobs.score, (pipelines.DECODE,))
        yield Case(replace(base, detector="eif"), jobs.score)
        for detector in ("knn", "kde"):
            yield Case(replace(base, detector=detector, rows=rows // 8, columns=4), jobs.score)
    planning = work("iforest", "plan", "parquet", "cpu", 100 * M, 16, data="small-files")
    yield Case(planning, jobs.plan, (), TARGET, {"peak_host_bytes": 1e9})


def typical_tables() -> Iterator[Case]:
    base = work("iforest", "score", "parquet", "cpu", 8 * M, 16, dtype="prices")
    yield Case(base, jobs.score, (pipelines.SKLEARN.by(5), pipelines.DECODE), TARGET)
    for dtype, (write, share) in product(("f4", "prices", "mixed"), (("all", 0.55), ("flagged", 0.8))):
        own = replace(base, operation="feed", dtype=dtype, params=(("write", write),))
        yield Case(own, jobs.without_scoring, (pipelines.DECODE.by(share),), TARGET)
    numbers = Rival("numbers in place of the categories", target=1, changes={"dtype": "f4"})
    yield Case(replace(base, dtype="categories"), jobs.score, (numbers,), TARGET)
    by_device = replace(base, dtype="fleet-100k", params=(("by", "device"),))
    as_category = Rival("without by", target=0.7, changes={"params": (("columns", "default"),)})
    unread = Rival("without by, and the key unread", target=0.7, changes={"params": ()})
    yield Case(by_device, jobs.score, (as_category, unread), TARGET)
    whole = replace(by_device, operation="fit-and-score", dtype="fleet-10k", rows=2 * M, columns=4)
    yield Case(whole, jobs.fit_and_score, (pipelines.GROUPBY.by(100),), TARGET)
    shapes = (2 * M, 10, ""), (200 * K, 10, ""), (K, 16, ""), (300 * K, 10, "small-files"), (10 * K, 500, "")
    for rows, columns, data in shapes:
        text = work("iforest", "fit-and-score", "csv", "cpu", rows, columns, data=data)
        yield Case(text, jobs.fit_and_score, (pipelines.READ_CSV,), TARGET)
    yield Case(work("iforest", "serve", "dict", "cpu", 1, 16), jobs.serve, (), TARGET, {"seconds": 2e-4})


def commands() -> Iterator[Case]:
    no_report = Rival("--no-report", target=None, changes={"params": (("report", False),)})
    flat = Rival("a tenth of the rows", target=1 / 1.2, row_share=0.1, metric="peak_host_bytes")
    for device, rows, cluster in (("cpu", 8 * M, "local"), ("cuda", 128 * M, "cuda")):
        small = work("iforest", "score", "command", device, 50 * K, 16)
        warm, first = ({"seconds": 1.1}, {"seconds": 7}) if device == "cpu" else ({"seconds": 3}, {})
        yield Case(small, jobs.command, (no_report,), QUICK, warm | {"stage.report": 2})
        yield Case(replace(small, params=(("cache", "empty"),)), jobs.command, (), TARGET if first else (), first)
        yield Case(replace(small, rows=rows), jobs.command)
        yield Case(replace(small, rows=rows, params=(("cluster", cluster),)), jobs.command)
    memory, most = work("iforest", "memory", "command", "cpu", 100 * M, 16, cores=2), {"peak_host_bytes": 1.5e9}
    yield Case(memory, jobs.command, (flat,), TARGET, most)
    yield Case(replace(memory, rows=30 * M, data="one-group"), jobs.command, (), TARGET, most)
    yield Case(replace(memory, device="cuda", params=()), jobs.command, (flat,))


def dask() -> Iterator[Case]:
    local = Rival("the local executor", jobs.score, 0.9, changes={"interface": "parquet"})
    for device, rows in (("cpu", 8 * M), ("cuda", 128 * M)):
        base = work("iforest", "score", "cluster", device, rows, 16)
        yield Case(base, clusters.job, (local,), TARGET)
        yield Case(replace(base, rows=100 * K, data="tiny-folders"), clusters.job, (local.by(None),), TARGET)
        peers = (clusters.MAP_BLOCKS.by(5),) if device == "cpu" else ()
        for interface, presets in (("dask-array", QUICK), ("dask-frame", TARGET)):
            own = replace(base, interface=interface, rows=min(rows, 20 * M))
            yield Case(own, clusters.score, peers, presets)
            yield Case(replace(own, operation="fit"), clusters.fit)
    one = Rival("one one-core worker", target=1.8, changes={"params": (("pinned", 1),)})
    yield Case(work("iforest", "score", "cluster", "cpu", 16 * M, 16, pinned=2), clusters.job, (one,), TARGET)


def real_data(folder: Path) -> Iterator[Case]:
    for file, device in product(sorted(folder.resolve().glob("*.parquet")), ("cpu", "cuda")):
        footer = pq.read_metadata(file)
        own = work("iforest", "score", "parquet", device, footer.num_rows, footer.num_columns, dtype="", data=str(file))
        peer = pipelines.NVFOREST if device == "cuda" else pipelines.SKLEARN
        yield Case(own, jobs.score, tuple(replace(rival, most_rows=None) for rival in (peer, pipelines.DECODE)), QUICK)


def all_cases(data_folder: Path | None = None) -> list[Case]:
    groups = (
        forest_targets,
        forest_range,
        every_detector,
        table_jobs,
        typical_tables,
        commands,
        dask,
        neighbor_targets,
        neighbor_range,
    )
    return [case for group in groups for case in group()] + (list(real_data(data_folder)) if data_folder else [])

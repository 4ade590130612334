"""Running a fit's tasks where a Dask frame's partitions are."""

from collections.abc import Callable, Sequence
from functools import partial

from dask import compute, delayed

from gpuanom.core.threads import thread_limit
from gpuanom.jobs.executors.threads import Executor
from gpuanom.sources.dask_frames import DaskFrameSource, with_partitions
from gpuanom.sources.source import Piece

_TASKS_AT_ONCE = 256  # The client holds this many results.


class PartitionExecutor(Executor):
    """Each item must be a list of pieces, or of tuples that start with one."""

    def __init__(self, source: DaskFrameSource) -> None:
        self._source = source

    def run[S, T, R](
        self,
        task: Callable[[S, T], R],
        shared: S,
        items: Sequence[T],
        on_result: Callable[[int, R], None],
        on_rows: Callable[[int, int], None] = lambda index, rows: None,
    ) -> None:
        for start in range(0, len(items), _TASKS_AT_ONCE):
            # The arguments are bound first, because Dask would take dataclasses apart to search them for collections.
            tasks = [
                delayed(_Bound(partial(task, shared, item)))(self._partitions_of(item))
                for item in items[start : start + _TASKS_AT_ONCE]
            ]
            for index, result in enumerate(compute(*tasks), start):
                on_result(index, result)

    def _partitions_of(self, item: object) -> dict[int, object]:
        assert isinstance(item, list)
        pieces = (own if isinstance(own, Piece) else own[0] for own in item)
        return {index: self._source.partitions[index] for piece in pieces for index in piece.groups}


class _Bound:
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __call__(self, partitions: dict[int, object]) -> object:
        with thread_limit(1):  # Dask runs one task on each core.
            return with_partitions(partitions, self._function)

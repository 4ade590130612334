"""The pass over a whole table that samples every group for `by`."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpuanom.core.sampling import keys
from gpuanom.core.threads import prefetched, thread_count
from gpuanom.device import CPU
from gpuanom.errors import InputError
from gpuanom.jobs.columns import Sample
from gpuanom.jobs.executors.threads import Executor, heartbeat
from gpuanom.model.columns import Columns
from gpuanom.model.fields import columns_of
from gpuanom.model.group_keys import GroupKey, nested_keys
from gpuanom.model.group_sample import GroupSample, require_few_groups
from gpuanom.model.spellings import spellings_in
from gpuanom.sources.dask_frames import DaskFrameSource
from gpuanom.sources.dataset import Dataset, Piece, joined
from gpuanom.sources.reading import Reader

_PRIORITIES = 103  # a sequence of the seed that nothing else uses
# Each task holds a sample of every group that it meets and sends it to the client, so tasks are few and long.
_FEWEST_TASKS, _TASK_ROWS, _PIECE_ROWS = 4, 1 << 27, 1 << 21


@dataclass(frozen=True)
class _Pass:
    reader: Reader
    columns: Columns
    group_keys: tuple[GroupKey, ...]
    file_starts: np.ndarray  # the number in the table of each file's first row
    seed: np.uint64


def sample_groups(dataset: Dataset, sample: Sample, seed: int, executor: Executor) -> GroupSample | None:
    """None without `by`. The result does not depend on how the work is divided."""
    group_keys, numbers = sample.group_keys, sample.columns.numbers
    if not group_keys:
        return None
    if not numbers:
        raise InputError("`by` measures numbers against their group's, but no number column is scored.")
    _require_repeated_keys(dataset, sample)
    names = columns_of([*numbers, *(key.field for key in group_keys)])
    file_rows = np.array([rows or 0 for rows in dataset.file_rows])
    starts, key = np.cumsum(file_rows) - file_rows, keys(seed, _PRIORITIES, 0, 1)[0]
    work = _Pass(Reader.of(dataset, names), sample.columns, group_keys, starts, key)
    count = min(len(dataset.row_groups), max(_FEWEST_TASKS, dataset.n_rows // _TASK_ROWS))
    if isinstance(dataset.source, DaskFrameSource):  # a task holds all of its partitions at once
        count = len(dataset.row_groups)
    edges = [len(dataset.row_groups) * index // count for index in range(count + 1)]
    tasks = [list(joined(dataset.row_groups[start:stop], _PIECE_ROWS)) for start, stop in pairwise(edges)]
    merged = GroupSample(group_keys, len(numbers))
    executor.run(_sample_pieces, work, tasks, lambda index, own: merged.merge(own))
    return merged


def _sample_pieces(work: _Pass, pieces: list[Piece]) -> GroupSample:
    groups, batches = GroupSample(work.group_keys, len(work.columns.numbers)), work.reader.batches(pieces)
    types = work.columns.fitted_types(work.group_keys)
    spelled = [own for own in spellings_in(work.columns.schema) if own.label in (key.field for key in work.group_keys)]
    for batch in prefetched(batches) if thread_count() > 1 else batches:
        heartbeat(0)
        if len(batch.positions):
            chunk = types.applied(work.reader.chunk(batch))
            for spellings in spelled:
                spellings.require_kept(chunk)
            row_numbers = work.file_starts[batch.piece.file_index] + batch.ordinals
            groups.add(chunk, work.columns.number_matrix([chunk], CPU), row_numbers, work.seed)
    return groups


def _require_repeated_keys(dataset: Dataset, sample: Sample) -> None:
    """Refuse keys that make far too many groups now, from the uniform sample, instead of after a long pass."""
    by_chunk = [nested_keys([key.values(chunk) for key in sample.group_keys])[1:] for chunk in sample.chunks]
    for depth, parts in enumerate(zip(*by_chunk, strict=True), 1):
        counts = np.unique(np.concatenate(parts), return_counts=True)[1]
        rows, once, twice = int(counts.sum()), int((counts == 1).sum()), int((counts == 2).sum())
        # Chao's lower bound on the number of groups, from those that a sample of this share saw once and twice.
        share = min(rows / dataset.n_rows, 1)
        estimate = len(counts) + once**2 * (1 - share) / max(2 * twice * (1 - share) + once * share, 1e-9)
        require_few_groups(estimate / 1.2, len(sample.columns.numbers), sample.group_keys[:depth])
        if (
            depth == 1
            and estimate > 0.8 * (dataset.n_rows if dataset.where is None else rows / share)
            and once > rows / 2
        ):
            name = sample.group_keys[0].name
            raise InputError(f"`by` names {name}, which is different in nearly every row, so it makes no groups.")

"""Reading takes bounded memory and linear time, and notices a file that changes."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuanom.core.storage import Location
from gpuanom.errors import InputError
from gpuanom.sources import parquet, reading
from gpuanom.sources.dataset import joined, open_dataset
from gpuanom.sources.reading import Reader, gathered
from tests.jobs.lakes import trips, write
from tests.sources.reading import batches

TEXTS = pa.DictionaryArray.from_arrays(np.arange(3000, dtype="i4") % 5, [letter * 2000 for letter in "abcde"])
PLAIN = TEXTS.cast(pa.string())
LONG_VALUES = {
    "dictionary pages": (PLAIN, {}),
    "plain pages": (PLAIN, {"use_dictionary": False}),
    "delta pages": (PLAIN.sort(), {"use_dictionary": False, "column_encoding": {"v": "DELTA_BYTE_ARRAY"}}),
    "categorical": (TEXTS, {}),
    "in a list": (pa.ListArray.from_arrays(np.arange(3001, dtype="i4"), PLAIN), {}),
    "long lists": (pa.FixedSizeListArray.from_arrays(np.zeros(3000 * 250), 250), {}),
}


@pytest.mark.parametrize("case", LONG_VALUES)
@pytest.mark.parametrize("role", ["features", "carried"])
def test_long_values_come_in_small_batches(case, role, tmp_path, monkeypatch):
    for module in (parquet, reading):
        monkeypatch.setattr(module, "BATCH_BYTES", 600_000)  # a tenth of the column
    values, options = LONG_VALUES[case]
    read = batches(write(tmp_path, [pa.table({"v": values})], **options), **{role: ["v"]})
    assert max(sum(getattr(batch, role)[0].nbytes for batch in run) for run in gathered(read, 1 << 17)) < 1_300_000
    assert np.concatenate([batch.positions for batch in read]).tolist() == list(range(3000))
    assert [value for batch in read for value in getattr(batch, role)[0].to_pylist()] == values.to_pylist()


def test_distinct_long_texts_in_small_row_groups_are_not_one_dictionary(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 100_000)
    table = pa.table({"v": [f"{row:1000}" for row in range(1000)]})
    dataset = open_dataset(write(tmp_path, [table], row_group_size=50))
    before, held = pa.total_allocated_bytes(), []
    for _ in Reader.of(dataset, ["v"]).batches(joined(dataset.row_groups, 1000)):
        held.append(pa.total_allocated_bytes() - before)
    assert max(held) < table.nbytes * 0.8


def test_short_text_comes_in_large_batches(tmp_path):
    write(tmp_path, [trips(10_000)])
    assert len(batches(tmp_path, carried=["driver"])) == 2 and len(batches(tmp_path, ["driver", "fare"])) == 1


def test_a_file_system_that_writes_times_in_two_ways(tmp_path):
    folder = Location.of(f"memory:/{tmp_path}")
    (folder / "a").write((write(tmp_path, [trips()]) / "part-0.parquet").read_bytes())
    assert len(batches(str(folder), ["fare"])[0].positions) == 900


def test_streaming_changes_nothing(tmp_path, monkeypatch):
    whole = batches(write(tmp_path, [trips(3000)], data_page_size=500), ["fare", "driver"])
    monkeypatch.setattr(parquet, "_MOST_BYTES_AT_ONCE", 1)
    assert [batch.features for batch in batches(tmp_path, ["fare", "driver"])] == [batch.features for batch in whole]


def test_a_worker_parses_a_footer_once_for_all_row_groups(tmp_path, monkeypatch):
    dataset = open_dataset(write(tmp_path, [trips(100)], row_group_size=2))
    reader = pickle.loads(pickle.dumps(Reader.of(dataset, ["fare", "driver"])))
    footers, real = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *a, **k: footers.append(k["metadata"]) or real(*a, **k))
    assert sum(len(batch.positions) for piece in dataset.row_groups for batch in reader.batches([piece])) == 100
    assert sum(footer is None for footer in footers) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.write_bytes(b""), "changed"),
        (lambda path: pq.write_table(trips(600_000, seed=1), path, use_dictionary=False), "changed"),
        (lambda path: path.unlink(), "was removed"),
    ],
    ids=["emptied", "rewritten", "removed"],
)
@pytest.mark.parametrize("batches_read", [0, 1])
def test_a_file_that_changes_is_named(change, message, batches_read, tmp_path):
    dataset = open_dataset(write(tmp_path, [trips(600_000)], use_dictionary=False))
    unread = Reader.of(dataset, ["fare", "distance"]).batches(dataset.row_groups)
    for _ in range(batches_read):
        next(unread)
    change(tmp_path / "part-0.parquet")
    with pytest.raises(InputError, match=f"part-0.parquet {message} while the job was running"):
        next(unread)

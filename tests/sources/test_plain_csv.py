"""Arrow's reading of a file of plain numbers equals DuckDB's, and takes no file on which they could differ."""

import gzip
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuanom.errors import InputError
from gpuanom.sources import csv_file, csv_memory, csv_plain
from gpuanom.sources.csv_reader import CsvReader, CsvReaders
from gpuanom.sources.dataset import open_dataset
from gpuanom.sources.reading import Reader
from tests.sources.test_csv import saved

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

NAMES = ["a", "b", "A", '"c d"', "größe (kg)", "x.1", "t", "true", "e5", "", "NA", "inf", "7", " e", "column1", 'f"']
PLAIN = ["0", "1", "-0", "17", "20240131", "1.234", "-0.5", "12.05", "1e5", "2.5E-07", "999999999999999999", ""]
ODD = ["007", "+3", ".5", "5.", "NA", "nan", " 1", '"1"', "2024-01-31", "1e999", "9" * 19, "9" * 20, "-", "1,2", "\n"]


def outcome(path):
    """What a job would see of the file."""
    try:
        dataset = open_dataset(path)
        reader = Reader.of(dataset, list(dataset.columns))
        tables = [pa.table(reader.chunk(batch)) for batch in reader.batches(dataset.row_groups)]
    except InputError as error:
        return str(error)
    file = dataset.row_groups[0].file
    facts = {name: (own.doubt, own.n_blank, own.holds_codes, own.is_clean) for name, own in file.columns.items()}
    return pa.concat_tables(tables).to_pydict(), file.schema, file.options, file.n_rows, file.n_empty, facts


def through_duckdb(path):
    with patch.object(csv_file, "plain_columns", return_value=None):
        return outcome(path)


@st.composite
def files(draw):
    names = draw(
        st.lists(st.sampled_from(NAMES[: draw(st.sampled_from([9, None]))]), min_size=1, max_size=3, unique=True)
    )
    cells = st.sampled_from(PLAIN + draw(st.lists(st.sampled_from(ODD), max_size=1)))
    rows = draw(st.lists(st.lists(cells, min_size=len(names), max_size=len(names)), min_size=1, max_size=4))
    end = draw(st.sampled_from(["\n", "\r\n"]))
    lines = end.join(map(",".join, [names, *rows]))
    return draw(st.sampled_from(["", "\ufeff"])) + lines + draw(st.sampled_from([end, "", end * 2]))


@settings(max_examples=60)
@given(files(), st.sampled_from([1000, 30, 12]))
def test_both_readers_agree(tmp_path_factory, content, block_bytes):
    path = saved(tmp_path_factory.mktemp("plain"), content)
    with patch.multiple(csv_plain, _HEAD_BYTES=block_bytes, _BLOCK_BYTES=block_bytes):
        assert outcome(path) == through_duckdb(path)


def numbers(rng, last_row=""):
    values = zip(rng.normal(size=20_000).tolist(), rng.integers(0, 5, 20_000), strict=True)
    return "load,count\n" + "".join(f"{load},{count or ''}\n" for load, count in values) + last_row


@pytest.mark.parametrize(("name", "pack"), [("a.csv", bytes), ("a.csv.gz", gzip.compress)])
def test_plain_numbers_are_never_sniffed_even_if_they_cannot_be_kept(rng, tmp_path, monkeypatch, name, pack):
    path = saved(tmp_path, pack(numbers(rng).encode()), name)
    expected = through_duckdb(path)
    assert np.array_equal(expected[1].types, [pa.float64(), pa.int64()])
    monkeypatch.delattr(CsvReader, "dialect")
    assert outcome(path) == expected
    monkeypatch.setattr(csv_memory, "MOST_KEPT_BYTES", 0)
    assert outcome(path) == expected


@pytest.mark.parametrize("last_row", ["1,2.5", "1,oops", "1", "1,2,3", ",", "1,007"])
def test_the_last_row_of_a_long_file_counts_as_much_as_the_first(rng, tmp_path, last_row):
    path = saved(tmp_path, numbers(rng, last_row))
    assert outcome(path) == through_duckdb(path)


def kept_columns(path):
    kept = csv_memory.KeptNumbers()
    file = open_dataset(path).row_groups[0].file
    return list(kept.of(csv_file.CsvFile.scan(file, CsvReaders(), kept)))


def test_blanks_count_against_the_room_for_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_memory, "MOST_KEPT_BYTES", 3_000_000)
    assert kept_columns(saved(tmp_path, "a,b,c\n" + "1,,\n" * 200_000 + "1,2,3\n")) == ["a"]


def test_a_late_marker_leaves_the_room_to_duckdb_s_pass(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_memory, "MOST_KEPT_BYTES", 400_000)
    assert kept_columns(saved(tmp_path, numbers(rng, "NA,1\n"))) == ["load", "count"]

"""A CSV file gives the scores of the same rows in Parquet, or a message with the column and the line."""

import bz2
import datetime
import gzip
import lzma

import numpy as np
import pyarrow as pa
import pytest

import gpuanom
from gpuanom.errors import InputError
from gpuanom.jobs import score, unit
from gpuanom.sources import csv_memory, csv_reader, reading
from gpuanom.sources.dataset import open_dataset
from gpuanom.sources.reading import Reader
from tests.jobs.lakes import FAST, changed, job, scores_in, thirds, trips, write
from tests.sources.reading import batches, column

TABLE = trips(300)
TABLE = changed(TABLE, fare=pa.array(TABLE["fare"].to_numpy(), mask=np.arange(300) % 50 == 7))
TABLE = changed(TABLE, distance=pa.array(TABLE["distance"].to_numpy() * 5))


def text(table=TABLE, delimiter=",", missing="", number=str):
    def cell(value):
        return missing if value is None else value if isinstance(value, str) else number(value)

    rows = [table.column_names, *(row.values() for row in table.to_pylist())]
    return "".join(delimiter.join(map(cell, row)) + "\n" for row in rows)


def saved(folder, content, name="a.csv"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def with_line(line, at=100):
    lines = text().splitlines(keepends=True)
    return "".join([*lines[: at - 1], line + "\n", *lines[at - 1 :]])


COMPRESSED = {
    "a.csv.gz": gzip.compress(text().encode()),
    "a.csv.bz2": bz2.compress(text().encode()),
    "a.csv.xz": lzma.compress(text().encode()),
    "a.csv.zst": pa.compress(text().encode(), "zstd", asbytes=True),
}
FORMS = COMPRESSED | {
    "it's [a]*.CSV": text(),
    "tabs.tsv": text(delimiter="\t"),
    "windows.csv": "\ufeff" + text(delimiter=";").replace("\n", "\r\n"),
    "spaced.csv": text(delimiter=", "),
    "pandas.csv": text(missing="<NA>"),
    "na.csv": text(missing="NA"),
    "empty rows.csv": with_line("\n,,,") + ",,,\n\n",
    "title.csv": "Trips in May\n\n" + text(),
    "padded title.csv": "Trips in May,,,\n,,,\n" + text(),
    "decimal commas.csv": text(delimiter=";", number=lambda value: str(value).replace(".", ",")),
    "thousands.csv": text(number='"{:,}"'.format),
    "german.csv": text(delimiter=";", number=lambda value: f"{value:,}".translate({44: ".", 46: ","})),
}


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("name", FORMS)
def test_every_form_holds_the_same_values(tmp_path, name):
    read = batches(saved(tmp_path, FORMS[name], name), carried=TABLE.column_names)
    assert pa.Table.from_batches(pa.record_batch(own.carried, TABLE.column_names) for own in read) == TABLE


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("options", [{"where": "seats > 2"}, {"by": "driver"}])
def test_files_score_as_parquet_does_and_resume(tmp_path, monkeypatch, options):
    monkeypatch.setattr(unit, "FEWEST_UNIT_ROWS", 1)
    for index, part in enumerate(thirds(TABLE)):
        saved(tmp_path / "in", text(part).replace("\n", "\n,,,\n", 2), f"k={index}/a.csv")
    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(score, "top_rows", lambda *_: 1 / 0)
        job(tmp_path / "in", tmp_path / "got", **options)
    result = gpuanom.score(tmp_path / "in", tmp_path / "got", **FAST | options)
    expected = job(write(tmp_path / "clean", [TABLE]), tmp_path / "expected", **options)
    assert result.manifest["units"] == {"all": 3, "resumed": 3}
    assert scores_in(tmp_path / "got")["anomaly_score"] == expected["anomaly_score"]


def test_source_row_counts_rows_as_pandas_does(tmp_path):
    with pytest.warns(UserWarning, match=r"Skipped 1 row with no values in .*a\.csv\."):
        (batch,) = batches(saved(tmp_path, 'a,b\n1,"x\ny"\n\n2,z\n,\n3,z\n'), carried=["a"])
    assert batch.positions.tolist() == [0, 1, 3]


VALUES = [
    (["01234", "12345"], ["01234", "12345"]),
    (["NA", "ZA"], ["NA", "ZA"]),
    (["'tis", "so", "dogs'"], ["'tis", "so", "dogs'"]),
    (["#1", "b", "c"], ["#1", "b", "c"]),
    (["1_2", "3_4"], ["1_2", "3_4"]),
    (["123456789012345678901", "1"], ["123456789012345678901", "1"]),
    (["9007199254740993", "NA"], [9007199254740993, None]),
    (["TRUE", "false"], [True, False]),
    (["13/02/2024", "01/02/2024"], [datetime.date(2024, 2, 13), datetime.date(2024, 2, 1)]),
    (["03/02/2024", "01/02/2024"], ["03/02/2024", "01/02/2024"]),
    (["+5", "-9223372036854775808", " 7 "], [5, -(2**63), 7]),
    (["+5", "9223372036854775808"], [5.0, 2.0**63]),
    (["0x10", "0x11"], ["0x10", "0x11"]),
    (["7"] * 30 + ["07"], [7] * 31),
    (
        ["2024-01-01"] * 30_000 + ["2024-01-01 02:00:00+02:00"],
        [datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)] * 30_001,
    ),
    (["1"] * 30_000 + ["1.5"], [1] * 30_000 + [1.5]),
    ([""] * 30_000 + ["1.5"], [None] * 30_000 + [1.5]),
]


@pytest.mark.parametrize(("cells", "expected"), VALUES, ids=range(len(VALUES)))
def test_values_keep_their_meaning(tmp_path, cells, expected):
    assert column(saved(tmp_path, "v,n\n" + "".join(f"{cell},1\n" for cell in cells)), "v") == expected


WORDS = "".join(f"error {at} x,1\n" for at in range(3000))
REFUSED = [
    (with_line("1,12..5,2,bo"), r"line 100: the column 'fare' .* '12\.\.5', which is not a number"),
    ("a,b\n" + "1.5,2\n" * 30_000 + "2.5,oops\n", "line 30002: the column 'b' .* 'oops'"),
    ("a;b\n" + "1,234;2\n5,678;3\n" * 9, "line 2: the column 'a' .* decimals or thousands"),
    ("a;b\n" + "1.234;2,5\n678;3\n" * 9, "line 2: the column 'a' .* decimals or thousands"),
    ("a,b\n" + "$5.10,2\n$7.25,3\n" * 9, r"line 2: the column 'a' .* '\$5.10'"),
    (with_line("1,2"), "line 100: the row has fewer values"),
    (with_line("1,2,3,bo,5"), "line 100: the row has more values"),
    ("Trips\n" + text() + "End of report\n", r"line \d+: the row has fewer values"),
    ("a\n1,5\n2,5\n3,25\n", "line 2: the rows from here on have 2 values"),
    (with_line("1,2,3,Zoë").encode("latin-1"), "line 100: the text is not UTF-8"),
    ("a,b\n", "no rows"),
    ("a,b\n" + "".join(f"{at}.5,1\n" for at in range(30)) + "ERR,2\n" * 200, "line 32: the column 'a' .* 'ERR'"),
    ("a;b\n" + "950;2\n2.730;3\n" * 9, "line 3: the column 'a' .* decimals or thousands"),
    (text(delimiter="\t").encode("utf-16"), "is UTF-16 text"),
    ("0,1\n" + "1.5,2\n" * 9, "line 1: this looks like a row"),
    ("a,b\n" + "5 kg,2\n6.5 kg,3\n" * 9, "line 2: the column 'a' .* '5 kg'"),
    ("a,b\n1,1\n+-3,2\n2,2\n", "the column 'a' holds numbers, and also '\\+-3'"),
    (
        "a,b\n" + "".join(f"{'unknown' if at % 5 < 3 else at},1\n" for at in range(20_000)) + WORDS,
        "line 2: the column 'a' .* 'unknown'",
    ),
    ("a,b\n1.5,1\n NA ,2\nx,3\n2,2\n", "line 4: the column 'a' .* 'x'"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_is_unclear_is_refused_before_anything_is_written(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        job(saved(tmp_path, content), tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("mostly", ["numbers", "words"])
def test_different_numbers_and_words_are_compared_however_often_they_repeat(tmp_path, monkeypatch, rng, mostly):
    monkeypatch.setattr(csv_reader, "_MOST_BATCH_ROWS", 5000)
    numbers, words = [f"{at}.5" for at in range(12_000)], [f"w{at}" for at in range(12_000)]
    cells = numbers + words[:3000] * 30 if mostly == "numbers" else words + numbers[:3000] * 10 + ["other"] * 40_000
    dataset = open_dataset(saved(tmp_path, "a,b\n" + "".join(f"{cell},1\n" for cell in rng.permutation(cells))))
    assert bool(dataset.row_groups[0].layout.doubts) == (mostly == "numbers")


def test_an_unclear_column_stops_only_the_jobs_that_need_its_numbers(tmp_path):
    path = saved(tmp_path, with_line("1,oops,2,bo"))
    assert "fare" not in gpuanom.fit(path, exclude="fare").features
    assert gpuanom.fit(path, categorical="fare").roles["fare"] == "scored as a category"
    with pytest.raises(InputError, match="line 100"):
        job(path, tmp_path / "out", model=gpuanom.fit(write(tmp_path / "clean", [TABLE])))
    with pytest.raises(InputError, match="line 100"):
        open_dataset(path, where="fare > 3")


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_truncated_archive_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="is damaged"):
        open_dataset(saved(tmp_path, COMPRESSED[name][:-9], name))


def test_a_column_that_the_model_holds_as_text_is_read_as_text(tmp_path):
    seen = {"error": ["none"], "version": ["1.1", "2.0"], "store": ["007", "12"], "ok": ["True", "False"]}
    seen["at"] = ["2024-03-01 10:00:00+09:00"]
    fitted = pa.table({"fare": TABLE["fare"]} | {name: np.resize([*own, "x"], 300) for name, own in seen.items()})
    batch = pa.table({"fare": TABLE["fare"]} | {name: np.resize(own, 300) for name, own in seen.items()})
    model = gpuanom.fit(fitted, categorical=list(seen))
    gpuanom.score(saved(tmp_path, text(batch)), tmp_path / "out", model=model, keep="all", report=False)
    scores = scores_in(tmp_path / "out")
    assert scores.select(list(seen)).to_pydict() == batch.select(list(seen)).to_pydict()
    np.testing.assert_allclose(scores["anomaly_score"], model.anomaly_score(batch), rtol=1e-6)


def test_a_column_that_another_file_holds_as_text_is_read_as_text(tmp_path):
    for index, cells in enumerate([["none"], ["1.10", "2.0"], ["True"], ["beta"]]):
        saved(tmp_path, "v,n\n" + "".join(f"{cell},1\n" for cell in cells), f"{index}.csv")
    assert column(tmp_path, "v") == ["none", "1.10", "2.0", "True", "beta"]
    saved(tmp_path, "v,n\n007,1\n", "codes/a.csv")
    saved(tmp_path, "v,n\n" + "".join(f"{code},1\n" for code in range(100, 130)), "codes/b.csv")
    assert column(tmp_path / "codes", "v")[:2] == ["007", "100"]


def test_a_file_of_errors_does_not_turn_the_numbers_of_other_files_into_text(tmp_path):
    saved(tmp_path, text())
    saved(tmp_path, text(changed(TABLE, fare=pa.array(["ERR"] * 300))), "b.csv")
    with pytest.raises(InputError, match=r"b\.csv.*'fare'.*'ERR'"):
        gpuanom.fit(tmp_path)


@pytest.mark.parametrize("cell", ["03/04/2024", "03/24/2024 10:00:00", "4 March 2024"])
def test_where_does_not_compare_dates_as_text(tmp_path, cell):
    path = saved(tmp_path, f"day,n\n{cell},1\n{cell},2\n")
    for where in ("day < '2024-03-05'", "day = '2024-03-04'", "day >= '12/01/2023'"):
        with pytest.raises(InputError, match=f"the column 'day' .* '{cell}'"):
            open_dataset(path, where=where)
    assert column(path, "n", where=f"day = '{cell}'") == [1, 2]


TEXTS = [
    ('n,v\n1,""\n2,\n3,u\n', ["", None, "u"]),
    ('n,v\n1,"NA"\nNA,NA\n3,""\n,\n4,"u"\n', ["NA", None, "", "u"]),
    ("n,v\n1,\nNA,NA\n3,u\n", [None, None, "u"]),
    ('"n","v"\n"1",""\n"2","u"\n', [None, "u"]),
    ('"n","v"\n1,""\n"","u"\n', [None, "u"]),
    ('m, n, v\n1, 1, u\n2, NA, NA\n3, 3, \n4, 4, "a, b"\n', ["u", None, None, "a, b"]),
    ("m,n,v\n1,1, u\n2,2, w\n", [" u", " w"]),
    ("v\n1\nNA\n\n2\n", [1, None, 2]),
    ("v;n\n2.730;0.5\n950;1.25\n", [2.73, 950]),
]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(("content", "expected"), TEXTS, ids=range(len(TEXTS)))
def test_the_other_columns_show_what_quotes_spaces_and_points_mean(tmp_path, content, expected):
    assert column(saved(tmp_path, content), "v") == expected


def test_times_keep_the_offset_that_they_all_have(tmp_path):
    saved(tmp_path, "ts,n\n2024-03-01 23:00:00+09:00,1\n2024-03-02 01:00:00+09:00,2\n,3\n")
    assert open_dataset(tmp_path).columns["ts"].type.tz == "+09:00"
    assert column(tmp_path, "n", where="ts < '2024-03-02'") == [1]
    saved(tmp_path, "ts,n\n2024-03-01 23:00:00-05:00,4\n", "b.csv")
    assert open_dataset(tmp_path).columns["ts"].type.tz == "UTC"
    assert column(tmp_path, "n", where="ts < '2024-03-02'") == [1, 2]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("seed", range(25))
def test_what_a_column_holds_does_not_depend_on_where_batches_end(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    kinds = [["1", "-20"], ["2.5", "1e3"], ["007", "012"], ["NA", ""], [" 4"], ["x", "$5"], ['"1,5"'], ["true"]]
    runs = [[rng.choice(kinds[at], rng.integers(1, 9)) for at in rng.integers(len(kinds), size=2)] for _ in "ab"]
    rows = zip(*(np.resize(np.concatenate(own), 16) for own in runs), strict=True)
    path = saved(tmp_path, "a,b,n\n" + "".join(f"{a},{b},1\n" for a, b in rows))

    def found():
        columns = open_dataset(path).row_groups[0].file.columns
        return [(own.type, own._replace(reading=None, non_iso_text=None)) for own in columns.values()]

    whole = found()
    monkeypatch.setattr(csv_reader, "_MOST_BATCH_ROWS", 3)
    assert found() == whole


@pytest.mark.parametrize("seed", range(6))
def test_kept_numbers_give_the_batches_that_parsing_again_does(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    kinds = [["1.5", "-2e3", "inf"], ["7", "-0", "+3"], ["1", str(2**53 + 1)], ["1", " 2 "], ["a", "b"], ["1", "1,5"]]
    gaps = [[], [""], ["NA", ""], ['""', "-"]]
    cells = [rng.choice(own + gaps[rng.integers(4)] * bool(at), 5000) for at, own in enumerate(kinds)]
    cells[1][:2500] = ""
    path = saved(tmp_path, "a|b|c|d|e|f\n" + "".join("|".join(row) + "\n" for row in zip(*cells, strict=True)))
    monkeypatch.setattr(csv_reader, "_MOST_BATCH_ROWS", 1000)
    monkeypatch.setattr(reading, "MOST_BATCH_ROWS", 1100)

    def read(most_bytes, names):
        monkeypatch.setattr(csv_memory, "MOST_KEPT_BYTES", most_bytes)
        return [(own.positions.tolist(), own.features) for own in batches(path, names)]

    for names in ("ab", "fedcba"):
        assert read(1 << 20, list(names)) == read(100_000, list(names)) == read(0, list(names))


@pytest.mark.parametrize(("most_bytes", "parses"), [(1 << 20, False), (1000, True)])
def test_numbers_are_parsed_again_only_if_they_did_not_fit(tmp_path, monkeypatch, most_bytes, parses):
    monkeypatch.setattr(csv_memory, "MOST_KEPT_BYTES", most_bytes)
    dataset, opened = open_dataset(saved(tmp_path, text())), []
    original = csv_reader.CsvReaders.open
    monkeypatch.setattr(csv_reader.CsvReaders, "open", lambda *given: opened.append(given) or original(*given))
    (batch,) = Reader.of(dataset, ["fare"]).batches(dataset.row_groups)
    assert batch.features[0].to_pylist() == TABLE["fare"].to_pylist() and bool(opened) == parses


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("last", ["NA", "4"])
def test_a_blank_line_is_no_row_in_a_file_of_one_column(tmp_path, last):
    (batch,) = batches(saved(tmp_path, f'v\n1.5\n\n2\n""\n3\n{last}\n'), ["v"])
    assert batch.positions.tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("most_bytes", [0, 1 << 20])
@pytest.mark.parametrize("city", ["Oslo", '"Oslo"'])
def test_a_delimiter_may_end_each_row(tmp_path, monkeypatch, most_bytes, city):
    monkeypatch.setattr(csv_memory, "MOST_KEPT_BYTES", most_bytes)
    path = saved(tmp_path, "city,v\n" + f"{city},1.5,\n" * 30 + f"{city},NA,\n")
    assert (column(path, "city"), column(path, "v")) == (["Oslo"] * 31, [1.5] * 30 + [None])


def test_a_blank_line_at_the_start_of_a_block_is_read_or_named(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1 << 15)
    rows = "".join(f"{10_000 + row},b\n\n" for row in range(5000))
    for padding in range(9):
        try:
            outcome = column(saved(tmp_path, f"v,s{'s' * padding}\n{rows}"), "v")
        except InputError as error:
            outcome = str(error)
        assert outcome == list(range(10_000, 15_000)) or "blank lines between its rows" in outcome


@pytest.mark.parametrize("line", ['"Oslo,1.5', 'Oslo,"1.5'])
@pytest.mark.parametrize("at", [5, 3000, 30_000, 49_999])
@pytest.mark.parametrize("other", ["2.5", "NA"])
def test_an_unclosed_quote_stops_the_job(tmp_path, line, at, other):
    lines = ["city,v", *["Oslo,2.5", f"Oslo,{other}"] * 25_000]
    lines[at + 1] = line
    with pytest.raises(InputError, match=f"line {at + 2}: a quoted value does not end|delimiters, quotes or line"):
        open_dataset(saved(tmp_path, "\n".join(lines) + "\n"))


@pytest.mark.parametrize("header", ["price", '"price, in euros"'])
def test_quoted_delimiters_do_not_split_a_single_column(tmp_path, header):
    path = saved(tmp_path, f"{header}\n" + '"1,5"\n"2,25"\n' * 20)
    assert column(path, header.strip('"')) == [1.5, 2.25] * 20


def test_a_backslash_outside_quotes_is_no_escape(tmp_path):
    path = saved(tmp_path, "name,v\n" + '"a\\"b",1\nc:\\x,NA\n' * 20)
    assert column(path, "name") == ['a"b', "c:\\x"] * 20


def test_a_file_that_is_left_half_read_does_not_affect_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BATCH_ROWS", 100_000)
    for name, start in ("a", 0), ("b", 300_000):
        saved(tmp_path, "v,n\n" + "".join(f"{start + at},1\n" for at in range(300_000)), f"{name}.csv")
    dataset = open_dataset(tmp_path)
    reader = Reader.of(dataset, [], ["v"])
    assert len(next(reader.batches(dataset.row_groups[:1])).positions) < 300_000
    values = pa.chunked_array(batch.carried[0] for batch in reader.batches(dataset.row_groups[::-1]))
    np.testing.assert_array_equal(values, np.roll(np.arange(600_000), 300_000))

"""top.csv and report.html, whatever the table holds."""

import csv
import io
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom.findings.charts import place_charts
from gpuanom.findings.places import FileCounts, Places
from gpuanom.findings.spreadsheet import write_csv
from gpuanom.jobs import score as scoring
from tests.data import SHARED, needs_real_data
from tests.findings.helpers import Page, job, readings, write

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=a>',
    "=cmd()",
    "@SUM(A1)",
    "a\nb",
    "\x1b[2J\x00",
    "{{7*7}}",
]


def parsed(data):
    return list(csv.reader(io.StringIO(data.decode(), newline="")))


def as_csv(columns):
    sink = io.BytesIO()
    write_csv(pa.table(columns), sink)
    return parsed(sink.getvalue())


def test_formulas_stay_text_and_numbers_stay_numbers():
    texts = ["=1+1", "+1", "-2+3", "@x", "  =1", "\tx", "\uff1d1"]
    columns = {"=text": texts, "bytes": [text.encode() for text in texts], "float": [-1.5] * 7}
    columns |= {"decimal": [Decimal("-2.50")] * 7, "wait": pa.array([-1500] * 7, pa.duration("ms"))}
    header, *rows = as_csv(columns)
    assert header == ["'=text", "bytes", "float", "decimal", "wait"]
    assert rows == [[f"'{text}", f"'{text}", "-1.5", "-2.50", "-1.5"] for text in texts]


@given(st.lists(st.text(st.sampled_from("=+-@ \t\r\n\",'\x00aé")), min_size=1))
def test_no_cell_starts_a_formula_and_none_is_lost(texts):
    _, *rows = as_csv({"text": texts, "at": range(len(texts))})
    for (cell, _), text in zip(rows, texts, strict=True):
        assert not cell.lstrip().startswith(tuple("=+-@"))
        assert text.replace("\x00", "\\x00") in (cell, cell.removeprefix("'"))


@pytest.mark.parametrize(
    ("values", "cell"),
    [
        (pa.array([[1, None], None]), "[1, null]"),
        (pa.array([{"a": b"\xff", "b": "é"}, None]), '{"a": "0xff", "b": "é"}'),
        (pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())), '[["k", 1]]'),
        (pa.array([b"\xff\x00", None]), "0xff00"),
        (pa.array([b"\xff", None]).view(pa.string()), "0xff"),
        (pa.array([0, None], pa.timestamp("ns", "Asia/Tokyo")), "1970-01-01 09:00:00+0900"),
        (pa.array([1, None], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
        (pa.array([5, None], pa.timestamp("s", "Mars/Olympus")), "5"),
        (pa.array([[2**62], None], pa.list_(pa.timestamp("s"))), "(see top.parquet)"),
        (pa.array([uuid.UUID(int=255).bytes, None], pa.uuid()), str(uuid.UUID(int=255))),
        (pa.array([1.5, None]).cast(pa.float16()), "1.5"),
        (pa.nulls(2), ""),
    ],
)
def test_every_type_has_a_cell(values, cell):
    assert as_csv({"at": [0, 1], "value": values})[1:] == [["0", cell], ["1", ""]]


def test_hostile_names_and_values_stay_text(tmp_path, rng):
    for key in ("<b onclick=a>", "=x"):
        columns = {name: rng.normal(size=700) for name in HOSTILE} | {"note": HOSTILE * 100}
        for at, name in enumerate(HOSTILE):
            columns[name][at] = 1000
        write(tmp_path / "in" / f"<i>={key}" / "<u>.parquet", columns)
    result = job(tmp_path, where="note != '<iframe>'")
    page = Page(result).check()
    for text in ("<script>alert(1)</script> = 1000", "a\\nb = 1000", "\\x1b[2J\\x00", "{{7*7}}", "<u>", "<iframe>"):
        assert text in page.text
    assert "\x1b" not in page.source
    rows = parsed((result.folder / "top.csv").read())
    assert len(rows) == 201 and {len(row) for row in rows} == {result.top.num_columns}
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "@"))]
    assert set(HOSTILE) <= set(result.top.column_names) & set(result.top["note"].to_pylist())


def test_the_page_has_every_part(tmp_path, rng):
    for day in (1, 2, 10):
        write(tmp_path / "in" / f"day={day}" / "a.parquet", readings(rng, 1000) | {"user_id": rng.random(1000)})
    result = job(tmp_path)
    text = Page(result).check().text
    for part in (
        f"{result.flagged} of 3,000 rows flagged",
        f"threshold {result.model.threshold:.4g}",
        "Share flagged, by day",
        " 1 2 10 ",
        "of flagged rows in this bin",
        "user_id double not scored: named like an identifier",
        result.top["reasons"][0].as_py().partition(" (")[0],
    ):
        assert part in text
    assert result.top.column_names[:6] == ["rank", "anomaly_score", "is_anomaly", "reasons", "pattern", "hint"]


def test_no_report(tmp_path, rng):
    job(tmp_path, readings(rng), report=False)
    assert (tmp_path / "out" / "top.csv").exists() and not (tmp_path / "out" / "report.html").exists()


@pytest.mark.parametrize("detector", ["iforest", "lof", "kde"])
@pytest.mark.filterwarnings("ignore:.*using all of them")
def test_all_equal_rows(tmp_path, detector):
    result = job(tmp_path, {"a": np.ones(300), "b": np.zeros(300)}, detector=detector)
    assert set(result.top["reasons"].to_pylist()) == {"no column stands out"}
    assert "0 of 300 rows flagged" in Page(result).check().text


@pytest.mark.parametrize("detector", ["iforest", "knn"])
@pytest.mark.parametrize("scale", [1e-300, 1e307])
def test_extreme_scales_and_infinite_scores(tmp_path, rng, scale, detector):
    values = rng.normal(size=500) * scale
    values[:20] = np.inf
    result = job(tmp_path, {"a": values, "b": rng.normal(size=500)}, detector=detector)
    assert "infinite a 20 rows" in Page(result).check().text


def test_no_top_rows(tmp_path, rng):
    result = job(tmp_path, readings(rng), top=0)
    assert parsed((result.folder / "top.csv").read()) == [result.top.column_names]
    assert "No top rows were kept" in Page(result).check().text


def test_the_page_counts_only_the_files_that_where_keeps(tmp_path, rng):
    for day in range(3):
        write(tmp_path / "in" / f"day={day}" / "data.parquet", readings(rng, 500))
    text = Page(job(tmp_path, where="day = 1")).check().text
    assert "in 1 file, where" in text and "nothing to compare" in text and "Partitions" not in text


def test_the_page_stays_small(tmp_path, rng):
    wide = Page(job(tmp_path, {f"x{at}": rng.normal(size=300) for at in range(1000)})).check()
    long = Page(job(tmp_path, readings(rng, 30_000), top=100_000, contamination=0.5)).check()
    assert "x999" in wide.text and len(wide.source) < 600_000 and len(long.source) < 200_000


def test_charts_of_very_many_files_keep_the_bad_one(rng):
    names = [f"day={at // 100}/{at}.parquet" for at in range(100_000)]
    rows, flagged = np.full(len(names), 100), rng.binomial(100, 0.01, len(names))
    flagged[54_321] = 60
    charts = place_charts(Places(FileCounts(names, rows, flagged, 0 * rows), 0))
    assert [len(chart.bars) for chart in charts] == [60, 60]
    assert [bar.tip for bar in charts[-1].bars if bar.style == "flagged"] == [f"{names[54_321]}: 60% over 100 rows"]


def test_a_resumed_job_writes_the_same_files_to_a_url(tmp_path, rng, monkeypatch):
    for day in range(4):
        write(tmp_path / "in" / f"day={day}" / "a.parquet", readings(rng, 1000))
    unbroken, url, score_unit = job(tmp_path), f"memory://{tmp_path.name}/out", scoring.score_unit
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scoring, "score_unit", lambda work, unit: score_unit(work, unit) if unit.index < 3 else 1 / 0)
        gpuanom.score(tmp_path / "in", url, device="cpu")
    resumed = gpuanom.score(tmp_path / "in", url, device="cpu")
    assert resumed.manifest["units"]["resumed"]
    for name in ("top.parquet", "top.csv", "report.html"):
        assert (resumed.folder / name).read() == (unbroken.folder / name).read()


@needs_real_data
@pytest.mark.parametrize(
    "name", ["alltypes_plain", "nullable.impala", "datapage_v2.snappy", "byte_stream_split_extended.gzip"]
)
def test_files_of_other_writers(tmp_path, name):
    result = gpuanom.score(
        SHARED / "parquet-testing" / f"{name}.parquet", tmp_path, columns=["id"] if "impala" in name else None
    )
    assert len(parsed((result.folder / "top.csv").read())) == len(result.top) + 1
    Page(result).check()

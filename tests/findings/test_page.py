"""What the report says about each kind of table and model."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpuanom
from tests.findings.helpers import Page, job, readings, write

RELEASED = Path(__file__).parents[1] / "released" / "v1"


def test_the_verdict_is_at_the_top_for_a_saved_model_only(tmp_path, rng):
    first = job(tmp_path, readings(rng))
    assert "that the model was fitted on." not in Page(first).text
    assert "No check found a change" in Page(job(tmp_path, readings(rng), model=first.model)).text
    columns = readings(rng)
    columns["volts"] += 100
    result = job(tmp_path, columns, model=first.model)
    assert f"volts : {result.checks[0]['message']}" in Page(result).check().text.partition("Higher is stranger")[0]


def test_identical_rows_take_one_line_and_rows_that_only_tie_do_not(tmp_path, rng):
    columns = readings(rng) | {"order_id": np.arange(4000) * 7}
    for name in readings(rng, 1):
        columns[name][:12] = 5000
    columns["temp"][20:23] = np.inf
    result = job(tmp_path, columns)
    page = Page(result).check()
    assert "12 identical rows; the first: order_id = 0 row 0" in page.text and "3 identical" not in page.text
    assert [name for name in page.values("id") if name.startswith("rank-")][:5] == [
        f"rank-{n}" for n in (1, 2, 3, 4, 16)
    ]
    assert len(result.top) == 200


def test_categories_struct_fields_and_group_keys_are_listed(tmp_path, rng):
    count = 3000
    amounts, kinds = rng.normal(50, 5, count), np.array(["card", "card", "cash"] * 1000, object)
    amounts[3], kinds[4], kinds[5] = 900, "gift", None
    columns = {"pay": pa.StructArray.from_arrays([pa.array(amounts), pa.array(kinds)], ["amount", "kind"])}
    columns |= {"shop": rng.integers(0, 4, count), "ts": pa.array(np.arange(count) * 600, pa.timestamp("s"))}
    page = Page(job(tmp_path, columns, by=["shop", "weekday(ts)"])).check()
    for part in (
        "using 4 of 4 columns",
        "shop int64 a group key",
        "a group key: weekday(ts)",
        "pay.amount double scored ",
        "pay.kind string scored as a category 3 values; the commonest is in 67% of rows 0.033% when fitted",
        "pay.kind = gift 0.033% of rows",
        "pay.kind is missing",
        "1 in 1,000 score 3 or more",
    ):
        assert part in page.text
    assert '<td class="cited">900</td>' in page.source and "--" not in page.text


def test_a_table_of_text_alone(tmp_path):
    model = gpuanom.fit(write(tmp_path / "old.parquet", {"state": ["on", "off"] * 500}))
    result = job(tmp_path, {"state": ["onn"] + ["on", "off"] * 500}, model=model)
    assert result.top["reasons"][0].as_py() == "state = onn (never seen)"
    assert "by category rarity, using 1 of 1 column " in Page(result).check().text


def test_an_embedding_is_one_column_and_several_detectors_are_named(tmp_path, rng):
    vectors = rng.normal(size=(600, 12))
    vectors[7, 5] = 80
    page = Page(job(tmp_path, {"vector": list(vectors)}, detector=["iforest", "knn"])).check()
    assert "scored as 12 numbers" in page.text and "vector[5] = 80" in page.text
    assert "by IsolationForest and " in page.text and "using 1 of 1 column " in page.text


@pytest.mark.parametrize("detector", ["iforest", "lof"])
def test_a_version_1_model_is_not_said_to_have_the_new_scale(tmp_path, detector):
    model = RELEASED / ("job/model.safetensors" if detector == "iforest" else "lof.safetensors")
    text = Page(gpuanom.score(RELEASED / "rows.parquet", tmp_path, model=model)).check().text
    assert "its detector's own scale" in text and "powers of ten" not in text

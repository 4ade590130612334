"""Categories, numbers stored as text, nested columns, and which columns are scored."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom.errors import InputError
from gpuanom.model import columns as model_columns
from gpuanom.model.keys import KeyIndex, keys_of
from tests.jobs.lakes import job, write
from tests.model.helpers import fitted, gaussian, ranks

CATEGORY, DATE, LABEL = "scored as a category", "a date or time", "labels the batch or file"


def test_roles(tmp_path, rng):
    def any_of(*values):
        return rng.choice(values, 400)

    table = {
        "paid": (any_of(1, 2, 3), "scored"),
        "RatecodeID": (any_of(1.0, 2.0, 99.0), CATEGORY),
        "user_id": (rng.integers(0, 200, 400), "named like an identifier"),
        "invoiceNumber": (rng.integers(0, 200, 400), "named like an identifier"),
        "orderid": (rng.integers(0, 200, 400), "named like an identifier"),
        "reynolds_number": (rng.integers(0, 200, 400), "scored"),
        "total_order_num": (rng.integers(0, 200, 400), "scored"),
        "dutch": (any_of("15 januari 2024", "16 januari 2024"), DATE),
        "signed": (any_of("+0000012345", "-0000000012", "+1000000000"), "scored as a number"),
        "sku": (any_of("MARKET12", "DECOR20"), CATEGORY),
        "mobile": (any_of("+14155550123", "+14155550199"), CATEGORY),
        "cost": ([f"${at}.10" for at in range(400)], "amounts written as text; store them as numbers"),
        "n": (np.arange(400) + 7, "counts the rows"),
        "Year": (any_of(2022, 2023), "part of a date"),
        "day": (rng.random(400), "scored"),
        "when": (pd.date_range("2020", periods=400), DATE),
        "void": (pa.nulls(400, pa.float64()), "holds no values"),
        "state": (any_of("on", "off"), CATEGORY),
        "enum": (pa.array(any_of("a", "b")).dictionary_encode(), CATEGORY),
        "zip": (any_of("01234", "98765"), CATEGORY),
        "price": (any_of("1.5", " 2", "NA", "3e2"), "scored as a number"),
        "name": ([f"n{at}" for at in range(400)], "nearly unique text"),
        "essay": (any_of("a" * 500, "b" * 500), "long text"),
        "iso": (any_of("2023-01-05", "2023-01-06T10:00:00Z"), DATE),
        "local": (any_of("5/1/2023", "05.01.2023 10:00", "5 Jan 2023", "Jan 5, 2023"), DATE),
        "period": (any_of("2023-01", "2023-02"), DATE),
        "batch_id": (any_of("first", "second"), LABEL),
        "feed": (["north"] * 200 + ["south"] * 200, LABEL),
        "embedding": (rng.random((400, 3)).tolist(), "a list of numbers, scored only if chosen"),
        "tags": ([["a"]] * 400, "nested"),
    }
    whole = pa.table({name: values for name, (values, _) in table.items()})
    model = gpuanom.fit(write(tmp_path, [whole[:200], whole[200:]], ["k=1/a", "k=1/b"]))
    assert model.roles == {name: role for name, (_, role) in table.items()} | {"k": "a partition key"}
    chosen = gpuanom.fit(tmp_path, columns=["k", "when", "n", "*_id", "name"], categorical="paid", exclude="batch*")
    assert chosen.features == ["k", "n", "user_id", "when", "name", "paid"]


def test_rare_and_unseen_categories(tmp_path, rng, device):
    states = np.array(["on"] * 6000 + ["off"] * 3979 + ["idle"] * 20 + ["stuck"])
    frame = pd.DataFrame({"state": rng.permutation(states), "zone": rng.choice(list("abc"), 10_000)})
    model = fitted(tmp_path, frame, device=device)
    assert model.detector is None and (model.predict(frame) == -1).sum() == 21
    rows = model.score_rows([{"state": state, "zone": "a"} for state in ("on", "off", "idle", "stuck", "onn", None)])
    scores = [row["anomaly_score"] for row in rows]
    assert scores[0] == scores[1] < scores[2] < scores[3] < scores[4]
    assert [row["reasons"] for row in rows[2:]] == [
        ["state = idle (0.2% of rows)"],
        ["state = stuck (0.01% of rows)"],
        ["state = onn (never seen)"],
        ["state is missing (never missing when fitted)"],
    ]
    result = gpuanom.score(tmp_path / "fitted.parquet", tmp_path / "out", device=device)
    assert result.flagged == 21 and result.top["reasons"][0].as_py() == "state = stuck (0.01% of rows)"


def test_equally_common_categories_add_no_noise(tmp_path, rng):
    frame = gaussian(rng, 5000)
    noisy = frame.assign(shop=np.char.add("s", rng.integers(0, 50, 5000).astype(str)))
    assert fitted(tmp_path, noisy).anomaly_score(noisy).equals(fitted(tmp_path, frame).anomaly_score(frame))


def test_a_long_tail_of_categories_does_not_flood_the_next_batch(tmp_path, rng):
    def batch():
        return gaussian(rng, 20_000).assign(page=np.char.add("p", rng.zipf(1.5, 20_000).astype(str)))

    assert (fitted(tmp_path, batch()).predict(batch()) == -1).mean() < 0.02


def test_levels_past_the_limit_count_as_unseen(tmp_path, monkeypatch):
    monkeypatch.setattr(model_columns, "MOST_LEVELS", 2)
    model = fitted(tmp_path, {"kind": ["a"] * 500 + ["b"] * 490 + ["c"] * 5})
    assert model.score_rows([{"kind": "c"}]) == [
        model.score_rows([{"kind": "d"}])[0] | {"reasons": ["kind = c (never seen)"]}
    ]


def test_a_category_is_the_same_in_any_type(tmp_path, rng):
    codes = rng.choice([1, 2, 30, 99], 1000, p=[0.5, 0.3, 0.19, 0.01])
    model = fitted(tmp_path, {"code": codes}, categorical="code")
    expected, texts = model.anomaly_score(pd.DataFrame({"code": codes})).tolist(), codes.astype(str)
    for frame in (
        pd.DataFrame({"code": codes.astype("f4")}),
        pd.DataFrame({"code": pd.Categorical(texts)}),
        pa.table({"code": pa.array(texts, pa.string_view())}),
        pl.DataFrame({"code": pl.Series(texts, dtype=pl.Enum(["99", "30", "2", "1"]))}),
    ):
        assert np.asarray(model.anomaly_score(frame)).tolist() == expected


@given(st.lists(st.none() | st.text(max_size=4) | st.integers(-(2**63), 2**63 - 1).map(str)), st.integers(0, 3))
def test_texts_share_a_key_only_if_they_are_equal(texts, start):
    array, texts = pa.array(texts, pa.string())[start:], texts[start:]
    numbers, _ = KeyIndex().add(keys_of(array))
    assert numbers.tolist() == [list(dict.fromkeys(texts)).index(text) for text in texts]
    np.testing.assert_array_equal(keys_of(array.dictionary_encode()), keys_of(array))


def test_numbers_stored_as_text_score_as_numbers(tmp_path, rng):
    frame = gaussian(rng, 1000).round(2)
    frame.loc[5, "x0"] = np.nan
    expected = fitted(tmp_path, frame).anomaly_score(frame)
    as_text = frame.assign(x0=frame["x0"].map(str).replace("nan", "N/A"))
    model = fitted(tmp_path, as_text)
    assert model.anomaly_score(as_text).equals(expected) and model.anomaly_score(frame).equals(expected)
    assert model.score_rows([{"x0": "broken", "x1": 50, "x2": 50}])[0]["reasons"][0].startswith("x0 is missing")


def test_a_text_column_that_some_files_lack_does_not_stop_a_job(tmp_path, rng):
    old, new = gaussian(rng, 300), gaussian(rng, 300).assign(note=rng.choice(["a", "b"], 300))
    model = gpuanom.fit(write(tmp_path, [pa.table(old), pa.table(new)]))
    assert model.roles["note"] == "absent from some files"


def test_the_fields_of_a_struct_are_columns(tmp_path, rng):
    flat = pd.DataFrame({"amount": rng.normal(50, 5, 1000), "method": rng.choice(["card", "cash"], 1000)})
    flat.loc[3, "amount"], flat.loc[4, "method"] = 5000, "gold"
    payments = flat.to_dict("records")
    payments[5] = None
    write(tmp_path / "in", [pa.table({"payment": payments, "age": rng.normal(40, 9, 1000)})])
    result = gpuanom.score(tmp_path / "in", tmp_path / "out")
    assert result.model.features == ["age", "payment.amount", "payment.method"]
    reasons = {row["source_row"]: row["reasons"] for row in result.top.to_pylist()[:5]}
    assert reasons[3].startswith("payment.amount = 5000 (usually ")
    assert reasons[4].startswith("payment.method = gold (0.1% of rows)")
    assert reasons[5].startswith("payment.amount is missing (missing in 0.1% of rows)")
    assert gpuanom.fit(tmp_path / "in", columns="payment", exclude="*.method").features == ["payment.amount"]
    assert result.model.score_rows([{"payment": payments[3], "age": 40}])[0]["is_anomaly"]


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.list_(pa.float32(), 4), pa.large_list(pa.float64())])
def test_an_embedding_is_scored_when_there_is_nothing_else(kind, tmp_path, rng):
    vectors = rng.normal(size=(800, 4)).astype("f4")
    vectors[9, 2] = 70
    table = pa.table({"id": np.arange(800), "vector": pa.array(vectors.tolist(), kind)})
    scores = job(write(tmp_path / "in", [table]), tmp_path / "out")["anomaly_score"]
    flat = pa.table({f"x{at}": vectors[:, at] for at in range(4)})
    assert scores == job(write(tmp_path / "flat", [flat]), tmp_path / "same")["anomaly_score"] and ranks(scores)[9] == 1
    model = gpuanom.load(tmp_path / "out" / "model.safetensors")
    assert model.explain(table).column_names == [f"vector[{at}]" for at in range(4)]
    assert model.score_rows([{"vector": None}])[0]["anomaly_score"] is None
    write(tmp_path / "ragged", [pa.table({"vector": [[1.0] * 4, [1.0] * 3]})])
    with pytest.raises(InputError, match=r"part-0.parquet: Column 'vector' must hold lists of one length"):
        job(tmp_path / "ragged", tmp_path / "bad", model=model)


def test_a_period_is_the_same_in_a_frame_and_in_a_file(tmp_path, rng):
    frame = gaussian(rng, 300).assign(month=pd.period_range("2024-01", periods=300, freq="M"))
    frame.to_parquet(tmp_path / "in.parquet")
    model = gpuanom.fit(tmp_path / "in.parquet", columns=["x0", "month"])
    scores = job(tmp_path / "in.parquet", tmp_path / "out", model=model)["anomaly_score"]
    assert model.anomaly_score(frame).tolist() == scores.to_pylist()


@pytest.mark.parametrize(
    ("name", "values", "is_scored"),
    [
        ("batch", [17, 18], False),
        ("batch_no", ["17", "18"], False),
        ("orderDate", [20240101, 20240131], False),
        ("pickup_year", [2023, 2024], False),
        ("created_at", [1.7e9 + 0.5, 1.71e9], False),
        ("when", ["Jan", "February"], False),
        ("timestamp_ms", [1.7e12, 1.71e12], False),
        ("event_time_utc", [1.7e9, 1.71e9], False),
        ("DateKey", [20240101, 20240131], False),
        ("us_date", [20240101, 20240131], False),
        ("last_modified", [1.7e9, 1.71e9], False),
        ("bytes_modified", [1.7e9, 1.71e9], True),
        ("response_time_ns", [1.7e9, 1.71e9], True),
        ("birth_year", [1950, 2001], True),
        ("trips_per_month", [1, 12], True),
        ("air_time", [38, 52], True),
        ("run", [1.5, 2.25], True),
        ("amount", ["05.5", "1,234.50"], True),
    ],
)
def test_numbers_that_are_dates_or_batch_labels_are_carried(rng, name, values, is_scored):
    model = gpuanom.fit(pd.DataFrame({"x": rng.normal(size=200), name: rng.choice(values, 200)}))
    assert [field.name for field in model.columns.numbers] == sorted({"x", name} if is_scored else {"x"})
    assert not model.columns.categories

"""The verdict on a batch: no alarm on rows like the fitted ones, and the right words for each kind of change."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom.core.model_file import State
from gpuanom.device import CPU
from gpuanom.jobs.census import Census
from gpuanom.jobs.checks import check_columns
from gpuanom.jobs.output import Output
from gpuanom.jobs.tally import Tally
from gpuanom.model.profile import REQUIRED_ARRAYS, Profile
from gpuanom.model.quantile_bins import CUTS, count_in_bins
from tests.cluster.conftest import PRIVATE
from tests.jobs.lakes import changed, thirds, trips, write
from tests.model.helpers import fleet

SMALL = {"params": {"n_estimators": 5}}


def orders(n, seed):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "amount": rng.lognormal(7, 0.5, n),
            "bytes": rng.pareto(0.6, n),
            "quantity": rng.integers(1, 9, n),
            "rate": rng.choice([0.0, 0.3], n),
            "is_fraud": rng.random(n) < 0.03,
            "counter": 1.7e9 + rng.integers(0, 100, n),
            "fixed": np.full(n, 0.1),
            "discount": pa.array(rng.normal(size=n), mask=rng.random(n) < 0.3),
            "shop": pa.array(rng.choice(list("abcd"), n, p=[0.6, 0.2, 0.1, 0.1]), mask=rng.random(n) < 0.02),
            "customer": np.char.add("c", (rng.zipf(1.3, n) % 10**6).astype(str)),
            "product": np.char.add("p", rng.integers(0, 4000, n).astype(str)),
        }
    )


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    @cache
    def fitted(n=20_000):
        lake = write(tmp_path_factory.mktemp("orders"), [orders(n, 0)])
        return gpuanom.fit(lake, categorical=["customer", "product"], **SMALL)

    return fitted


def verdict(model, table, copies=1):
    """The checks on every row of `table`, as if it held this many copies of each."""
    (chunk,) = table.select(model.inputs).combine_chunks().to_batches()
    rows, every = model.encode([chunk], CPU), np.arange(len(table))
    census = Census.of(rows, model, every, copies, every, every[:0])
    tally = replace(Tally.empty([], model), census=replace(census, weights=np.full(2, copies * len(table))))
    return check_columns(model, tally, model.features, [chunk.slice(0, 100)])


def kinds(checks):
    return [(check["column"], check["kind"]) for check in checks]


def scored(model, table, folder, **options):
    return gpuanom.score(write(folder / "in", [table]), folder / "out", model=model, report=False, top=0, **options)


def version_1(model):
    arrays = {name: getattr(model.profile, name) for name in REQUIRED_ARRAYS}
    return replace(model, profile=Profile.from_state(State(arrays), len(model.columns.numbers)))


@pytest.mark.parametrize("fitted_rows", [60, 1000, 20_000])
def test_rows_from_the_fitted_distribution_raise_no_alarm(fitted, fitted_rows):
    later = orders(100_000, 1)
    for model in fitted(fitted_rows), version_1(fitted(fitted_rows)):
        for n in 1, 50, 500:
            assert not any(verdict(model, later.slice(start * n, n)) for start in range(20))
        assert verdict(model, later) == verdict(model, later, copies=10_000) == []


@pytest.mark.parametrize("fitted_rows", [60, 1000, 20_000])
def test_the_fitted_rows_raise_no_alarm(fitted, fitted_rows):
    assert verdict(fitted(fitted_rows), orders(fitted_rows, 0), copies=1000) == []


def test_a_billion_rows_do_not_make_a_small_change_matter(fitted):
    later = orders(100_000, 1)
    assert verdict(fitted(), changed(later, amount=later["amount"].to_numpy() * 1.1), copies=10_000) == []


def with_some(values, share, value):
    return np.where(np.arange(len(values)) < share * len(values), value, values)


@pytest.mark.parametrize(
    ("column", "change", "kind", "words"),
    [
        ("amount", lambda x: x / 100, "range", "100% of the values are below 2"),
        ("amount", lambda x: with_some(x, 0.02, -999), "range", "of the values are below 2"),
        ("amount", lambda x: x * np.nan, "missing", "100% of the values are missing, against 0% when fitted."),
        ("amount", lambda x: with_some(x, 0.02, np.nan), "missing", "2% of the values are missing"),
        ("amount", lambda x: x * 1.6, "shift", "of the values are"),
        ("amount", lambda x: 1100 + (x - 1100) / 5, "shift", " and "),
        ("bytes", lambda x: x * 8, "shift", "of the values are"),  # all within the first equal-width bin
        ("quantity", lambda x: x * 0 + 3, "constant", "Every value is 3. When fitted, the values were usually 1 to 8."),
        ("quantity", lambda x: with_some(x, 0.5, 4), "shift", "of the values are 4, against 1"),
        ("rate", lambda x: x / 2, "shift", "of the values are"),
        ("is_fraud", lambda x: x & False, "constant", "Every value is"),
        ("fixed", lambda x: x * 2, "constant", "Every value is 0.2."),
        ("counter", lambda x: x + 60, "range", "of the values are above 1700000099"),
        ("discount", lambda x: np.resize(x[x == x], len(x)), "missing", "0% of the values are missing, against 30%"),
        (
            "shop",
            lambda x: np.char.upper(x.astype(str)),
            "unseen",
            "100% of the values were never seen when fitted, such as '",
        ),
        ("shop", lambda x: np.full(len(x), "c"), "constant", "Every value is 'c', against "),
        ("shop", lambda x: with_some(x, 0.5, "d"), "shift", "of the values are 'd', against "),
        ("shop", lambda x: np.resize(list("abcd"), len(x)), "shift", "25% of the values are 'a'"),
        (
            "shop",
            lambda x: np.sort(np.resize(list("abcd"), len(x)))[::-1].copy(),
            "shift",
            "The mix of values has changed",
        ),
        ("shop", lambda x: with_some(x, 0.5, None), "missing", "of the values are missing"),
        ("product", lambda x: np.full(len(x), "p7"), "constant", "Every value is 'p7'"),
        ("product", lambda x: with_some(x, 0.99, "p7"), "shift", "when fitted now make up 99"),
        ("product", lambda x: np.resize(["p7", "p8"], len(x)), "shift", "The mix of values has changed"),
        ("product", lambda x: np.resize(x[:20], len(x)), "shift", "The mix of values has changed"),
    ],
)
def test_a_change_is_named_with_its_column(fitted, column, change, kind, words):
    later = orders(2000, 2)
    (check,) = verdict(fitted(), changed(later, **{column: pa.array(change(later[column].to_numpy()))}))
    assert (check["column"], check["kind"]) == (column, kind) and words in check["message"]


def test_fifty_rows_show_gross_changes_worst_first(fitted):
    later = orders(50, 3)
    broken = changed(later, amount=with_some(later["amount"].to_numpy(), 0.4, np.nan), quantity=np.zeros(50))
    assert kinds(verdict(fitted(), broken)) == [("quantity", "constant"), ("amount", "missing")]


def test_rounding_to_float32_is_no_change(fitted):
    later = orders(2000, 4)
    later = changed(later, **{name: later[name].to_numpy().astype("f4") for name in ("amount", "rate", "fixed")})
    assert verdict(fitted(), later) == verdict(version_1(fitted()), later) == []


@given(st.lists(st.floats() | st.integers(-100, 100).map(float), min_size=1, max_size=200))
def test_bins_hold_the_fitted_shares_in_either_version(values):
    X, rows = np.array(values)[:, None], np.arange(len(values))
    profile = Profile.of(X)
    old = Profile.from_state(State({name: getattr(profile, name) for name in REQUIRED_ARRAYS}), 1)
    for own in profile, old:
        assert (own.cuts[0, 1:] >= own.cuts[0, :-1]).all()
        counts = count_in_bins(X, rows, own.cuts)[0][0]
        assert counts[:CUTS].tolist() == np.bincount(np.searchsorted(own.cuts[0], X[X == X]), minlength=CUTS).tolist()
        assert counts / len(X) == pytest.approx(own.cut_shares[0])


def test_a_released_model_gets_a_verdict(tmp_path):
    model = Path(__file__).parent.parent / "released/v1/job/model.safetensors"
    later = trips(2000, 5)
    assert scored(model, later, tmp_path / "a").checks == []
    assert kinds(scored(model, changed(later, fare=later["fare"].to_numpy() * 100), tmp_path / "b").checks) == [
        ("fare", "range")
    ]


def test_a_job_that_fits_gives_no_verdict(tmp_path):
    assert gpuanom.score(write(tmp_path / "in", [trips()]), tmp_path / "out", report=False, **SMALL).checks is None
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["checks"] is None


def test_a_sample_neither_aliases_nor_misses_a_short_outage(tmp_path):
    """Three sensors take turns, and the job samples one row in three."""
    n = 210_000
    level = np.arange(n) % 3 * 10 + np.random.default_rng(0).normal(size=n)
    model = gpuanom.fit(write(tmp_path / "old", [pa.table({"level": level[:9000], "other": level[:9000]})]), **SMALL)
    table = pa.table({"level": level, "other": with_some(level, 0.015, np.nan)})
    (check,) = scored(model, table, tmp_path).checks
    assert (check["column"], check["now"]) == ("other", pytest.approx(0.015, abs=1e-4))
    few = scored(model, changed(table, other=np.arange(n) + 100.0), tmp_path, where="other < 150", overwrite=True)
    assert (few.rows, kinds(few.checks)) == (50, [("other", "range")])


def test_columns_keep_the_tables_own_names(tmp_path):
    def table(rank):
        return pa.table({"rank": np.resize(rank, 900), "order": [{"state": state} for state in np.resize(rank, 900)]})

    model = gpuanom.fit(write(tmp_path / "old", [table(["low", "high"])]), **SMALL)
    later = write(tmp_path / "in", [table(["`top`"]).rename_columns(["RANK", "Order"])])
    checks = gpuanom.score(later, tmp_path / "out", model=model).checks
    assert sorted(kinds(checks)) == [("Order.state", "unseen"), ("RANK", "unseen")]
    assert {check["message"] for check in checks} == {
        "100% of the values were never seen when fitted, such as '`top`'."
    }
    assert gpuanom.score(later, tmp_path / "bare", model=model, top=0).checks[0]["message"].endswith("when fitted.")


def test_groups(tmp_path):
    def pumps(devices, factor=1.0):
        devices = np.resize(devices, 3000)
        load = 10.0 * devices + np.random.default_rng(len(set(devices))).normal(size=3000)
        return pa.table({"device": devices, "load": load * factor})

    model = gpuanom.fit(write(tmp_path / "old", [pumps(range(10))]), by="device", **SMALL)
    assert scored(model, pumps([2]), tmp_path / "one").checks == []
    assert kinds(scored(model, pumps(range(10), 0), tmp_path / "zero").checks) == [("load", "constant")]
    (check,) = scored(model, changed(pumps(range(10)), device=np.resize(range(1, 11), 3000)), tmp_path / "new").checks
    assert (check["column"], check["kind"], check["now"]) == ("device", "unseen_groups", 0.1)


def test_a_collapse_is_reported_across_groups_but_not_in_one_constant_device(tmp_path):
    def fleet(devices, seed):
        rng, devices = np.random.default_rng(seed), np.resize(devices, 3000)
        return pa.table(
            {
                "device": devices,
                "errors": np.where((rng.random(3000) < 0.8) | (devices == 0), 0, rng.integers(1, 9, 3000)),
                "alarm": (rng.random(3000) < 0.05) & (devices != 0),
                "speed": np.where(devices == 0, 3.0, rng.normal(size=3000) + devices),
                "version": 1.0 * (devices < 12),
            }
        )

    model = gpuanom.fit(write(tmp_path / "old", [fleet(range(30), 0)]), by="device", **SMALL)
    for name, devices in {"all": range(30), "many": range(12)}.items():
        stuck = changed(fleet(devices, 1), errors=np.zeros(3000), alarm=np.zeros(3000, bool))
        assert kinds(scored(model, stuck, tmp_path / name).checks) == [("errors", "constant"), ("alarm", "constant")]
    assert scored(model, fleet([0], 1), tmp_path / "one").checks == []
    stuck = changed(fleet([0], 1), speed=np.full(3000, 5.0))
    assert kinds(scored(model, stuck, tmp_path / "stuck").checks) == [("speed", "constant")]


@pytest.mark.parametrize("usual", ["mean", "median"])
def test_devices_that_each_freeze_at_their_usual_value_are_reported(rng, tmp_path, usual):
    rows = fleet(rng, 40, 200)
    model = gpuanom.fit(rows[::2], by="device", **SMALL)
    assert scored(model, pa.table(rows[1::2]), tmp_path / "moving").checks == []
    frozen = rows.assign(load=rows.groupby("device")["load"].transform(usual))
    assert kinds(scored(model, pa.table(frozen), tmp_path / "frozen").checks) == [("load", "constant")]


def test_a_batch_of_the_devices_that_were_always_constant_is_no_change(rng, tmp_path):
    device = np.repeat(np.arange(40), np.where(np.arange(40) < 24, 50, 500))
    rows = pa.table({"device": device, "load": device * 7 % 40 + rng.normal(size=len(device)) * (device >= 24)})
    model = gpuanom.fit(rows, by="device", **SMALL)
    assert scored(model, rows.filter(device < 24), tmp_path).checks == []


def test_new_groups_are_reported_when_groups_outnumber_the_sample(tmp_path):
    def readings(devices):
        return pa.table({"device": devices, "load": np.random.default_rng(0).normal(size=len(devices))})

    model = gpuanom.fit(write(tmp_path / "old", [readings(np.arange(900_000) // 3)]), by="device", **SMALL)
    assert kinds(scored(model, readings(np.arange(299_000, 301_000)), tmp_path / "new").checks) == [
        ("device", "unseen_groups")
    ]


def test_the_verdict_is_the_same_on_threads_on_dask_and_after_a_resume(tmp_path, monkeypatch):
    model, later = gpuanom.fit(write(tmp_path / "old", [trips(5000)]), **SMALL), trips(210_000, 1)
    drivers = with_some(later["driver"].to_numpy(), 0.3, "dee")
    lake = write(tmp_path / "in", thirds(changed(later, fare=later["fare"].to_numpy() / 2, driver=pa.array(drivers))))

    def job(name, **options):
        return gpuanom.score(lake, tmp_path / name, model=model, report=False, **options)

    expected = job("one", threads=1).checks
    assert kinds(expected) == [("fare", "shift"), ("driver", "unseen")] and job("two", threads=2).checks == expected
    with LocalCluster(n_workers=2, processes=False, protocol="tcp", **PRIVATE) as cluster, Client(cluster) as client:
        assert job("dask", client=client).checks == expected
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "files", property(Mock(side_effect=KeyboardInterrupt)))  # just before the manifest
        job("resumed")
    next((tmp_path / "resumed").rglob("1.tally")).unlink()
    resumed = job("resumed")
    assert (resumed.checks, resumed.manifest["units"]["resumed"]) == (expected, 2)
    assert pq.read_table(resumed.scores).num_rows == 210_000

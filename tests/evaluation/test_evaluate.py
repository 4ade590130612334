import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score
from typer.testing import CliRunner

import gpuanom
from gpuanom.cli import app
from gpuanom.errors import InputError
from gpuanom.evaluation.labels import read_labels
from gpuanom.evaluation.metrics import measure
from gpuanom.model.catalog import DETECTORS
from tests.data import SHARED, needs_real_data
from tests.findings.helpers import job, readings, write

IS_ANOMALY = np.arange(2000) % 40 == 0


@pytest.fixture
def columns(rng):
    columns = readings(rng, len(IS_ANOMALY))
    columns["level"] += IS_ANOMALY * rng.choice([-1, 1], len(IS_ANOMALY)) * rng.uniform(2, 9, len(IS_ANOMALY))
    return columns | {"label": IS_ANOMALY.astype("i1")}


@pytest.fixture
def path(tmp_path, columns):
    return write(tmp_path / "in" / "data.parquet", columns)


def evaluate(path, **options):
    return gpuanom.evaluate(path, "label", **{"detectors": "iforest", "seeds": 1} | options)


@pytest.mark.parametrize("detector", DETECTORS)
def test_the_figures_are_those_of_a_job(tmp_path, path, detector):
    options = {"seed": 4, "contamination": 0.02} | ({} if detector in ("iforest", "eif") else {"reference_rows": 900})
    scores = pq.read_table(job(tmp_path, detector=detector, exclude=["label"], **options).scores).to_pandas()
    (run,) = evaluate(path, detectors=detector, **options).runs.to_pylist()
    assert run["auroc"] == pytest.approx(roc_auc_score(IS_ANOMALY, scores.anomaly_score))
    assert run["average_precision"] == pytest.approx(average_precision_score(IS_ANOMALY, scores.anomaly_score))
    assert run["precision"] == pytest.approx(IS_ANOMALY[scores.is_anomaly].mean())
    assert run["recall"] == pytest.approx(scores.is_anomaly[IS_ANOMALY].mean())
    assert run["auroc"] > 0.8


def test_a_combination_with_categories_and_groups_has_a_job_s_figures_and_a_plot(tmp_path, rng):
    devices, is_fault = np.arange(2000) % 7, np.arange(2000) % 80 == 0
    columns = {"device": devices, "load": 10.0 * devices + rng.normal(size=2000) + 10 * is_fault, "label": IS_ANOMALY}
    columns["state"] = np.where(IS_ANOMALY & ~is_fault, "stalled", rng.choice(["on", "off"], 2000))
    path, both = write(tmp_path / "in" / "data.parquet", columns), ["iforest", "knn"]
    evaluation = evaluate(path, detectors=["iforest", both], by="device")
    assert evaluation.features == ["load", "state"]
    assert evaluation.summary["detector"].to_pylist() == ["iforest", "iforest,knn"]
    scores = pq.read_table(job(tmp_path, detector=both, by="device", exclude="label").scores)["anomaly_score"]
    assert evaluation.summary["auroc"][1].as_py() == pytest.approx(roc_auc_score(IS_ANOMALY, scores))
    assert evaluation.summary["auroc"][0].as_py() > 0.99
    for options in ({"by": "device", "exclude": "state"}, {"exclude": "device"}):
        assert evaluate(path, **options).summary["auroc"][0].as_py() < 0.9
    evaluation.plot(tmp_path / "plot.svg")
    assert "iforest,knn" in (tmp_path / "plot.svg").read_text()


def test_a_row_is_not_its_own_neighbour(path):
    assert evaluate(path, detectors="knn", params={"n_neighbors": 1}).summary["auroc"][0].as_py() > 0.8


@pytest.mark.parametrize("options", [{}, {"columns": ["*"]}, {"columns": ["l*", "temp"]}, {"exclude": "volts"}])
def test_the_label_is_never_a_feature(tmp_path, rng, options):
    path = write(tmp_path / "noise.parquet", readings(rng, len(IS_ANOMALY)) | {"Label": IS_ANOMALY})
    evaluation = evaluate(path, **options)
    assert "Label" not in evaluation.features and "level" in evaluation.features
    assert evaluation.summary["auroc"][0].as_py() < 0.65


def test_a_copy_of_the_label_is_pointed_out(tmp_path, columns):
    path = write(tmp_path / "leaky.parquet", columns | {"outcome": 7.0 - IS_ANOMALY})
    assert "The feature outcome repeats the label" in str(evaluate(path))
    assert "repeats" not in str(evaluate(path, exclude=["outcome"]))


def test_seeds_and_a_sweep(path):
    evaluation = evaluate(path, detectors=["lof", "eif"], seeds=3, seed=5, sweep={"n_neighbors": np.array([2, 30])})
    runs = evaluation.runs.to_pandas()
    assert list(zip(runs.detector, runs.n_neighbors.fillna(0), runs.seed, strict=True)) == [
        ("lof", 2, 5), ("lof", 30, 5), ("eif", 0, 5), ("eif", 0, 6), ("eif", 0, 7),
    ]  # fmt: skip
    assert runs.auroc.is_unique
    last = evaluation.summary.to_pylist()[-1]
    assert (last["auroc"], last["auroc_sd"]) == pytest.approx((runs.auroc[2:].mean(), runs.auroc[2:].std()))


def test_a_sweep_chooses_its_detectors_and_may_mix_words_with_numbers(path):
    summary = evaluate(path, detectors=None, sweep={"bandwidth": [0.5, "scott"]}).summary
    assert summary.select(["detector", "bandwidth"]).to_pydict() == {
        "detector": ["kde"] * 2,
        "bandwidth": ["0.5", "scott"],
    }
    low, high = evaluate(path, sweep={"contamination": [0.005, 0.1]}).summary["recall"].to_pylist()
    assert low <= 0.2 < high


def test_a_large_table_is_sampled_and_null_labels_are_not_measured(tmp_path, columns):
    path = write(tmp_path / "a.parquet", columns | {"label": pa.array(IS_ANOMALY, mask=np.arange(2000) >= 1600)})
    whole, sampled = evaluate(path), evaluate(path, max_rows=1000)
    assert (whole.rows, whole.anomalies) == (1600, 40)
    assert "400 rows without a label" in str(whole) and "sample" not in str(whole)
    assert 700 < sampled.rows < 900 and "a random sample of the 2,000" in str(sampled)


def test_blank_labels_that_count_as_normal_are_pointed_out(rng):
    frame = pd.DataFrame({"x": rng.normal(size=300), "y": np.repeat(["fraud", "ok", "", "NA"], [30, 200, 50, 20])})
    evaluation = gpuanom.evaluate(frame, "y", anomaly_value="fraud", detectors="iforest", seeds=1)
    assert "Counted as normal: 70 rows" in str(evaluation)


def test_the_label_may_be_a_partition_key(tmp_path, columns):
    pd.DataFrame(columns).to_parquet(tmp_path / "parts", partition_cols=["label"])
    assert evaluate(tmp_path / "parts").anomalies == 50


@pytest.mark.parametrize(
    ("labels", "anomalous"),
    [
        ([1, 0, 0], None),
        ([1.0, 0.0, 0.0, np.nan], None),
        ([True, False, False, None], None),
        (["True", "False", "False"], None),
        ([-1, 1, 1], None),
        (["1", "0", "0"], None),
        ([1, -1, -1], ["1"]),
        ([0, 1, 1], [0.0]),
        ([2.0, 1.0, 0.0], ["2.0"]),
        ([False, True, True], ["False"]),
        (["fraud", "ok", "fine"], ["fraud"]),
        (["dos", "probe", ""], ["dos"]),
    ],
)
def test_labels(labels, anomalous):
    is_known, is_anomaly = read_labels(pa.chunked_array([pa.array(labels)]), "y", anomalous)
    assert is_known.tolist() == [True, True, True, False][: len(labels)]
    assert is_anomaly.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("labels", "anomalous", "message"),
    [
        ([1, -1, -1], None, "not clear which marks an anomaly"),
        ([0, 1, 1], None, r"'1' \(2\), '0' \(1\), so it is not clear"),
        (list(range(10)), None, "and 4 more values"),
        (["a", "b"], ["c"], "but no 'c'"),
        ([True, False], [2], "but no '2'"),
        (["fraud", "Fraud ", "ok"], ["fraud"], "'Fraud ' is nearly an `anomaly_value`"),
        (["a", "b"], ["a", "b"], "leave some as normal"),
        ([0, 0, None], None, "needs anomalies and normal rows"),
        ([None, None], None, "holds no values"),
        ([[0], [1]], None, "must hold numbers"),
    ],
)
def test_unclear_labels_are_refused(labels, anomalous, message):
    with pytest.raises(InputError, match=message):
        read_labels(pa.chunked_array([pa.array(labels)]), "y", anomalous)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["temp", "LABEL"]}, "cannot be a feature"),
        ({"detectors": "svm"}, "`detector` must be one of"),
        ({"sweep": {"bandwidth": [1]}}, "bandwidth is not a parameter of iforest"),
        ({"params": {"n_neighbors": 3}}, "n_neighbors is not a parameter"),
        ({"pca": 2}, "pca is not a parameter"),
        ({"sweep": {"random_state": [1]}}, "random_state is not a parameter"),
        ({"sweep": {"n_estimators": []}}, "at least one value"),
        ({"sweep": {"n_estimators": 5}}, "at least one value"),
        ({"sweep": {"n_estimators": [5], "max_depth": [2]}}, "one parameter at a time"),
        ({"seeds": 0}, "`seeds`"),
        ({"recall": 80}, "`recall`"),
        ({"max_rows": "many"}, "`max_rows`"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(path, **options)


@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from([np.nan, 0, 1, 2, 3, np.inf])), max_size=30),
    st.sampled_from([0.1, 0.5, 0.8, 1]),
)
def test_metrics_equal_their_definitions(drawn, recall):
    truth, scores = map(np.array, zip((True, 1.0), (False, 2.0), *drawn, strict=True))
    metrics, _ = measure(truth, scores, 1.5, recall)
    scores = np.where(np.isnan(scores), -1, scores)
    ours, others = scores[truth][:, None], scores[~truth]
    cut = max(cut for cut in scores if (ours >= cut).mean() >= recall)
    assert metrics == pytest.approx(
        (
            (ours > others).mean() + (ours == others).mean() / 2,
            np.mean([truth[scores >= score].mean() for score in ours]),
            truth[scores > 1.5].mean(),
            (ours > 1.5).mean(),
            truth[scores >= cut].mean(),
        )
    )


@pytest.mark.parametrize(
    ("arguments", "line", "runs"),
    [([], "\nglosh ", 8), (["--detector", "lof,eif", "--sweep", "n_neighbors=5,20"], "\nlof n_neighbors=20 ", 4)],
)
def test_the_command(tmp_path, path, arguments, line, runs):
    files = ["--plot", str(tmp_path / "plot.png"), "--csv", str(tmp_path / "runs.csv")]
    result = CliRunner().invoke(app, ["evaluate", str(path), "--label", "label", "--seeds", "2", *files, *arguments])
    assert result.exit_code == 0, result.exception
    assert "2,000 rows, 4 features; 50 labelled anomalous" in result.stdout and line in result.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert len(pd.read_csv(tmp_path / "runs.csv")) == runs


@pytest.mark.parametrize("option", ["--plot", "--csv"])
def test_the_command_never_writes_over_a_table(path, option):
    before = path.read_bytes()
    assert CliRunner().invoke(app, ["evaluate", str(path), "--label", "label", option, str(path)]).exit_code
    assert path.read_bytes() == before


@needs_real_data
@pytest.mark.parametrize(("name", "published"), [("shuttle", 0.997), ("mammography", 0.86)])
def test_the_forest_s_published_auroc(name, published):
    summary = evaluate(SHARED / "odds" / f"{name}.parquet", seeds=3).summary
    assert summary["auroc"][0].as_py() == pytest.approx(published, abs=0.015)

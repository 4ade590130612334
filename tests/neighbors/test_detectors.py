"""What all four detectors promise."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

import gpuanom
from gpuanom.core import model_file
from gpuanom.device import to_host
from gpuanom.errors import InputError, ModelFileError
from gpuanom.inputs import MatrixRows
from gpuanom.neighbors import GLOSH, KernelDensity, LocalOutlierFactor, NeighborDistance
from tests.neighbors import oracle
from tests.neighbors.helpers import DETECTORS, close

HTTP = Path(__file__).parents[3] / "shared" / "data" / "odds" / "http.parquet"

each_detector = pytest.mark.parametrize("kind", DETECTORS)
few_rows = pytest.mark.filterwarnings("ignore:.*using all of them")


@each_detector
@few_rows
@pytest.mark.parametrize("novelty", [False, True])
def test_scikit_learns_checks(kind, novelty):
    check_estimator(kind(novelty=novelty, device="cpu"), on_skip=None)


@each_detector
def test_a_row_is_never_its_own_neighbour_unnoticed(kind):
    outliers, novelties = kind(), kind(novelty=True)
    assert hasattr(outliers, "fit_predict") and not hasattr(outliers, "predict")
    assert hasattr(novelties, "predict") and not hasattr(novelties, "fit_predict")
    for method in ("anomaly_score", "score_samples", "decision_function"):
        assert hasattr(novelties, method) and hasattr(outliers, method) == (kind is KernelDensity)


@each_detector
def test_contamination_is_the_share_flagged(kind, device, rng):
    labels = kind(contamination=0.05, device=device).fit_predict(oracle.clustered(rng, 400, 3))
    assert (labels == -1).sum() == 20


@each_detector
def test_scores_depend_on_neither_row_order_nor_batch(kind, device, rng):
    X, new = np.split(np.round(oracle.clustered(rng, 700, 3) * 8), [600])
    order = rng.permutation(len(X))
    detector, shuffled = (kind(novelty=True, device=device).fit(rows) for rows in (X, X[order]))
    np.testing.assert_array_equal(shuffled.training_scores_, detector.training_scores_[order])
    pieces = [detector.anomaly_score(piece) for piece in np.split(new, [1, 8, 50])]
    np.testing.assert_array_equal(np.concatenate(pieces), detector.anomaly_score(np.asfortranarray(new)))
    close(detector.training_scores_, kind(device="cpu").fit(X).training_scores_, 1e-5, 1e-5)


@each_detector
def test_leaving_out_a_match_gives_the_training_score(kind, device, place, rng):
    X, new = np.split(oracle.clustered(rng, 350, 3), [300])
    X[:40], X[40, 0] = X[40:80], 0.0
    detector, rows = kind(novelty=True, device=device).fit(X), np.vstack([X, new])
    rows[40, 0] = -0.0
    scores = to_host(detector._score(place.put(np.asfortranarray(rows)), place, leave_out_match=True))
    np.testing.assert_array_equal(scores, np.concatenate([detector.training_scores_, detector.anomaly_score(new)]))


@each_detector
def test_the_fits_own_queries_can_be_spread(kind, device, rng):
    class SpreadRows(MatrixRows):
        def spread(self, function, payload, count, device):
            function, payload = pickle.loads(pickle.dumps((function, payload)))
            parts = [function(payload, start, min(start + 1024, count), device) for start in range(0, count, 1024)]
            pieces.append(len(parts))
            return tuple(device.xp.concatenate(arrays) for arrays in zip(*parts, strict=True))

    X, pieces = oracle.clustered(rng, 1100, 3), []
    spread, whole = kind(device=device).fit(SpreadRows(X)), kind(device=device).fit(X)
    np.testing.assert_array_equal(spread.training_scores_, whole.training_scores_)
    assert pieces == [2]


@each_detector
def test_saving_pickling_and_refitting(kind, device, rng, tmp_path):
    X, new = np.split(oracle.clustered(rng, 350, 3), [300])
    detector = kind(novelty=True, contamination=0.1, device=device).fit(X[:100] * 1e3)
    detector.predict(new)
    expected = kind(novelty=True, contamination=0.1, device=device).fit(X).decision_function(new)
    detector.fit(X).save(tmp_path / "model")
    for copy in (detector, gpuanom.load(tmp_path / "model", device), pickle.loads(pickle.dumps(detector))):
        np.testing.assert_array_equal(copy.decision_function(new), expected)
        np.testing.assert_array_equal(copy.training_scores_, detector.training_scores_)


@pytest.mark.parametrize(
    ("kind", "name", "damage"),
    [
        (LocalOutlierFactor, "points", lambda points: points * np.nan),
        (LocalOutlierFactor, "points", lambda points: points * 1e100),
        (LocalOutlierFactor, "points", lambda points: points[:, :2]),
        (LocalOutlierFactor, "repeats", lambda repeats: -repeats),
        (LocalOutlierFactor, "densities", lambda densities: densities[1:]),
        (LocalOutlierFactor, "row_points", np.zeros_like),
        (LocalOutlierFactor, "n_neighbors", lambda k: 10**6),
        (LocalOutlierFactor, "exponent", lambda exponent: 1.5),
        (KernelDensity, "bandwidth", lambda bandwidth: -bandwidth),
        (KernelDensity, "kernel", lambda kernel: "box"),
        (GLOSH, "cluster_parents", np.zeros_like),
        (GLOSH, "cluster_parents", lambda parents: parents + 1),
        (GLOSH, "cluster_ends", np.zeros_like),
        (GLOSH, "point_clusters", lambda clusters: clusters + 10**6),
    ],
)
def test_a_damaged_model_is_refused(kind, name, damage, rng, tmp_path):
    state = kind().fit(oracle.clustered(rng, 100, 3)).to_state()
    fields = state.arrays if name in state.arrays else state.values
    fields[name] = damage(fields[name])
    model_file.write(state, tmp_path / "model")
    with pytest.raises(ModelFileError, match="damaged"):
        gpuanom.load(tmp_path / "model")


@each_detector
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_nan_and_infinity_are_refused(kind, device, rng, value, word):
    X = oracle.clustered(rng, 50, 3)
    detector = kind(novelty=True, device=device).fit(X)
    X[7, 1] = value
    for method in (detector.fit, detector.predict, detector.explain):
        with pytest.raises(InputError, match=word):
            method(X)


@pytest.mark.parametrize("kind", [kind for kind in DETECTORS if kind is not KernelDensity])
def test_fewer_rows_than_neighbours(kind, device, rng):
    X = rng.normal(size=(4, 3))
    with pytest.warns(UserWarning, match="more than the 3 other"):
        detector = kind(novelty=True, device=device).fit(X)
    close(detector.training_scores_, kind(3, device=device).fit(X).training_scores_, atol=kind is GLOSH)
    assert detector.predict(X[:1] + 1000).tolist() == [-1]
    with pytest.raises(InputError, match="1 sample"):
        detector.fit(X[:1])


@each_detector
@few_rows
@pytest.mark.parametrize("value", [0.0, 7.5])
def test_all_rows_equal(kind, device, value):
    X = np.full((40, 3), value)
    detector = kind(novelty=True, device=device).fit(X)
    assert np.isfinite(detector.training_scores_).all() and len(set(detector.training_scores_)) == 1
    new = np.array([[value] * 3, [value, value + 1, value]])
    assert detector.predict(new).tolist() == [1, -1] and np.isfinite(detector.anomaly_score(new)).all()
    close(detector.explain(new), [[0, 0, 0], [0, 1, 0]])


@each_detector
@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e36), ("f8", 1e200)])
def test_a_few_rows_at_another_scale_spoil_nothing(kind, device, rng, dtype, scale):
    X = oracle.clustered(rng, 300, 3, dtype)
    options = {"bandwidth": 0.5} if kind is KernelDensity else {}
    scores = kind(**options, device=device).fit(np.vstack([X, X[1:4] * scale])).training_scores_
    assert scores[300:].min() >= scores[:300].max()
    close(scores[:300], kind(**options, device=device).fit(X).training_scores_, 1e-4, 0.011 if options else 1e-6)


@each_detector
@few_rows
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("scale", [1e-310, 1e306])
def test_the_ends_of_float64_give_no_nan(kind, device, rng, scale):
    X = oracle.clustered(rng, 100, 3) * scale
    detector, new = kind(novelty=True, device=device).fit(X), np.vstack([X[:2], [1.7e308] * 3])
    assert np.isfinite(detector.training_scores_).all() and not np.isnan(detector.explain(new)).any()
    assert detector.anomaly_score(new).argmax() == 2


FEW_VALUES = {
    "ratings": lambda rng: rng.integers(1, 6, (1000, 1)),
    "skewed ratings": lambda rng: rng.choice([1, 2, 3, 4, 5], (1000, 1), p=[0.12, 0.05, 0.08, 0.2, 0.55]),
    "twenty values": lambda rng: rng.integers(0, 20, (1000, 1)),
    "two flags": lambda rng: rng.integers(0, 2, (1000, 2)),
    "a small table": lambda rng: np.repeat([[0], [1]], [40, 15], axis=0),
    "constant": lambda rng: np.ones((1000, 1)),
}


@pytest.mark.parametrize("kind", [LocalOutlierFactor, GLOSH])
@pytest.mark.parametrize("table", FEW_VALUES)
@pytest.mark.parametrize("wild", [[500], [500, 501, -300, 4000]], ids=["one", "four"])
@pytest.mark.filterwarnings("error")
def test_wild_values_among_few_distinct_rows(kind, table, wild, device, rng):
    X = FEW_VALUES[table](rng)
    X = np.vstack([np.outer(wild, np.ones(X.shape[1])), X])
    detector = kind(device=device)
    assert np.flatnonzero(detector.fit_predict(X) == -1).tolist() == list(range(len(wild)))
    new = np.vstack([X[-1], X[0] * 1.5])
    assert pickle.loads(pickle.dumps(detector.set_params(novelty=True))).predict(new).tolist() == [1, -1]


@pytest.mark.parametrize("kind", DETECTORS)
def test_minkowski_with_an_infinite_power_is_chebyshev(kind, rng, tmp_path):
    X, new = np.split(oracle.clustered(rng, 200, 3), [150])
    power = {"metric_params": {"p": np.inf}} if kind is KernelDensity else {"p": np.inf}
    kind(metric="minkowski", novelty=True, **power).fit(X).save(tmp_path / "model")
    assert b"Infinity" not in (tmp_path / "model").read_bytes()  # which is not JSON
    loaded = gpuanom.load(tmp_path / "model")
    scores = loaded.anomaly_score(new)
    np.testing.assert_array_equal(loaded.fit(X).anomaly_score(new), scores)
    np.testing.assert_array_equal(scores, kind(metric="chebyshev", novelty=True).fit(X).anomaly_score(new))
    assert not np.allclose(scores, kind(novelty=True).fit(X).anomaly_score(new))


@pytest.mark.parametrize("name", ["lof", "glosh"])
def test_a_table_job_finds_the_500_among_ratings(name, rng, tmp_path):
    pd.DataFrame({"rating": [500, *rng.integers(1, 6, 1000)]}).to_parquet(tmp_path / "ratings.parquet")
    scores = pd.read_parquet(
        gpuanom.score(tmp_path / "ratings.parquet", tmp_path / "out", detector=name, report=False).scores
    )
    assert scores.anomaly_score.argmax() == 0 and scores.is_anomaly.tolist() == [True] + [False] * 1000


@pytest.mark.parametrize(
    ("detector", "words"),
    [
        (LocalOutlierFactor(10**8), "n_neighbors.*1 to 100,000"),
        (LocalOutlierFactor(metric="haversine"), "metric.*'haversine'"),
        (LocalOutlierFactor(p=3), "'p' parameter"),
        (KernelDensity(metric="cosine"), "metric.*'cosine'"),
        (KernelDensity(metric="minkowski", metric_params={"p": 3}), "metric_params.*1, 2 or infinity"),
        (LocalOutlierFactor(metric_params={"w": [2.0]}), "metric_params.*'w'"),
        (KernelDensity(bandwidth=np.inf), "bandwidth"),
        (NeighborDistance(100_000), "80,000 rows times 80,000 neighbours.*`n_neighbors`"),
        (KernelDensity(n_neighbors=70_000), "`n_neighbors`"),
        (GLOSH(70_000), "`min_samples`"),
    ],
)
@few_rows
def test_unusable_parameters_are_refused_by_name(detector, words):
    with pytest.raises(InputError, match=words):
        detector.set_params(device="cpu").fit(np.arange(80_000.0)[:, None])


def test_scales_that_no_type_can_hold_are_refused(rng):
    X = rng.normal(size=(50, 3)) * 1e-30
    X[0] = 1e308
    with pytest.raises(InputError, match="Remove or clip"):
        LocalOutlierFactor().fit(X)


@each_detector
def test_no_rows_to_score(kind, device, rng):
    detector = kind(novelty=True, device=device).fit(rng.normal(size=(50, 3)))
    assert detector.predict(np.empty((0, 3))).shape == (0,) and detector.explain(np.empty((0, 3))).shape == (0, 3)


@pytest.mark.skipif(not HTTP.exists(), reason="needs the ODDS tables")
def test_http_with_its_repeats(rng):
    frame = pq.read_table(HTTP).to_pandas().sample(60_000, random_state=0)
    labels = frame.pop("label")
    scores = LocalOutlierFactor().fit(frame).training_scores_
    assert scores.max() < 100 and roc_auc_score(labels, scores) > 0.9
    scores = GLOSH().fit(frame).outlier_scores_
    assert 0 <= scores.min() <= np.median(scores) < 0.5


def test_importing_needs_no_gpu_library():
    code = "import sys, gpuanom.neighbors; print({'cupy', 'dask', 'cuml'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.stdout.strip() == "set()", result.stderr

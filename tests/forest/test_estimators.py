"""The forests as scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from gpuanom import ExtendedIsolationForest, IsolationForest
from tests.conftest import needs_gpu

both = pytest.mark.parametrize("cls", [IsolationForest, ExtendedIsolationForest])


@both
def test_check_estimator(cls):
    check_estimator(cls(n_estimators=20))
    check_dataframe_column_names_consistency(cls.__name__, cls(n_estimators=20))


@both
def test_in_a_pipeline_with_a_contamination(cls, rng):
    X = rng.standard_normal((1000, 4))
    pipeline = make_pipeline(StandardScaler(), cls(contamination=0.05, random_state=0))
    assert (pipeline.fit_predict(X) == -1).sum() == 50
    assert pipeline[-1].offset_ == pytest.approx(np.percentile(pipeline.score_samples(X), 5), abs=1e-15)
    np.testing.assert_array_equal(pipeline.decision_function(X), pipeline.score_samples(X) - pipeline[-1].offset_)


def test_weights_count_as_repeats(rng):
    X, weights = rng.standard_normal((3000, 3)), rng.integers(0, 4, 3000)
    weighted = IsolationForest(contamination=0.1, random_state=0).fit(X, sample_weight=weights)
    repeated = IsolationForest(contamination=0.1, random_state=0).fit(X.repeat(weights, axis=0))
    np.testing.assert_array_equal(weighted.decision_function(X), repeated.decision_function(X))


@pytest.mark.parametrize(
    "bad",
    [
        {"n_estimators": 0},
        {"n_estimators": 100_000_000},
        {"n_estimators": 10.0},
        {"max_samples": 0.05},
        {"max_samples": 1},
        {"contamination": np.nan},
        {"contamination": 10**400},
        {"random_state": -1},
        {"max_samples": 1.5},
        {"max_features": 9},
        {"contamination": 0.9},
        {"max_depth": 0},
        {"device": "gpu"},
        {"n_jobs": 0},
        {"extension_level": 3},
        {"scale": "sd"},
        {"tail_guard": "yes"},
    ],
    ids=lambda bad: str(bad)[:40],
)
def test_a_bad_parameter_is_named(bad, rng):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ExtendedIsolationForest(**bad).fit(rng.random((20, 3)))


def test_sizes_that_no_memory_holds_are_refused_before_any_row_is_read():
    X = np.lib.stride_tricks.as_strided(np.zeros(1000), (10**12, 1000), (0, 8))
    with pytest.raises(ValueError, match=r"100 trees times 500,000,000,000 rows per tree.*`max_samples`"):
        IsolationForest(max_samples=0.5).fit(X)
    with pytest.raises(ValueError, match=r"1,000 columns per cut.*`extension_level`"):
        ExtendedIsolationForest(n_estimators=100_000).fit(X)


def test_trees_of_two_rows_warn(rng):
    with pytest.warns(UserWarning, match="every row 0.5"):
        forest = IsolationForest(max_samples=2).fit(rng.random((9, 2)))
    assert (forest.anomaly_score(rng.random((9, 2))) == 0.5).all()


def test_an_auto_fit_opens_no_gpu(monkeypatch, rng):
    monkeypatch.setattr("gpuanom.detector.base.choose_device", lambda *_: pytest.fail("asked for a device"))
    assert IsolationForest().fit(rng.random((200_000, 4))).device_ == "cpu"


@needs_gpu
def test_trees_that_fall_back_to_the_cpu_say_so(monkeypatch, rng):
    monkeypatch.setattr("gpuanom.forest.base._gpu_grower", lambda: None)
    assert IsolationForest(device="cuda").fit(rng.random((50, 2))).device_ == "cpu"


@pytest.mark.parametrize("method", ["score_samples", "decision_function", "predict", "fit_predict"])
def test_scikit_learns_methods_give_arrays_for_a_frame(method, rng):
    frame = pd.DataFrame(rng.random((50, 2)), index=rng.permutation(50))
    forest = IsolationForest(random_state=0).fit(frame)
    result = getattr(forest, method)(frame)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, getattr(forest, method)(frame.to_numpy()))


def test_a_failed_refit_keeps_the_model_whole(rng):
    X = rng.random((50, 4))
    forest = IsolationForest(max_features=3).fit(X)
    before = forest.anomaly_score(X)
    with pytest.raises(ValueError, match="max_features"):
        forest.fit(X[:, :2])
    np.testing.assert_array_equal(forest.anomaly_score(X), before)


def test_warm_start_refuses_what_it_cannot_add_to(rng):
    X = rng.random((500, 4))
    forest = ExtendedIsolationForest(n_estimators=10, warm_start=True).fit(X)
    with pytest.warns(UserWarning, match="n_estimators"):
        forest.fit(X)
    with pytest.raises(ValueError, match="n_estimators=5"):
        forest.set_params(n_estimators=5).fit(X)
    with pytest.raises(ValueError, match="max_samples"):
        forest.set_params(n_estimators=20).fit(X[:50])
    with pytest.raises(ValueError, match="extension_level"):
        forest.set_params(extension_level=1).fit(X)


def test_fit_reads_only_its_samples():
    X = np.lib.stride_tricks.as_strided(np.random.default_rng(0).random(4), (10**13, 4), (0, 8))
    assert IsolationForest(device="cpu").fit(X).max_samples_ == 256


@pytest.mark.parametrize(
    "parameters",
    [{}, {"max_features": 0.5, "contamination": 0.1}, {"bootstrap": True, "max_samples": 1.0}, {"max_samples": 1}],
    ids=str,
)
def test_from_sklearn(parameters, device, rng):
    X = rng.standard_normal((900, 6)) * [1, 1e-5, 1e18, 1, 1, 1] + [0, 0, 0, 1e6, 0, 0]
    X[:, 4] = rng.integers(0, 3, 900)
    frame = pd.DataFrame(X, columns=list("abcdef"))
    theirs = ensemble.IsolationForest(n_estimators=20, random_state=0, **parameters).fit(frame)
    ours = IsolationForest.from_sklearn(theirs, device=device)
    np.testing.assert_allclose(ours.score_samples(frame * 1.5), theirs.score_samples(frame * 1.5), atol=1e-6)
    np.testing.assert_allclose(ours.decision_function(frame), theirs.decision_function(frame), atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_converted_forests_give_rows_on_the_threshold_the_same_label(seed):
    X = np.random.default_rng(seed).random((2000, 4)) < 0.1
    options = {"n_estimators": 10, "contamination": 0.1, "random_state": seed}
    theirs, ours = ensemble.IsolationForest(**options).fit(X), IsolationForest(**options).fit(X)
    assert (theirs.decision_function(X) == 0).any()
    assert np.array_equal(IsolationForest.from_sklearn(theirs).predict(X), theirs.predict(X))
    ours.offset_ = np.sort(ours.score_samples(X))[200]
    assert np.array_equal(ours.to_sklearn().predict(X), ours.predict(X))


def test_a_converted_forest_grows_more_trees_on_wider_rows(rng):
    X, new = rng.normal(size=(1000, 3)), [[0, 0, 0], [50, 50, 50], [900, 900, 900]]
    theirs = ensemble.IsolationForest(n_estimators=5, random_state=0).fit(X)
    forests = IsolationForest.from_sklearn(theirs), theirs
    scores = [own.set_params(warm_start=True, n_estimators=100).fit(100 * X).score_samples(new) for own in forests]
    np.testing.assert_allclose(*scores, atol=0.04)


def test_from_sklearn_refuses_what_it_cannot_reproduce(rng):
    X = rng.random((50, 2))
    with pytest.raises(NotFittedError):
        IsolationForest.from_sklearn(ensemble.IsolationForest())
    with pytest.raises(ValueError, match="RandomTreesEmbedding"):
        IsolationForest.from_sklearn(ensemble.RandomTreesEmbedding().fit(X))
    stretched = ensemble.IsolationForest(n_estimators=3, random_state=0).fit([[0], [1e-3], [1e30]])
    with pytest.raises(ValueError, match="29 decades"):
        IsolationForest.from_sklearn(stretched)
    state = IsolationForest.from_sklearn(ensemble.IsolationForest(n_estimators=3).fit(X)).to_state()
    del state.arrays["missing_goes_right"]  # as 0.1 saved it
    with pytest.raises(ValueError, match="NaN"):
        IsolationForest.from_state(state, "cpu").predict([[0, np.nan]])


@pytest.mark.parametrize("fitted_with_nan", [False, True])
def test_from_sklearn_routes_nan_as_scikit_learn_does(fitted_with_nan, device, rng):
    full = np.column_stack([rng.standard_normal((400, 3)) + 5, np.ones(400), rng.integers(0, 2, 400)]).astype("f4")
    X = np.where(rng.random(full.shape) < 0.2, np.nan, full)
    theirs = ensemble.IsolationForest(n_estimators=10, max_features=4, random_state=0)
    theirs.fit(X if fitted_with_nan else full)
    X[:3], X[3:6, ::2] = np.inf, -np.inf
    ours = pickle.loads(pickle.dumps(IsolationForest.from_sklearn(theirs, device=device)))
    np.testing.assert_allclose(ours.score_samples(np.asfortranarray(X)), theirs.score_samples(X), atol=1e-6)
    np.testing.assert_allclose(ours.to_sklearn().score_samples(X), theirs.score_samples(X), atol=1e-6)
    np.testing.assert_allclose(ours.explain(X).sum(axis=1), 1 + np.log2(-theirs.score_samples(X)), atol=2e-6)
    ours.set_params(warm_start=True, n_estimators=13, device="cpu").fit(full)
    np.testing.assert_allclose(ours.score_samples(X), ours.to_sklearn().score_samples(X), atol=1e-6)


def test_the_trees_and_their_samples_under_scikit_learns_names(rng):
    X, weights = rng.standard_normal((300, 4)).astype("f4"), rng.integers(0, 3, 300)
    forest = IsolationForest(n_estimators=3, max_samples=50, max_features=2, warm_start=True, random_state=0).fit(X)
    first = forest.estimators_[0]
    forest.set_params(n_estimators=5, bootstrap=True).fit(X, sample_weight=weights)
    assert len(forest.estimators_) == 5 and forest.estimators_[0] is first
    for tree, rows, columns in zip(
        forest.estimators_, forest.estimators_samples_, forest.estimators_features_, strict=True
    ):
        reached = tree.decision_path(X[rows][:, columns]).toarray().sum(axis=0)
        np.testing.assert_array_equal(reached, tree.tree_.n_node_samples)
    unpickled = pickle.loads(pickle.dumps(forest))
    assert len(unpickled.estimators_) == 5 and not hasattr(unpickled, "estimators_samples_")
    assert forest.set_params(warm_start=False).fit(X).estimators_[0] is not first
    assert not hasattr(IsolationForest(), "estimators_")
    with pytest.raises(AttributeError, match="tail guard"):
        _ = IsolationForest(tail_guard=True).fit(X).estimators_


def test_a_contamination_set_after_the_fit_is_never_silently_ignored(rng):
    X = rng.standard_normal((500, 3))
    forest = IsolationForest(contamination=0.01, random_state=0).fit(X).set_params(contamination=0.1)
    loaded = IsolationForest.from_state(forest.to_state(), "cpu")
    assert loaded.contamination == 0.01
    for stale in (forest, pickle.loads(pickle.dumps(forest)), loaded.set_params(contamination=0.1)):
        for method in (stale.predict, stale.decision_function):
            with pytest.raises(ValueError, match=r"`contamination` is now 0.1.*placed for 0.01"):
                method(X)
    loaded.offset_ = np.quantile(loaded.score_samples(X), 0.1)
    assert (loaded.predict(X) == -1).sum() == (forest.fit_predict(X) == -1).sum() == 50


@pytest.mark.parametrize(
    ("count", "parameters"),
    [
        (900, {}),
        (900, {"max_features": 0.5, "contamination": 0.1}),
        (900, {"max_samples": 1.0, "max_depth": 40}),
        (1, {}),
    ],
    ids=str,
)
def test_to_sklearn(count, parameters, rng):
    X = rng.standard_normal((900, 6)) * [1, 1e-5, 1e18, 1, 0, 0] + [0, 0, 0, 1e4, 0, 7]
    X[:, 4], X[::9, 0] = rng.integers(0, 3, 900), np.nan
    frame = pd.DataFrame(X, columns=list("abcdef"), dtype="f4")
    ours = IsolationForest(n_estimators=20, random_state=0, **parameters).fit(frame[:count])
    theirs = pickle.loads(pickle.dumps(ours.to_sklearn()))
    np.testing.assert_allclose(theirs.decision_function(frame), ours.decision_function(frame), atol=1e-6)
    assert not hasattr(theirs, "estimators_samples_")
    back = IsolationForest.from_sklearn(theirs)
    np.testing.assert_allclose(back.score_samples(frame), ours.score_samples(frame), atol=1e-6)


def test_to_sklearn_refuses_what_it_cannot_carry(rng):
    frame = pd.DataFrame(rng.random((50, 2)), columns=["load", "time"])
    with pytest.raises(ValueError, match="tail_guard"):
        IsolationForest(tail_guard=True).fit(frame).to_sklearn()
    for time in (frame.time + 1.7e9, frame.time * 1e60, frame.time * 1e-60):
        with pytest.raises(ValueError, match="column 'time'"):
            IsolationForest().fit(frame.assign(time=time)).to_sklearn()


def test_to_sklearn_runs_in_onnxruntime(rng):
    skl2onnx, onnxruntime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    X = rng.standard_normal((500, 3)).astype("f4")
    forest = IsolationForest(n_estimators=3, max_samples=64, contamination=0.1, random_state=0).fit(X)
    graph = skl2onnx.to_onnx(forest.to_sklearn(), X[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    scores = onnxruntime.InferenceSession(graph.SerializeToString()).run(["scores"], {"X": X})[0]
    np.testing.assert_allclose(scores.ravel(), forest.decision_function(X), atol=1e-5)

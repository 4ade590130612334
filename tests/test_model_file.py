import copy
import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom import ExtendedIsolationForest, IsolationForest
from gpuanom.core import model_file
from gpuanom.errors import ModelFileError
from gpuanom.model.loading import from_bytes

X = pd.DataFrame(np.random.default_rng(0).standard_normal((300, 4)), columns=["a", "b", "ç", "d"])


def saved(forest):
    return model_file.encode(forest.to_state())


@pytest.fixture(scope="module", params=["axis", "dense", "sparse"])
def forest(request):
    level = {"axis": 0, "dense": 3, "sparse": 1}[request.param]
    parameters = {"n_estimators": np.int64(5), "contamination": 0.1, "tail_guard": True, "random_state": 1}
    return ExtendedIsolationForest(extension_level=level, **parameters).fit(X)


def test_saving_and_pickling_keep_everything(forest, tmp_path, device):
    expected = forest.decision_function(X)
    forest.save(tmp_path / "new" / "m.safetensors")
    loaded = gpuanom.load(tmp_path / "new" / "m.safetensors", device=device)
    assert loaded.get_params() == forest.get_params() | {"device": device}
    np.testing.assert_array_equal(loaded.decision_function(X), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(loaded)).decision_function(X), expected)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["m.safetensors"]


class Labelled(IsolationForest):
    def __init__(self, label="", trees=7):
        super().__init__(n_estimators=trees, random_state=0)
        self.label, self.trees = label, trees

    def fit(self, X, y=None):
        self.fitted_rows_ = len(X)
        return super().fit(X)


def test_a_subclass_loads_as_its_gpuanom_class_and_unpickles_as_itself(tmp_path):
    own = Labelled("pumps").fit(X)
    own.save(tmp_path / "m")
    loaded, unpickled = gpuanom.load(tmp_path / "m"), pickle.loads(pickle.dumps(own))
    assert type(loaded) is IsolationForest and loaded.n_estimators == 7
    assert (type(unpickled), unpickled.label, unpickled.fitted_rows_) == (Labelled, "pumps", len(X))
    for twin in (loaded, unpickled):
        np.testing.assert_array_equal(twin.score_samples(X), own.score_samples(X))


@pytest.mark.parametrize(
    "name",
    ["IsolationForest", "ExtendedIsolationForest", "LocalOutlierFactor", "KernelDensity", "GLOSH", "NeighborDistance"],
)
def test_a_pickle_names_no_internal_module(name):
    unfitted = getattr(gpuanom, name)(device="cpu", n_jobs=1)
    unfitted.set_params(**{"novelty": True} if unfitted.compares_distances else {})
    fitted = copy.copy(unfitted).fit(X.to_numpy()).fit(X)
    for detector in (unfitted, fitted, copy.deepcopy(fitted)):
        data = pickle.dumps(detector)
        words = [word for _, word, _ in pickletools.genops(data) if isinstance(word, str)]
        assert not [word for word in words if word.startswith(("gpuanom.", "numpy"))]
        twin = pickle.loads(data)
        assert twin.get_params() == detector.get_params() and vars(twin).keys() == vars(detector).keys()
    np.testing.assert_array_equal(twin.decision_function(X), fitted.decision_function(X))


def test_a_shallow_copy_shares_the_fit_and_survives_a_refit():
    forest = IsolationForest(random_state=np.random.RandomState(0)).fit(X)
    twin, expected = copy.copy(forest), forest.score_samples(X)
    assert twin._trees is forest._trees and isinstance(copy.deepcopy(forest).random_state, np.random.RandomState)
    forest.fit(X * 2)
    np.testing.assert_array_equal(twin.score_samples(X), expected)


def test_a_failed_save_leaves_the_old_file(forest, tmp_path, monkeypatch):
    old = saved(IsolationForest().fit(X))
    (tmp_path / "m").write_bytes(old)
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        forest.save(tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_saving_never_replaces_another_kind_of_file(forest, tmp_path):
    X.to_parquet(tmp_path / "data")
    for path, message in [(tmp_path / "data", "not a model file"), (tmp_path, "is a folder")]:
        with pytest.raises(gpuanom.GpuanomError, match=message):
            forest.save(path)


@given(st.data())
def test_any_damage_is_refused(forest, data):
    whole = bytearray(saved(forest))
    at = data.draw(st.integers(0, len(whole) - 1))
    whole[at] ^= 0x40
    for damaged in (whole, whole[:at]):
        with pytest.raises(ModelFileError, match="the-file"):
            from_bytes(bytes(damaged), "cpu", "the-file")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("children", lambda a: np.where(a == 7, 10**6, a)),
        ("children", lambda a: np.where(a == 7, 0, a)),
        ("children", lambda a: a[::-1]),
        ("roots", lambda a: a[::-1]),
        ("roots", lambda a: a[:0]),
        ("columns", lambda a: np.full((len(a), 1), 4, "i4")),
        ("cuts", lambda a: a[1:]),
        ("cuts", lambda a: a * np.nan),
        ("weights", lambda a: np.zeros((len(a), 3), "u2")),
        ("scaling", lambda a: a[1:]),
        ("scaling", lambda a: a.astype("f4")),
    ],
)
def test_wrong_arrays_under_a_right_checksum_are_refused(forest, name, change):
    state = forest.to_state()
    state.arrays[name] = change(state.arrays[name])
    with pytest.raises(ModelFileError, match="damaged: bad"):
        from_bytes(model_file.encode(state), "cpu", "m")


def test_other_files_are_refused(tmp_path, monkeypatch):
    (tmp_path / "pickle").write_bytes(pickle.dumps(IsolationForest()))
    with monkeypatch.context() as later:
        later.setattr(model_file, "FORMAT_VERSION", 99)
        IsolationForest().fit(X).save(tmp_path / "later")
    for name, message in [("pickle", "not a gpuanom model"), ("later", "Upgrade"), ("absent", "No such file")]:
        with pytest.raises(ModelFileError, match=message):
            gpuanom.load(tmp_path / name)

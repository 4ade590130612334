import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuanom
from gpuanom import ExtendedIsolationForest, IsolationForest
from gpuanom.core import model_file
from gpuanom.errors import ModelFileError
from gpuanom.model.catalog import from_bytes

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
    pd.testing.assert_series_equal(loaded.decision_function(X), expected, check_exact=True)
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(loaded)).decision_function(X), expected, check_exact=True)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["m.safetensors"]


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

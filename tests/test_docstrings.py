"""Everything public documents each of its parameters, and its examples run."""

import doctest
import inspect
import re

import numpy as np
import pandas as pd
import pytest

import gpuanom
from gpuanom.evaluation.results import Evaluation
from gpuanom.jobs.score import ScoreResult

METHODS = """fit fit_predict anomaly_score score_samples decision_function predict explain save score sample kneighbors
from_sklearn to_sklearn score_rows with_contamination plot"""
NOT_CHECKED = "OutlierMixin.fit_predict", "TableModel.fit"  # scikit-learn's own, and one that users never call


def public_callables():
    for name in gpuanom.__all__:
        if callable(own := getattr(gpuanom, name)) and own is not gpuanom.GpuanomError:
            yield own
    yield from (ScoreResult, Evaluation)


def documented():
    found = {own.__qualname__: own for own in public_callables()}
    for kind in filter(inspect.isclass, list(found.values())):
        methods = (inspect.unwrap(getattr(kind, name)) for name in METHODS.split() if hasattr(kind, name))
        found |= {own.__qualname__: own for own in methods if own.__qualname__ not in NOT_CHECKED}
    return [pytest.param(own, id=name) for name, own in found.items()]


@pytest.mark.parametrize("public", documented())
def test_every_parameter_is_documented(public):
    text, signature = inspect.getdoc(public), inspect.signature(public)
    is_made_by_users = public not in (gpuanom.TableModel, ScoreResult, Evaluation)
    listed = {
        name
        for line in re.findall(r"^([\w, ]+(?= : )|\*\*\w+)", text, re.MULTILINE)
        for name in re.findall(r"\w+", line)
    }
    assert not is_made_by_users or signature.parameters.keys() - {"self", "cls"} <= listed
    assert inspect.isclass(public) or signature.return_annotation is None or "\nReturns\n" in text


@pytest.mark.parametrize("public", documented())
def test_the_example_runs(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"load": np.random.default_rng(0).normal(size=500)}).to_parquet("pumps.parquet")  # TableModel's own
    names = {"gpuanom": gpuanom, "pd": pd}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(public), names, public.__qualname__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed

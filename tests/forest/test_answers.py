"""That the forests find what they should, on awkward columns too."""

import csv

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from gpuanom import ExtendedIsolationForest, IsolationForest
from tests.data import SHARED, needs_real_data

both = pytest.mark.parametrize("cls", [IsolationForest, ExtendedIsolationForest])


@needs_real_data
def test_auroc_matches_the_published_figures():
    def auroc(cls, **parameters):
        forests = (cls(random_state=seed, **parameters).fit(X) for seed in range(10))
        return np.mean([roc_auc_score(label[judged], forest.anomaly_score(X[judged])) for forest in forests])

    plain, extended = [], []
    for published in csv.DictReader((SHARED / "odds" / "PUBLISHED.csv").read_text().splitlines()):
        frame = pq.read_table(SHARED / "odds" / f"{published['name']}.parquet").to_pandas()
        label, X = frame.pop("label").to_numpy(), frame.to_numpy()
        judged = (label == 1) | (np.arange(len(X)) % (len(X) // 20_000 + 1) == 0)
        plain.append(auroc(IsolationForest))
        extended.append(auroc(ExtendedIsolationForest))
        assert plain[-1] == pytest.approx(float(published["iforest"]), abs=0.03), published
        assert auroc(ExtendedIsolationForest, scale="none") == pytest.approx(float(published["eif"]), abs=0.03), (
            published
        )
    assert len(plain) == 12 and np.mean(extended) >= np.mean(plain)


def test_the_extended_forest_is_round(rng):
    X, angles = rng.standard_normal((2000, 2)), np.linspace(0, 2 * np.pi, 360)
    ring = 4 * np.column_stack([np.cos(angles), np.sin(angles)])
    plain, extended = (
        cls(n_estimators=500, random_state=0).fit(X).anomaly_score(ring).std()
        for cls in (IsolationForest, ExtendedIsolationForest)
    )
    assert extended <= plain / 3


def test_two_blobs_leave_no_ghost_cluster(rng):
    X = rng.standard_normal((2000, 2)) + np.repeat([[0, 10], [10, 0]], 1000, axis=0)
    around = np.array([[4, 4], [-4, 4], [4, -4], [-4, -4]])

    def dip(cls):
        forest = cls(n_estimators=500, random_state=0).fit(X)
        return forest.anomaly_score(around).min() - forest.anomaly_score([[0, 0]])[0]

    assert dip(IsolationForest) > 0.03 and dip(ExtendedIsolationForest) < 0


@both
@pytest.mark.parametrize(("scale", "offset"), [(1e-14, 0), (1e150, 0), (1, 1.7e9), (1e-300, 0), (1e305, 0)])
def test_units_do_not_matter(cls, scale, offset, rng, device):
    X = np.column_stack([rng.standard_normal((700, 2)), np.full(700, 5.0)])
    X[0, 1] = 7
    usual = cls(random_state=0, device="cpu").fit(X).anomaly_score(X)
    X[:, 1] = X[:, 1] * scale + offset
    scores = cls(random_state=0, device=device).fit(X).anomaly_score(X)
    assert scores.argmax() == 0 and np.corrcoef(scores, usual)[0, 1] > 0.98


@pytest.mark.parametrize("scale", [1e-14, 1e150])
def test_the_papers_rule_takes_any_units(scale, rng):
    X = rng.standard_normal((700, 3))
    X[0] = 6
    assert ExtendedIsolationForest(scale="none", random_state=0).fit(X * scale).anomaly_score(X * scale).argmax() == 0


@both
@pytest.mark.parametrize("n", [1, 2, 300])
@pytest.mark.parametrize("contamination", ["auto", 0.1])
def test_equal_rows_are_not_flagged(cls, n, contamination, device):
    X = np.full((n, 3), 2.5)
    forest = cls(contamination=contamination, device=device).fit(X)
    assert (forest.anomaly_score(X) == 0.5).all() and (forest.predict(X) == 1).all()


@both
def test_missing_is_the_median_and_infinity_is_strange(cls, rng):
    X = rng.standard_normal((501, 3))
    X[:, 2], X[10:110, 1], X[0, 0], X[1, 0] = np.nan, np.nan, np.inf, -np.inf
    forest = cls(random_state=0).fit(X)
    scores = forest.anomaly_score(X)
    assert set(np.argsort(-scores)[:5]) >= {0, 1}
    X[10:110, 1] = np.nanmedian(X[:, 1])
    np.testing.assert_array_equal(forest.anomaly_score(X), scores)


@both
@pytest.mark.parametrize("wild", [1e3, 1e13, 3e38, 1e300, np.inf])
def test_a_wild_value_in_the_sample_is_isolated(cls, wild, rng):
    X = rng.standard_normal((256, 2))
    X[0, 0] = wild
    assert cls(random_state=0).fit(X).anomaly_score(X)[0] > 0.8


ORDINARY = {
    "lognormal": lambda rng, n: rng.lognormal(0, 2, n),
    "pareto": lambda rng, n: rng.pareto(1.5, n),
    "mostly zero": lambda rng, n: np.where(rng.random(n) < 0.0005, rng.uniform(1, 10, n), 0),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_the_tail_guard_spares_ordinary_tails_and_ranks_a_wild_value_first(kind, rng):
    X = np.column_stack([ORDINARY[kind](rng, 100_000), rng.standard_normal((100_000, 4))])
    X[0, 0] = 1000 * X[:, 0].max()
    guarded, plain = (IsolationForest(tail_guard=on, random_state=0).fit(X).anomaly_score(X) for on in (True, False))
    assert guarded.argmax() == 0
    assert (guarded >= plain).all() and (guarded > plain).sum() <= 12


def test_the_tail_guard_is_not_blinded_by_a_common_sentinel(rng):
    X = rng.standard_normal((100_000, 5))
    X[:200, 2] = -9999
    assert set(np.argsort(IsolationForest(tail_guard=True, random_state=0).fit(X).score_samples(X))[:200]) == set(
        range(200)
    )


def test_the_tail_guard_on_a_constant_column_and_on_infinity(rng):
    X = np.column_stack([rng.standard_normal(500), np.zeros(500)])
    forest = IsolationForest(tail_guard=True, random_state=0).fit(X)
    usual, moved, infinite = forest.anomaly_score([[0, 0], [0, 1e-9], [0, -np.inf]])
    assert moved == pytest.approx(usual**0.5) and infinite == 1


@both
def test_the_planted_column_is_named_first(cls, rng):
    X, planted = rng.standard_normal((5000, 10)), np.arange(200) % 10
    X[np.arange(200), planted] = rng.choice([-1, 1], 200) * rng.uniform(5, 8, 200)
    assert (cls(random_state=0).fit(X).explain(X[:200]).argmax(axis=1) == planted).mean() >= 0.95


def test_both_columns_of_a_broken_correlation_are_named(rng):
    X = rng.standard_normal((5000, 10))
    X[:, 7] = 0.98 * X[:, 2] + 0.2 * X[:, 7]
    X[:50, 2] = rng.choice([-1, 1], 50) * rng.uniform(1.8, 2.5, 50)
    X[:50, 7] = -X[:50, 2]
    leading = np.argsort(-ExtendedIsolationForest(random_state=0).fit(X).explain(X[:50]))[:, :3]
    assert (np.isin(leading, [2, 7]).sum(axis=1) == 2).mean() >= 0.8

import numpy as np
import pytest

from gpuanom.neighbors import LocalOutlierFactor
from tests.neighbors import oracle
from tests.neighbors.helpers import DETECTORS, close


@pytest.mark.parametrize("novelty", [False, True])
def test_contributions_are_gaps_to_the_neighbours(device, rng, novelty):
    X = oracle.clustered(rng, 200, 3)
    rows = np.argsort(oracle.distances(X, X if novelty else None), axis=1)[:, :20]
    expected = np.sqrt(((X[:, None] - X[rows]) ** 2).mean(axis=1))
    close(LocalOutlierFactor(novelty=novelty, device=device).fit(X).explain(X), expected)


@pytest.mark.parametrize("novelty", [False, True])
def test_among_few_distinct_rows_only_the_odd_value_contributes(device, rng, novelty):
    X, odd = np.column_stack([100 * rng.integers(0, 2, 600), rng.integers(0, 3, 600)]).astype(float), [[0, 30]]
    detector = LocalOutlierFactor(novelty=novelty, device=device).fit(X if novelty else np.vstack([X, odd]))
    close(detector.explain(odd), [[0, 28]])


@pytest.mark.parametrize("is_discrete", [False, True])
def test_blocks_of_equal_outliers_are_explained(rng, is_discrete):
    ordinary = np.zeros((300, 2)) if is_discrete else np.vstack([rng.normal(size=(300, 2)), [[1, 30]] * 40])
    X = np.vstack([ordinary, [[0, 30]] * 40])
    first, second = LocalOutlierFactor(novelty=True).fit(X).explain(X[-1:])[0]
    assert second > 25 and first < 2


def explained(kind, novelty, X, planted):
    if novelty:
        return kind(novelty=True).fit(X).explain(planted)
    return kind().fit(np.vstack([X, planted])).explain(planted)


@pytest.mark.parametrize("kind", DETECTORS)
@pytest.mark.parametrize("novelty", [False, True])
def test_a_planted_column_comes_first(kind, novelty, rng):
    X, planted = np.split(rng.normal(size=(5060, 10)), [5000])
    columns = np.arange(60) % 10
    planted[np.arange(60), columns] = rng.choice([-1, 1], 60) * rng.uniform(5, 8, 60)
    assert (explained(kind, novelty, X, planted).argmax(axis=1) == columns).mean() >= 0.95


@pytest.mark.parametrize("kind", DETECTORS)
@pytest.mark.parametrize("novelty", [False, True])
def test_both_columns_of_a_broken_correlation_are_in_the_top_three(kind, novelty, rng):
    X = rng.normal(size=(5040, 10))
    X[:, 7] = 0.95 * X[:, 2] + np.sqrt(1 - 0.95**2) * X[:, 7]
    X, planted = np.split(X, [5000])
    planted[:, 2] = rng.choice([-1, 1], 40) * rng.uniform(1.5, 2, 40)
    planted[:, 7] = -planted[:, 2]
    top = np.argsort(-explained(kind, novelty, X, planted), axis=1)[:, :3]
    assert (np.isin(top, [2, 7]).sum(axis=1) == 2).mean() >= 0.8

"""A slow float64 walk of a fitted forest, which every back end must agree with."""

import numpy as np


def c(n):
    return 0.0 if n <= 1 else 1.0 if n == 2 else 2 * (np.log(n - 1) + np.euler_gamma) - 2 * (n - 1) / n


def scores(forest, X):
    trees, (center, scale, guard_scale, guard_cap) = forest._trees, forest._scaling.T
    deviation = np.where(np.isnan(X), 0, np.asarray(X, "f8") - center)
    Z = np.clip(deviation * scale, -(2.0**50), 2.0**50).astype("f4").astype("f8")
    total = np.zeros(len(X))
    pending = [(root, np.arange(len(X)), 0) for root in trees.roots]
    while pending:
        link, rows, depth = pending.pop()
        if link < 0:
            total[rows] += depth + c(~link)
        elif len(rows):
            values = Z[rows[:, None], trees.columns[link]] if trees.columns.shape[1] else Z[rows]
            weights = (trees.weights[link].astype("u4") << 16).view("f4") if trees.is_oblique else [1.0]
            right = values @ np.asarray(weights, "f8") > trees.cuts[link]
            pending += [(trees.children[link, 0], rows[~right], depth + 1)]
            pending += [(trees.children[link, 1], rows[right], depth + 1)]
    ratio = total / len(trees.roots) / c(forest.max_samples_)
    if forest.tail_guard:
        excess = np.where(np.isinf(deviation), np.inf, np.minimum(np.abs(deviation) * guard_scale, guard_cap))
        ratio /= 1 + np.log2(np.maximum(1, excess.max(axis=1)))
    return 2**-ratio

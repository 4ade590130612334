"""Converting a forest's trees to a fitted scikit-learn IsolationForest."""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from gpuanom.errors import InputError
from gpuanom.forest.scaling import CENTER, GUARD_CAP, SCALE
from gpuanom.forest.sklearn_import import rounded_down
from gpuanom.forest.trees import Trees, average_path_length, first_splits

if TYPE_CHECKING:
    from sklearn import ensemble
    from sklearn.tree import ExtraTreeRegressor

# A column is refused if adjacent float32 values at its median are more than this share of its spread apart.
_COARSEST_STEP = 0.01


def exported_forest(
    trees: Trees,
    scaling: np.ndarray,
    missing_goes_right: np.ndarray,
    sample_size: int,
    max_depth: int,
    names: list[str],
) -> "ensemble.IsolationForest":
    """A scikit-learn forest with these trees. The caller sets its threshold, parameters and column names."""
    from sklearn.ensemble import IsolationForest

    if scaling[:, GUARD_CAP].any():
        raise InputError("scikit-learn's forest has no tail guard. Fit with `tail_guard` off to convert a forest.")
    thresholds = _thresholds(trees, scaling, names)
    # A fit on two rows fills in whatever this version of scikit-learn expects of a forest, a split and a leaf.
    model = IsolationForest(n_estimators=len(trees.roots), random_state=0).fit(np.eye(2, len(scaling)))
    for estimator, root, (start, stop) in zip(
        model.estimators_, trees.roots, pairwise(first_splits(trees)), strict=True
    ):
        _replace_tree(estimator, trees, thresholds, missing_goes_right, root, slice(start, stop))
        estimator.max_depth = max_depth
    model.max_samples_ = model._max_samples = sample_size
    del model._seeds  # from which `estimators_samples_` would make up samples
    model._average_path_length_per_tree = [average_path_length(each.tree_.n_node_samples) for each in model.estimators_]
    model._decision_path_lengths = [each.tree_.compute_node_depths() for each in model.estimators_]
    return model


def _thresholds(trees: Trees, scaling: np.ndarray, names: list[str]) -> np.ndarray:
    """Each cut in its column's own units, as the largest float32 that goes left."""
    columns, limits = trees.columns[:, 0], np.finfo(np.float32)
    centers, scales = scaling[columns, CENTER], scaling[columns, SCALE]
    # A scaled value is rounded to float32 before it is compared, so values up to halfway to the next one go left.
    edges = (trees.cuts.astype(np.float64) + np.nextafter(trees.cuts, np.float32(np.inf))) / 2
    with np.errstate(over="ignore", under="ignore"):
        exact, sizes = centers + edges / scales, np.abs(centers + trees.cuts / scales)
        too_coarse = np.abs(centers) * scales * limits.eps > _COARSEST_STEP
    out_of_range = np.isfinite(trees.cuts) & (sizes > 0) & ((sizes < limits.tiny) | (sizes > limits.max))
    if len(lost := columns[too_coarse | out_of_range]):
        raise InputError(
            f"scikit-learn rounds rows to float32, which cannot tell the values of column {names[lost[0]]} apart. "
            "Centre and rescale that column, and fit again."
        )
    return rounded_down(exact)


def _replace_tree(
    estimator: "ExtraTreeRegressor",
    trees: Trees,
    thresholds: np.ndarray,
    missing_goes_right: np.ndarray,
    root: int,
    own: slice,
) -> None:
    """Node 0 is the root, and nodes `2 * i + 1` and `2 * i + 2` are the children of the tree's split `i`."""
    links = np.append(root, trees.children[own])
    is_split = links >= 0
    tree_class, arguments, state = estimator.tree_.__reduce__()
    splits = links[is_split]
    left = 2 * (splits - own.start) + 1
    nodes = state["nodes"][np.where(is_split, 0, 1)]  # copies of its root and of a leaf
    nodes["left_child"][is_split], nodes["right_child"][is_split] = left, left + 1
    nodes["feature"][is_split], nodes["threshold"][is_split] = trees.columns[splits, 0], thresholds[splits]
    nodes["missing_go_to_left"][is_split] = ~missing_goes_right[splits]
    sizes, depth = np.where(is_split, 0, ~links), 0
    while (sizes[is_split] != (sums := sizes[left] + sizes[left + 1])).any():  # each pass completes one more level
        sizes[is_split], depth = sums, depth + 1
    nodes["n_node_samples"] = nodes["weighted_n_node_samples"] = sizes
    values = np.zeros((len(nodes), 1, 1))
    estimator.tree_ = tree_class(*arguments)  # a tree that already has nodes would not grow its buffer
    estimator.tree_.__setstate__({"max_depth": depth, "node_count": len(nodes), "nodes": nodes, "values": values})

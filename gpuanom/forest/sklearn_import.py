"""Converting a fitted scikit-learn IsolationForest to the content of a model file."""

from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpuanom.core.model_file import State
from gpuanom.errors import InputError
from gpuanom.forest.scaling import LARGEST, SCALE, SMALLEST, scaling_table
from gpuanom.forest.trees import UNIT, Trees, average_path_length, concatenate

if TYPE_CHECKING:
    from sklearn import ensemble
    from sklearn.tree import ExtraTreeRegressor

SHARED_PARAMETERS = "n_estimators", "max_samples", "contamination", "max_features", "bootstrap"


def imported_state(model: "ensemble.IsolationForest") -> State:
    from sklearn.ensemble import IsolationForest

    if type(model) is not IsolationForest:
        raise InputError(f"from_sklearn takes exactly a sklearn.ensemble.IsolationForest, not {type(model).__name__}.")
    check_is_fitted(model)
    width = model.n_features_in_
    trees = concatenate(
        [_tree(*pair, width) for pair in zip(model.estimators_, model.estimators_features_, strict=True)]
    )

    # scikit-learn compares float32 values as they are, so nothing is centred; a power of two changes no comparison.
    columns, sized = trees.columns[:, 0], np.isfinite(trees.cuts) & (trees.cuts != 0)
    smallest, largest = np.full(width, np.finfo("f8").max), np.zeros(width)
    np.minimum.at(smallest, columns[sized], np.abs(trees.cuts[sized]))
    np.maximum.at(largest, columns[sized], np.abs(trees.cuts[sized]))
    # The cuts go in the middle of the scaled range, which leaves room for trees that `warm_start` adds.
    scaling = scaling_table(np.zeros(width), np.sqrt(smallest * largest))
    cuts = trees.cuts * scaling[columns, SCALE]
    lost = columns[sized & ((np.abs(cuts) < SMALLEST) | (np.abs(cuts) >= LARGEST))]
    if len(lost):
        raise InputError(f"Cannot reproduce this forest: its cuts in column {lost[0]} span more than 29 decades.")

    parameters = {name: getattr(model, name) for name in SHARED_PARAMETERS}
    parameters["random_state"] = model.random_state if isinstance(model.random_state, Integral) else None
    names = getattr(model, "feature_names_in_", None)
    values = {"parameters": parameters, "n_features": width, "feature_names": None if names is None else list(names)}
    values |= {"seed": 0, "sample_size": model._max_samples, "refuses_missing": True}
    offset = np.array([converted_offset(model.offset_, model._max_samples)])
    arrays = trees._replace(cuts=cuts.astype(np.float32))._asdict() | {"scaling": scaling, "offset": offset}
    sides = [each.tree_.missing_go_to_left[each.tree_.children_left >= 0] == 0 for each in model.estimators_]
    return State(arrays | {"missing_goes_right": np.concatenate(sides).astype("u1")}, values)


def converted_offset(offset: float, sample_size: int) -> float:
    """The threshold moved by the most that the two libraries' scores can differ, so that rows on it stay unflagged.

    A fitted threshold is often the very score of many equal rows. The fixed one, 0.5, is not moved.
    """
    rounding = 0.5 / UNIT / max(1.0, float(average_path_length(np.array(sample_size))))
    return float(offset if offset == -0.5 else offset - rounding)


def rounded_down(cuts: np.ndarray) -> np.ndarray:
    """float64 cuts as float32. A float32 value is above a cut exactly when it is above that cut rounded down."""
    nearest = cuts.astype(np.float32)
    return np.where(nearest > cuts, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _tree(estimator: "ExtraTreeRegressor", features: np.ndarray, width: int) -> Trees:
    tree = estimator.tree_
    is_split = tree.children_left >= 0
    links = np.where(is_split, np.cumsum(is_split) - 1, ~tree.n_node_samples).astype(np.int32)
    children = np.column_stack([links[tree.children_left[is_split]], links[tree.children_right[is_split]]])
    cuts = rounded_down(tree.threshold[is_split])
    # With every column in play, scikit-learn's trees see X as it is and ignore their list of features.
    columns = tree.feature[is_split] if len(features) == width else features[tree.feature[is_split]]
    return Trees(links[:1], children, cuts, columns.astype(np.int32)[:, None], np.empty((len(cuts), 0), np.uint16))

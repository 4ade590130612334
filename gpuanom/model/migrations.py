"""Bringing a table model of an earlier format version up to date. Its scores do not change."""

import numpy as np

from gpuanom.core.model_file import Saved, State
from gpuanom.model.columns import Columns
from gpuanom.model.fields import Field
from gpuanom.model.profile import MOST_CODES, REQUIRED_ARRAYS
from gpuanom.model.stages.scaling import Scaling


def migrated(state: State) -> State:
    version = state.values.get("version")  # Only a file's content has one.
    if version in (1, 2):
        state = _with_a_fence_for_each_side(state)
    return _from_version_1(state) if version == 1 else state


def _with_a_fence_for_each_side(old: State) -> State:
    """Up to version 2, one fence served both sides of a column's median."""
    arrays = dict(old.arrays)
    for name in arrays.keys() & {"profile.fence", "groups.profile.fence"}:
        arrays[f"{name}s"] = np.column_stack([arrays.pop(name)] * 2)
    if "fences.table" in arrays:
        arrays["fences.table"] = arrays["fences.table"].take([0, 2, 1, 1, 3, 3, 4, 5], axis=1)
    return State(arrays, old.values)


def _from_version_1(old: State) -> State:
    """A version 1 table model was one detector's state, whose own score was the row's score."""
    table, arrays, scaling = old.values["table"], old.arrays, None
    features = [str(name) for name in table["features"]]
    arrays["profile.codes"] = np.full((len(features), 2, MOST_CODES), np.nan)
    if "points" in arrays:  # a neighbour detector
        scaling = Scaling(arrays["profile.median"], arrays["profile.spread"], arrays.get("table.components"))
    old.values["feature_names"] = scaling.output_names(features) if scaling else features
    parts: dict[str, Saved | None] = {
        "columns": Columns(tuple(Field(name, (name,)) for name in features)),
        "profile": State({name: arrays[f"profile.{name}"] for name in REQUIRED_ARRAYS}),
        "detection": State.joined({"0": State.joined({"detector": old, "scaling": scaling})}),
    }
    state = State.joined(parts)
    state.arrays |= {"score_range": arrays["table.score_range"], "sample_scores": np.empty(0)}
    threshold = -float(old.array("offset", "f8", (1,))[0])
    state.values["table"] = table | {"threshold": threshold, "contamination": old.values["parameters"]["contamination"]}
    return state

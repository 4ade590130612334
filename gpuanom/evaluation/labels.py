"""Which rows a label column calls anomalous."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from gpuanom.errors import InputError
from gpuanom.inputs.text import as_texts
from gpuanom.model.fields import BLANK_PATTERN, matches

Label = bool | int | float | str

# For each customary pair of labels, the anomalous one. scikit-learn calls an outlier -1.
_CUSTOMS = {frozenset(pair): pair[0] for pair in (("1", "0"), ("true", "false"), ("-1", "1"))}
_MOST_NAMED = 6


def read_labels(column: pa.ChunkedArray, name: str, anomalous: Sequence[Label] | None) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a label, and which of those are anomalies."""
    if pa.types.is_nested(column.type):
        raise InputError(f"The label column {name!r} holds {column.type}; it must hold numbers, booleans or text.")
    is_known = ~column.is_null(nan_is_null=True).to_numpy()
    if not len(known := column.filter(is_known)):
        raise InputError(f"The label column {name!r} holds no values.")
    encoded = pa.array(as_texts(known), pa.string()).dictionary_encode()
    codes, values = encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
    counts = dict(zip(values, np.bincount(codes).tolist(), strict=True))
    commonest = sorted(counts, key=lambda value: -counts[value])[:_MOST_NAMED]
    holds = f"The label column {name!r} holds " + ", ".join(f"{value!r} ({counts[value]:,})" for value in commonest)
    holds += f" and {len(counts) - _MOST_NAMED:,} more values" * (len(counts) > _MOST_NAMED)
    if len(counts) < 2:
        raise InputError(f"{holds} and nothing else in the rows read. Evaluation needs anomalies and normal rows.")
    wanted = {_customary(counts, holds)} if anomalous is None else {_spelled(value, column.type) for value in anomalous}
    if unseen := sorted(wanted - counts.keys()):
        raise InputError(f"{holds}, but no {unseen[0]!r}, which `anomaly_value` names.")
    folded = {value.strip().casefold() for value in wanted}
    if alike := sorted(value for value in counts.keys() - wanted if value.strip().casefold() in folded):
        raise InputError(f"{holds}. {alike[0]!r} is nearly an `anomaly_value`. Name it too, or fix the labels.")
    if len(wanted) in (0, len(counts)):
        raise InputError(f"{holds}. `anomaly_value` must name some of them, and leave some as normal.")
    return is_known, np.array([value in wanted for value in values])[codes]


def blank_normal_labels(normal: pa.ChunkedArray) -> int:
    """How many of the normal rows' labels are text such as "" or NA, which may as well mean that there is none."""
    return int(np.count_nonzero(matches(pa.array(as_texts(normal), pa.large_string()), BLANK_PATTERN)))


def _customary(counts: dict[str, int], holds: str) -> str:
    """The label that is anomalous by custom, if it is also the rarer. A wrong guess would invert every figure."""
    spellings = {value.casefold(): value for value in counts}
    value = spellings.get(_CUSTOMS.get(frozenset(spellings), "")) if len(counts) == 2 else None
    if value is None or 2 * counts[value] >= sum(counts.values()):
        raise InputError(f"{holds}, so it is not clear which marks an anomaly. Name it with `anomaly_value`.")
    return value


def _spelled(value: Label, kind: pa.DataType) -> str:
    """`value` as the column would spell it, so that 1.0 finds 1 and True finds true."""
    for given in (str(value), value) if kind != pa.bool_() or value in (0, 1) else (str(value),):
        with suppress(pa.ArrowException, OverflowError):
            return as_texts(pa.chunked_array([[given]]).cast(kind))[0] or ""
    return str(value)

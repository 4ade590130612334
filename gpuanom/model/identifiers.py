"""Which columns tell a person which row they are looking at."""

from collections.abc import Mapping

import pyarrow as pa

from gpuanom.inputs.arrow import is_moment
from gpuanom.model.fields import Field, leaves
from gpuanom.model.roles import GROUP_KEY, ID_NAME, is_scored

_MOST_IDENTIFIERS = 3


def identifying_fields(schema: pa.Schema, roles: Mapping[str, str], by: list[str]) -> list[Field]:
    """Up to three group keys and identifiers, and then one time. `by` holds the names of the model's group keys."""
    identifiers, times = [], []
    for field, kind in leaves(schema):
        role, has_id_name = roles.get(field.name, ""), bool(ID_NAME.fullmatch(field.path[-1]))
        is_time_key = role == GROUP_KEY and field.name.casefold() not in map(str.casefold, by)
        if is_time_key or role == "a date or time" or (is_moment(kind) and not pa.types.is_duration(kind)):
            times.append(((not is_time_key, not pa.types.is_timestamp(kind)), field))
        elif role == GROUP_KEY:
            identifiers.append((0, field))
        elif has_id_name and not pa.types.is_nested(kind):
            identifiers.append((3 if is_scored(role) else 1, field))  # a scored one is more likely a code
        elif role in ("nearly unique text", "counts the rows"):
            identifiers.append((2, field))
    best = (
        sorted(identifiers, key=lambda pair: pair[0])[:_MOST_IDENTIFIERS],
        sorted(times, key=lambda pair: pair[0])[:1],
    )
    return [field for pairs in best for _, field in pairs]

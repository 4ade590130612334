"""The report's list of columns: how each was used, and what is usual in it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpuanom.core.text import percent, plural
from gpuanom.findings.findings import Findings
from gpuanom.model.fields import leaves
from gpuanom.model.roles import GROUP_KEY, describe_role


class ColumnLine(NamedTuple):
    """A column, or a field of a struct."""

    name: str
    type: str
    use: str
    is_used: bool
    usual: str = ""
    median: str = ""
    missing: str = ""
    cited: int = 0  # how many reasons of the flagged top rows name it


def feature_owners(findings: Findings) -> list[str]:
    """For each feature, the name of its column or field. All positions of a list have the same one."""
    fields = *findings.model.columns.numbers, *findings.model.columns.categories
    pairs = zip(findings.feature_names, fields, strict=True)
    return [name.rpartition("[")[0] if field.position else name for name, field in pairs]


def column_lines(
    findings: Findings, roles: Mapping[str, str], missing_shares: np.ndarray, cited: Counter[int]
) -> list[ColumnLine]:
    """Group keys come first, then the scored columns that reasons name most. `missing_shares` are of the numbers."""
    model, features = findings.model, findings.features
    indices = defaultdict(list)
    for index, owner in enumerate(feature_owners(findings)):
        indices[owner.casefold()].append(index)
    lines, is_key = [], {}
    for field, kind in leaves(findings.inputs.schema):
        role, own = roles.get(field.name, "not in the model"), indices.get(field.name.casefold(), [])
        keys = [
            key.name
            for key in (model.groups.keys if model.groups else ())
            if key.field.name.casefold() == field.name.casefold()
        ]
        line = ColumnLine(
            field.name, str(kind), describe_role(role), bool(own or keys), cited=sum(cited[at] for at in own)
        )
        if own and own[0] >= len(features):
            line = _with_category(line, findings, own[0])
        elif own and model.columns.numbers[own[0]].position:
            line = line._replace(
                use=f"scored as {plural(len(own), 'number')}", missing=percent(missing_shares[own].mean())
            )
        elif own:
            feature = features[own[0]]
            line = line._replace(
                usual=feature.usual, median=feature.roughly(feature.median), missing=percent(missing_shares[own[0]])
            )
        if keys:
            use = GROUP_KEY + f": {', '.join(keys)}" * (keys != [field.name])
            line = line._replace(use=f"{line.use}, and {use}" if own else use)
        is_key[field.name] = bool(keys)
        lines.append(line)
    return sorted(lines, key=lambda line: (not is_key[line.name], not line.is_used, -line.cited))


def _with_category(line: ColumnLine, findings: Findings, index: int) -> ColumnLine:
    """A job does not count a category's values, so these figures are the fitting sample's."""
    model = findings.model
    counts = model.columns.levels[index - len(findings.features)].counts
    usual = plural(len(counts), "value")
    if len(counts) > 1:
        usual += f"; the commonest is in {percent(counts[0] / model.sample_rows)} of rows"
    return line._replace(usual=usual, missing=f"{percent(model.fitted_missing_share(index))} when fitted")

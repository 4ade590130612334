"""report.html: one page with no script and nothing to fetch, whose size does not grow with the table's."""

import posixpath
from collections import Counter
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pyarrow as pa
from markupsafe import Markup

from gpuanom.core.text import number, percent, plural, shortened, visible
from gpuanom.findings.charts import feature_chart, place_charts, score_chart
from gpuanom.findings.findings import Findings
from gpuanom.findings.triage import VARIANTS, Group, Kind
from gpuanom.inputs.text import as_texts
from gpuanom.model.profile import MISSING

_MOST_GROUPS, _MOST_SUSPECTS, _MOST_CHARTS = 8, 10, 6
_EXAMPLES, _ISOLATED_EXAMPLES = 3, 20
_LEADING_ROWS, _MOST_ROW_COLUMNS, _MOST_LISTED_COLUMNS = 100, 40, 2000
_CROWDED_SHARE = 0.8


class Histograms(NamedTuple):
    """As the scoring pass gathers them."""

    scores: np.ndarray
    score_range: np.ndarray
    normal: np.ndarray  # over a subsample
    flagged: np.ndarray


class _Section(NamedTuple):
    kind: Kind
    n_rows: int
    groups: list[Group]
    unshown: list[Group]


def render_page(findings: Findings, histograms: Histograms, manifest: dict[str, Any], names: dict[str, str]) -> str:
    """`names` gives each input column's name among the top rows."""
    sections = [_section(kind, findings) for kind in Kind]
    examples = {index for section in sections for group in section.groups for index in _examples(group)}
    shown = sorted(examples.union(range(min(len(findings.rows), _LEADING_ROWS))))
    cited = Counter(reason.name for row in findings.rows if row.is_flagged for reason in row.reasons)
    columns = _row_columns(findings, shown, names)
    low, high = histograms.score_range.tolist()
    places, told = findings.places, {group.evidence for section in sections for group in section.groups}
    suspects = [*places.with_many_flagged.places, *places.with_many_missing.places]
    return _template().render(
        job=manifest,
        subject=", ".join(posixpath.basename(source.rstrip("/")) or source for source in manifest["sources"][:3]),
        findings=findings,
        sections=sections,
        crowding=_crowding(findings, manifest["rows"]["flagged"]),
        suspects=[suspect for suspect in suspects if suspect.evidence not in told],
        seldom_negative=[own for own in findings.features if own.negative_share and own.is_rarely_negative],
        most_suspects=_MOST_SUSPECTS,
        score_chart=score_chart(histograms.scores, low, high, manifest["model"]["threshold"]),
        place_charts=place_charts(places),
        feature_charts=[
            feature_chart(findings.features[at], histograms.normal[at], histograms.flagged[at])
            for at in _leading_features(findings, histograms, cited)
        ],
        row_columns=columns,
        rows=_rows(findings, shown, {name: names[name] for name in columns}),
        columns=_columns(findings, histograms, manifest, names, cited),
        examples=_examples,
        Kind=Kind,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuanom.findings"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else visible(shortened(str(value), 600)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "percent": percent, "plural": plural, "shortened": shortened}
    environment.filters["count"] = "{:,}".format
    return environment.get_template("page.html")


def _section(kind: Kind, findings: Findings) -> _Section:
    groups = sorted((group for group in findings.groups if group.kind is kind), key=lambda own: own.title == VARIANTS)
    return _Section(kind, sum(len(group.rows) for group in groups), groups[:_MOST_GROUPS], groups[_MOST_GROUPS:])


def _examples(group: Group) -> list[int]:
    return group.rows[: _ISOLATED_EXAMPLES if group.kind is Kind.ISOLATED else _EXAMPLES]


def _crowding(findings: Findings, n_flagged: int) -> Group | None:
    """The group that fills the top rows, if it may be hiding other flagged rows."""
    largest = max(findings.groups, key=lambda group: len(group.rows), default=None)
    if largest is None or largest.kind is Kind.ISOLATED or n_flagged <= len(findings.rows):
        return None
    return largest if len(largest.rows) >= _CROWDED_SHARE * len(findings.rows) else None


def _leading_features(findings: Findings, histograms: Histograms, cited: Counter[str]) -> list[int]:
    """Those that reasons name most, then those whose flagged and normal values differ most."""
    normal, flagged = (counts / max(counts[:1].sum(), 1) for counts in (histograms.normal, histograms.flagged))
    differences = np.abs(normal - flagged).sum(axis=1)
    order = np.lexsort((-differences, [-cited[feature.name] for feature in findings.features]))
    return [at for at in order[:_MOST_CHARTS].tolist() if flagged.any() and differences[at]]


def _row_columns(findings: Findings, shown: list[int], names: dict[str, str]) -> list[str]:
    """Those that the shown rows' reasons name most come first, so that they show without scrolling."""
    cited = Counter(reason.name for index in shown for reason in findings.rows[index].reasons)
    return sorted(names, key=lambda name: -cited[name])[:_MOST_ROW_COLUMNS]


def _rows(findings: Findings, shown: list[int], names: dict[str, str]) -> dict[int, dict[str, Any]]:
    top = findings.top.take(pa.array(shown, pa.int64()))
    texts = {name: _cells(top[column]) for name, column in names.items()}
    rows = top.select(["rank", "anomaly_score", "is_anomaly", "source_file", "source_row"]).to_pylist()
    for at, (index, row) in enumerate(zip(shown, rows, strict=True)):
        reasons = findings.rows[index].reasons
        cited = {reason.name for reason in reasons}
        row["cells"] = [(own[at], name in cited) for name, own in texts.items()]
        row |= {"reasons": reasons, "group": findings.group_of_row.get(index)}
    return dict(zip(shown, rows, strict=True))


def _cells(column: pa.ChunkedArray) -> list[str | None]:
    if pa.types.is_float64(column.type):  # without the noise of their last digits
        return [None if value is None else number(value, 10) for value in column.to_pylist()]
    return [text and shortened(text, 80) for text in as_texts(column)]


def _columns(
    findings: Findings, histograms: Histograms, manifest: dict[str, Any], names: dict[str, str], cited: Counter[str]
) -> list[dict[str, Any]]:
    """Scored columns first, those that reasons name most at their head."""
    features, rows = {feature.name: feature for feature in findings.features}, manifest["rows"]
    normal_weight = (rows["written"] - rows["flagged"]) / max(histograms.normal[:1].sum(), 1)
    shares = (histograms.flagged + histograms.normal * normal_weight) / max(rows["written"], 1)
    columns = []
    for name in sorted(names, key=lambda name: (name not in features, -cited[name]))[:_MOST_LISTED_COLUMNS]:
        column = {
            "name": name,
            "role": manifest["columns"].get(name, "a struct"),
            "type": findings.top.field(names[name]).type,
        }
        if feature := features.get(name):
            column |= {"missing": shares[feature.index, MISSING], "cited": cited[name]}
        columns.append(column | {"feature": feature})
    return columns

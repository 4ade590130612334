"""report.html: one page with no script and nothing to fetch, whose size does not grow with the table's."""

import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pyarrow as pa
from markupsafe import Markup

from gpuanom.core.text import number, percent, plural, shortened, visible
from gpuanom.findings.charts import Chart, feature_chart, place_charts, score_chart, series_chart
from gpuanom.findings.columns import column_lines, feature_owners
from gpuanom.findings.findings import Findings, RowSeries
from gpuanom.findings.group_shares import highest_shares
from gpuanom.findings.labels import row_labels
from gpuanom.findings.triage import Group, Kind
from gpuanom.inputs.text import as_texts
from gpuanom.model.fields import leaves, read_fields
from gpuanom.model.profile import MISSING
from gpuanom.model.reasons import Reason
from gpuanom.model.stages.calibration import Calibration

_MOST_GROUPS, _MOST_SUSPECTS, _MOST_CHARTS = 8, 10, 6
_HEADLINES, _EXAMPLES, _ISOLATED_EXAMPLES = 5, 3, 20
_LEADING_ROWS, _MOST_ROW_COLUMNS, _MOST_LISTED_COLUMNS = 100, 40, 2000
_CROWDED_SHARE = 0.8


class Counts(NamedTuple):
    """What the scoring pass counted. See `Tally`."""

    scores: np.ndarray
    normal: np.ndarray  # the number features' histograms, over a subsample of the rows that are not flagged
    flagged: np.ndarray
    groups: np.ndarray


class _Card(NamedTuple):
    group: Group
    examples: dict[int, int]  # the index of each row to show, and how many identical rows it stands for


class _Section(NamedTuple):
    kind: Kind
    n_rows: int
    cards: list[_Card]
    unshown: list[Group]


class _ShownRow(NamedTuple):
    rank: int
    anomaly_score: float
    is_anomaly: bool
    source_file: str
    source_row: int
    label: str
    reasons: list[Reason]
    group: Group | None
    cells: list[tuple[str | None, bool]]  # each value, and whether it is one of the row's reasons


def render_page(findings: Findings, counts: Counts, series: Sequence[RowSeries], manifest: Mapping[str, Any]) -> str:
    model, places, totals = findings.model, findings.places, manifest["rows"]
    sections = [_section(kind, findings) for kind in Kind]
    cards = [card for section in sections for card in section.cards]
    distinct = findings.distinct(range(len(findings.rows)))
    headlines = {index: distinct.get(index, 1) for index in _headlines(findings, distinct)}
    shown = {*islice(distinct, _LEADING_ROWS), *headlines, *(index for card in cards for index in card.examples)}
    row_columns, rows = _shown_rows(findings, sorted(shown), manifest)
    cited = Counter(reason.index for row in findings.rows if row.is_flagged for reason in row.reasons)
    normal_weight = (totals["scored"] - totals["flagged"]) / max(counts.normal[:1].sum(), 1)
    missing_shares = (counts.flagged + counts.normal * normal_weight)[:, MISSING] / max(totals["scored"], 1)
    told = {card.group.evidence.rpartition("; ")[0] for card in cards}
    suspects = [*places.with_many_flagged.places, *places.with_many_missing.places]
    low, high = model.score_range.tolist()
    return _template().render(
        job=manifest,
        subject=", ".join(posixpath.basename(source.rstrip("/")) or source for source in manifest["sources"][:3]),
        n_top=len(findings.rows),
        is_calibrated=any(isinstance(stage, Calibration) for stage in model.stages),
        headlines=headlines,
        sections=sections,
        crowding=_crowding(findings, totals["flagged"]),
        suspects=[suspect for suspect in suspects if suspect.evidence not in told],
        seldom_negative=[own for own in findings.features if own.negative_share and own.is_rarely_negative],
        most_suspects=_MOST_SUSPECTS,
        score_chart=score_chart(counts.scores, low, high, model.threshold),
        n_groups=int((~model.groups.is_unseen(counts.groups[:, 0])).sum()) if model.groups else 0,
        group_shares=highest_shares(model.groups, counts.groups) if model.groups else [],
        series_charts=[_series_chart(own) for own in series],
        place_charts=place_charts(places),
        feature_charts=[
            feature_chart(findings.features[at], counts.normal[at], counts.flagged[at])
            for at in _leading_features(counts, cited)
        ],
        row_columns=row_columns,
        rows=rows,
        copies=distinct,
        columns=column_lines(findings, manifest["columns"], missing_shares, cited),
        most_columns=_MOST_LISTED_COLUMNS,
        Kind=Kind,
    )


@cache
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
    groups = [group for group in findings.groups if group.kind is kind]
    most = _ISOLATED_EXAMPLES if kind is Kind.ISOLATED else _EXAMPLES
    cards = [_Card(own, dict(islice(findings.distinct(own.rows).items(), most))) for own in groups[:_MOST_GROUPS]]
    return _Section(kind, sum(len(group.rows) for group in groups), cards, groups[_MOST_GROUPS:])


def _headlines(findings: Findings, distinct: Mapping[int, int]) -> list[int]:
    """The strangest flagged rows, but only the first of each group, so that one kind does not hide the others."""

    def is_headline(index: int) -> bool:
        group = findings.group_of_row.get(index)
        return findings.rows[index].is_flagged and (not group or group.kind is Kind.ISOLATED or group.rows[0] == index)

    return list(islice(filter(is_headline, distinct), _HEADLINES))


def _crowding(findings: Findings, n_flagged: int) -> Group | None:
    """The group that fills the top rows, if it may be hiding other flagged rows."""
    largest = max(findings.groups, key=lambda group: len(group.rows), default=None)
    if largest is None or largest.kind is Kind.ISOLATED or n_flagged <= len(findings.rows):
        return None
    return largest if len(largest.rows) >= _CROWDED_SHARE * len(findings.rows) else None


def _series_chart(own: RowSeries) -> Chart:
    title = f"#{own.row + 1}: {own.reason.name}" + f" for {own.label}" * bool(own.label)
    series = own.series
    if own.reason.feature and not own.reason.feature.negative_share:  # as in the reason's own range
        series = series._replace(lows=np.maximum(series.lows, 0), highs=np.maximum(series.highs, 0))
    return series_chart(series, title, f"At {series.write_time(series.time)}, {own.reason}.")


def _leading_features(counts: Counts, cited: Counter[int]) -> list[int]:
    """The numbers that reasons name most, then those whose flagged and normal values differ most."""
    normal, flagged = (own / max(own[:1].sum(), 1) for own in (counts.normal, counts.flagged))
    differences = np.abs(normal - flagged).sum(axis=1)
    order = np.lexsort((-differences, [-cited[at] for at in range(len(differences))]))
    return [at for at in order[:_MOST_CHARTS].tolist() if flagged.any() and differences[at]]


def _shown_rows(
    findings: Findings, shown: list[int], manifest: Mapping[str, Any]
) -> tuple[list[str], dict[int, _ShownRow]]:
    """The names of the columns to show, and the rows. Columns that reasons name most come first, to be in view."""
    owners, indices = [name.casefold() for name in feature_owners(findings)], pa.array(shown, pa.int64())
    cited = [{owners[reason.index] for reason in findings.rows[index].reasons} for index in shown]
    counts = Counter(name for names in cited for name in names)
    fields = [field for field, _ in leaves(findings.inputs.schema)]
    fields = sorted(fields, key=lambda field: -counts[field.name.casefold()])[:_MOST_ROW_COLUMNS]
    columns = [_cells(pa.chunked_array([own])) for own in read_fields(findings.inputs.take(indices), fields)]
    top = findings.top.take(indices)
    facts, labels = top.select(_ShownRow._fields[:5]).to_pylist(), row_labels(top, manifest)
    rows = {}
    for at, index in enumerate(shown):
        cells = [(texts[at], field.name.casefold() in cited[at]) for field, texts in zip(fields, columns, strict=True)]
        reasons, group = findings.rows[index].reasons, findings.group_of_row.get(index)
        rows[index] = _ShownRow(**facts[at], label=labels[at], reasons=reasons, group=group, cells=cells)
    return [field.name for field in fields], rows


def _cells(column: pa.ChunkedArray) -> list[str | None]:
    if pa.types.is_float64(column.type):  # without the noise of their last digits
        return [None if value is None else number(value, 10) for value in column.to_pylist()]
    return [text and shortened(text, 80) for text in as_texts(column)]

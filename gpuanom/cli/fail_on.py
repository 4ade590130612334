"""The conditions of --fail-on, under which a finished job exits with status 3."""

import operator
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from typer import BadParameter

from gpuanom.cli.flags import with_flags
from gpuanom.errors import NoRowsError

if TYPE_CHECKING:
    from gpuanom.jobs.score import ScoreResult

_DRIFT = "drift"
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_LIMIT = re.compile(
    r"(rows|flagged|unscored|empty)([<>]=?)(?:(\d{1,18})|(\d{1,3}(?:\.\d{1,18})?|\.\d{1,18})%)", re.ASCII
)
_COLUMNS_NAMED = 10


class Condition(NamedTuple):
    text: str
    figure: str
    comparison: str = ""
    limit: Fraction = Fraction(0)
    is_share: bool = False

    def failure(self, result: "ScoreResult") -> str | None:
        """Why the job meets this condition, or None if it does not."""
        if self.figure == _DRIFT:
            names = list(dict.fromkeys(check["column"] for check in result.checks or ()))
            more = f" and {len(names) - _COLUMNS_NAMED:,} more" * (len(names) > _COLUMNS_NAMED)
            return f"These columns changed: {', '.join(names[:_COLUMNS_NAMED])}{more}." if names else None
        count = result.rows if self.figure == "rows" else result.manifest["rows"][self.figure]
        total = result.rows + count * (self.figure == "empty")
        share = Fraction(count, max(total, 1))
        if not _COMPARISONS[self.comparison](share if self.is_share else count, self.limit):
            return None
        if self.figure == "rows":
            return f"The number of rows is {count:,}."
        return f"The number of {self.figure} rows is {count:,} of {total:,} ({float(share):.2%})."

    def failure_without_rows(self, error: Exception) -> str | None:
        """Why a job that stopped with `error` meets this condition, or None if it does not."""
        if self.figure == "rows" and isinstance(error, NoRowsError) and _COMPARISONS[self.comparison](0, self.limit):
            return f"The number of rows is 0, so nothing was scored. {with_flags(str(error))}"
        return None


def parse_conditions(texts: Sequence[str], has_saved_model: bool) -> list[Condition]:
    conditions = [_parse("".join(part.lower().split())) for text in texts for part in text.split(",")]
    if not has_saved_model and any(condition.figure == _DRIFT for condition in conditions):
        raise _bad("drift compares the rows with a saved model, so it needs --model.")
    return list(dict.fromkeys(conditions))


def _parse(text: str) -> Condition:
    if text == _DRIFT:
        return Condition(text, _DRIFT)
    if not (match := _LIMIT.fullmatch(text)):
        raise _bad(
            f"{text!r} is not a condition. Write drift, or compare rows, flagged, unscored or empty with a whole "
            "number or a percentage, as in 'drift,flagged>3%,rows<500'. The quotes keep > and < from the shell."
        )
    figure, comparison, count, percentage = match.groups()
    if percentage and figure == "rows":
        raise _bad(f"{text!r} needs a number of rows, not a percentage.")
    if percentage and Fraction(percentage) > 100:
        raise _bad(f"{text!r} has a percentage above 100.")
    return Condition(text, figure, comparison, Fraction(count or Fraction(percentage) / 100), bool(percentage))


def _bad(message: str) -> BadParameter:
    return BadParameter(message, param_hint="--fail-on")

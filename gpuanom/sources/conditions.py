"""A condition picks rows, and rules out partitions and row groups by their bounds.

A condition has no `not`: the parser pushes negation down to the comparisons, where bounds can judge it. A missing
value, null or NaN, satisfies no comparison. That keeps pruning exact, since Parquet's statistics leave NaN out.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.errors import InputError
from gpuanom.inputs.arrow import stored_type
from gpuanom.sources.literals import ZONE, Literal, compare, is_text

# Tests that hold for opposite rows, among the rows that have a value.
OPPOSITE = {"equal": "not_equal", "less": "greater_equal", "greater": "less_equal", "like": "not_like"}
OPPOSITE |= {second: first for first, second in OPPOSITE.items()}

type ColumnOf = Callable[[str], pa.Array]
type BoundsOf = Callable[[str], pa.Array | None]


@dataclass(frozen=True)
class Comparison:
    column: str
    test: str  # A key of OPPOSITE.
    value: Literal | None  # None tests for a missing value. For "like", this is a regular expression.

    @property
    def is_local(self) -> bool:
        """Whether the value, if it is a time, depends on the column's zone."""
        return isinstance(self.value, str) and not ZONE.search(self.value)

    def mask(self, column_of: ColumnOf) -> pa.Array:
        return self._apply(self.test, column_of(self.column))

    def might_match(self, bounds_of: BoundsOf) -> bool:
        """`bounds_of` gives a column's least and greatest value, if they are known."""
        bounds = bounds_of(self.column)
        if bounds is None or (self.value is None and self.test == "equal"):
            return True
        # The order of text says nothing about the numbers that it spells, or about the patterns that it matches.
        is_unordered = "like" in self.test or (is_text(stored_type(bounds.type)) and not isinstance(self.value, str))
        if is_unordered and bounds[0] != bounds[1]:
            return True
        if self.test == "equal":
            return self._apply("less_equal", bounds)[0].as_py() and self._apply("greater_equal", bounds)[1].as_py()
        return any(self._apply(self.test, bounds).to_pylist())

    def comparisons(self) -> Iterator["Comparison"]:
        yield self

    def renamed(self, rename: Callable[[str], str]) -> "Comparison":
        return replace(self, column=rename(self.column))

    def complement(self) -> "Condition":
        """The condition that holds for all other rows, including those with a missing value."""
        opposite = replace(self, test=OPPOSITE[self.test])
        return opposite if self.value is None else Junction(False, (opposite, Comparison(self.column, "equal", None)))

    def _apply(self, test: str, values: pa.Array) -> pa.Array:
        if values.null_count == len(values):
            return pa.repeat(self.value is None and test == "equal", len(values))
        while values.type != stored_type(values.type):
            values = values.cast(stored_type(values.type))
        missing = pc.is_null(values, nan_is_null=True)
        if self.value is None:
            return missing if test == "equal" else pc.invert(missing)
        if "like" in test and not is_text(values.type):
            raise InputError(f"`where` can use like only on text, and the column {self.column!r} holds {values.type}.")
        try:
            if "like" in test:
                outcomes = pc.equal(pc.match_substring_regex(values, self.value), test == "like")
            else:
                outcomes = compare(values, test, self.value)
        except (pa.ArrowException, ArithmeticError, ValueError) as error:
            value = repr(self.value) if isinstance(self.value, str) else self.value
            raise InputError(
                f"`where` cannot compare the column {self.column!r} ({values.type}) with {value}: {error}"
            ) from error
        return pc.and_not_kleene(outcomes, missing)


@dataclass(frozen=True)
class Junction:
    needs_all: bool  # True for `and`, false for `or`.
    parts: tuple["Condition", ...]

    def mask(self, column_of: ColumnOf) -> pa.Array:
        return reduce(pc.and_ if self.needs_all else pc.or_, (part.mask(column_of) for part in self.parts))

    def might_match(self, bounds_of: BoundsOf) -> bool:
        return (all if self.needs_all else any)(part.might_match(bounds_of) for part in self.parts)

    def comparisons(self) -> Iterator[Comparison]:
        for part in self.parts:
            yield from part.comparisons()

    def renamed(self, rename: Callable[[str], str]) -> "Junction":
        return Junction(self.needs_all, tuple(part.renamed(rename) for part in self.parts))

    def complement(self) -> "Junction":
        return Junction(not self.needs_all, tuple(part.complement() for part in self.parts))


type Condition = Comparison | Junction

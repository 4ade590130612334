"""`--where`: a condition that picks rows, and that rules out partitions and row groups by their bounds.

A missing value, null or NaN, satisfies no comparison. That keeps pruning exact, since statistics leave NaN out.
"""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import reduce
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_number, plain_numbers, stored_type

_TESTS = {ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.LtE: "less_equal"}
_TESTS |= {ast.Gt: "greater", ast.GtE: "greater_equal", ast.Is: "equal", ast.IsNot: "not_equal"}
_OPPOSITE = {"equal": "not_equal", "less": "greater_equal", "greater": "less_equal"}
_OPPOSITE |= {second: first for first, second in _OPPOSITE.items()}
_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {second: first for first, second in _MIRRORED.items()}
_SPELLINGS = {"=": "==", "<>": "!=", "null": "None", "none": "None", "true": "True", "false": "False"}
_SPELLINGS |= {word: word for word in ("and", "or", "not", "in", "is")}
_TOKEN = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"{2})*"|`[^`]*`|[<>!=]=|<>|=|(?<![\w.])0+(?=\d)|(?<![\w.])[^\W\d]\w*""")


@dataclass(frozen=True)
class Comparison:
    column: str
    test: str  # a function of pyarrow.compute
    value: Any  # None tests for a missing value

    def mask(self, column_of: Callable[[str], pa.Array]) -> pa.Array:
        return self._apply(self.test, column_of(self.column))

    def might_match(self, bounds_of: Callable[[str], pa.Array | None]) -> bool:
        """`bounds_of` gives a column's least and greatest value, if they are known."""
        bounds = bounds_of(self.column)
        if bounds is None or (self.value is None and self.test == "equal"):
            return True
        if self.test == "equal":
            return self._apply("less_equal", bounds)[0].as_py() and self._apply("greater_equal", bounds)[1].as_py()
        return any(self._apply(self.test, bounds).to_pylist())

    def comparisons(self) -> Iterator["Comparison"]:
        yield self

    def renamed(self, rename: Callable[[str], str]) -> "Comparison":
        return replace(self, column=rename(self.column))

    def _apply(self, test: str, values: pa.Array) -> pa.Array:
        if values.null_count == len(values):
            return pa.repeat(self.value is None and test == "equal", len(values))
        kind = stored_type(values.type)
        values = plain_numbers(values) if is_number(kind) and not pa.types.is_decimal(kind) else values.cast(kind)
        present = pc.invert(pc.is_null(values, nan_is_null=True))
        if self.value is None:
            return pc.invert(present) if test == "equal" else present
        try:
            return pc.and_kleene(present, pc.call_function(test, self._operands(values)))
        except (pa.ArrowException, ArithmeticError) as error:
            raise InputError(f"--where cannot compare {self.column!r} ({values.type}) with {self.value!r}.") from error

    def _operands(self, values: pa.Array) -> list[Any]:
        kind, value = values.type, pa.scalar(self.value)
        if pa.types.is_timestamp(kind) and isinstance(self.value, str):
            if re.search(r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$", self.value):
                return [values, value.cast(pa.timestamp("us", kind.tz or "UTC"))]
            moment = value.cast(pa.timestamp("us"))
            return [values, pc.assume_timezone(moment, kind.tz) if kind.tz else moment]
        if pa.types.is_decimal(kind):
            exact = pa.scalar(Decimal(str(self.value)))
            common = pa.decimal256(76, max(kind.scale, exact.type.scale))
            return [values.cast(common), exact.cast(common)]
        if isinstance(self.value, str) or not is_number(kind):
            if not isinstance(self.value, str):
                raise pa.ArrowTypeError("a number for a column that holds none")
            return [values, value.cast(kind)]
        if pa.types.is_integer(kind) and isinstance(self.value, int):
            return [values, pa.scalar(int(self.value), kind if kind == pa.uint64() and self.value >= 0 else pa.int64())]
        # A float32 column is compared with the float32 that the literal spells, so that `x = 0.1` finds its rows.
        kind = kind if kind == pa.float32() else pa.float64()
        return [values.cast(kind, safe=False), pa.scalar(float(self.value), kind)]


@dataclass(frozen=True)
class Junction:
    needs_all: bool
    parts: tuple["Condition", ...]

    def mask(self, column_of: Callable[[str], pa.Array]) -> pa.Array:
        return reduce(pc.and_ if self.needs_all else pc.or_, (part.mask(column_of) for part in self.parts))

    def might_match(self, bounds_of: Callable[[str], pa.Array | None]) -> bool:
        return (all if self.needs_all else any)(part.might_match(bounds_of) for part in self.parts)

    def comparisons(self) -> Iterator[Comparison]:
        for part in self.parts:
            yield from part.comparisons()

    def renamed(self, rename: Callable[[str], str]) -> "Junction":
        return Junction(self.needs_all, tuple(part.renamed(rename) for part in self.parts))


Condition: TypeAlias = Comparison | Junction


def parse_where(text: str) -> Condition:
    """The condition that `text` spells, in Python's or SQL's manner. Nothing in it is ever run."""
    names: list[str] = []

    def as_python(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] in "'\"":  # as in SQL, a quote is doubled and a backslash is itself
            return f"({token[1:-1].replace(2 * token[0], token[0])!r})"
        if token.casefold() in _SPELLINGS or not (token[0] in "`_" or token[0].isalpha()):
            return _SPELLINGS.get(token.casefold(), token.lstrip("0"))
        names.append(token.strip("`"))
        return f" _{len(names) - 1} "

    try:
        return _condition(ast.parse(f"({_TOKEN.sub(as_python, text)})", mode="eval").body, names, False)
    except (SyntaxError, ValueError, KeyError, RecursionError) as error:
        raise InputError(
            f"Cannot read --where {text!r}. Compare columns with values, joined by and, or and not, as in "
            "\"fare > 0 and (zone in (1, 2) or `pay type` = 'cash')\". Text and dates need quotes."
        ) from error


def _condition(node: ast.expr, names: list[str], negated: bool) -> Condition:
    """Negation is pushed down to the comparisons, where bounds can judge it."""
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            return _condition(operand, names, not negated)
        case ast.BoolOp(operator, values):
            parts = tuple(_condition(value, names, negated) for value in values)
            return Junction(isinstance(operator, ast.And) != negated, parts)
        case ast.Name():
            return _comparison(node, "not_equal", ast.Constant(0), names, negated)
        case ast.Compare(left, [ast.In() | ast.NotIn() as operator], [right]):
            negated ^= isinstance(operator, ast.NotIn)
            if choices := getattr(right, "elts", [right]):
                return Junction(negated, tuple(_comparison(left, "equal", one, names, negated) for one in choices))
        case ast.Compare(left, operators, rights):
            links = zip([left, *rights], operators, rights, strict=False)
            return Junction(
                not negated, tuple(_comparison(a, _TESTS[type(op)], b, names, negated) for a, op, b in links)
            )
    raise ValueError(node)


def _comparison(left: ast.expr, test: str, right: ast.expr, names: list[str], negated: bool) -> Comparison:
    if not isinstance(left, ast.Name):
        left, test, right = right, _MIRRORED.get(test, test), left
    value = ast.literal_eval(right)
    is_literal = isinstance(value, int | float | str) or (value is None and test in ("equal", "not_equal"))
    if not (isinstance(left, ast.Name) and is_literal):
        raise ValueError(left)
    return Comparison(names[int(left.id[1:])], _OPPOSITE[test] if negated else test, value)

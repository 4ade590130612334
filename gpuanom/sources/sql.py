"""Translating sqlglot's syntax tree into a `Condition`. Anything that cannot be translated raises ValueError."""

from __future__ import annotations

import re
from decimal import Decimal
from itertools import pairwise

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.parser import Parser
from sqlglot.tokens import Token, Tokenizer, TokenType

from gpuanom.sources.conditions import OPPOSITE, Comparison, Condition, Junction
from gpuanom.sources.literals import Literal, as_number

_TESTS: dict[type, str] = {exp.EQ: "equal", exp.NEQ: "not_equal", exp.LT: "less", exp.LTE: "less_equal"}
_TESTS |= {exp.GT: "greater", exp.GTE: "greater_equal"}
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal"}
_KEYWORDS = {"and", "or", "not", "in", "is", "null", "true", "false", "between", "like", "ilike"}
_KEYWORDS_BEFORE_TEXT = {"date", "time", "timestamp", "timestamptz", "escape"}


class _Tokenizer(Tokenizer):
    """Both kinds of quotes enclose text, and backticks enclose a name. A backslash is an ordinary character."""

    QUOTES = ["'", '"']  # noqa: RUF012
    STRING_ESCAPES = ["'", '"']  # noqa: RUF012
    IDENTIFIERS = ["`"]  # noqa: RUF012


def parse_condition(text: str) -> Condition:
    try:
        # DuckDB's dialect adds numbers such as 1_000.
        trees = Parser().parse(_with_names(_Tokenizer("duckdb").tokenize(text)), text)
    except SqlglotError as error:
        found = getattr(error, "errors", None)
        raise ValueError(f"it is not valid near {found[0]['highlight']!r}" if found else "a quote is open") from error
    if len(trees) != 1 or trees[0] is None:
        raise ValueError("it must be one condition")
    return _condition(trees[0], negated=False)


def _with_names(tokens: list[Token]) -> list[Token]:
    """Make every word that is not one of our few keywords a name, so that a column may be called `order` or `end`."""
    for token, following in pairwise([*tokens, None]):
        assert token is not None
        word, is_quoted = token.text.lower(), token.token_type in (TokenType.STRING, TokenType.IDENTIFIER)
        is_before_text = following is not None and following.token_type == TokenType.STRING
        if is_quoted or word in _KEYWORDS or (word in _KEYWORDS_BEFORE_TEXT and is_before_text):
            continue
        if word == "none":
            token.token_type = TokenType.NULL
        elif word.isidentifier():
            token.token_type = TokenType.IDENTIFIER
    # Python's `x == None` asks for the missing values, whereas SQL's `x = null` is never true.
    for token, following in pairwise(list(tokens)):
        is_none = following.token_type == TokenType.NULL and following.text.lower() == "none"
        if is_none and token.token_type in (TokenType.EQ, TokenType.NEQ):
            if token.token_type == TokenType.NEQ:
                tokens.insert(tokens.index(following), Token(TokenType.NOT, "not"))
            token.token_type = TokenType.IS
    return tokens


def _condition(node: exp.Expr, negated: bool) -> Condition:
    """The rows for which `node` is true or, if `negated`, false. As in SQL, it is neither for a null."""
    negated ^= bool(node.args.get("negate"))
    match node:
        case exp.Paren():
            return _condition(node.this, negated)
        case exp.Not():
            return _condition(node.this, not negated)
        case exp.And() | exp.Or():
            parts = tuple(_condition(part, negated) for part in node.flatten())
            return Junction(isinstance(node, exp.And) != negated, parts)
        case exp.Column():
            return _comparison(node, "not_equal", exp.false(), negated)
        case exp.Is():
            holds = _is(node.this, node.expression)
            return holds.complement() if negated else holds
        case exp.In() if node.expressions:
            return Junction(negated, tuple(_comparison(node.this, "equal", one, negated) for one in node.expressions))
        case exp.Between() if not node.args.get("symmetric"):
            ends = ("greater_equal", node.args["low"]), ("less_equal", node.args["high"])
            return Junction(not negated, tuple(_comparison(node.this, test, end, negated) for test, end in ends))
        case exp.Like() | exp.ILike():
            return _like(node, None, negated)
        case exp.Escape(this=exp.Like() | exp.ILike() as like):
            return _like(like, node.expression.name, negated ^ bool(like.args.get("negate")))
        case _ if type(node) in _TESTS:
            operands, tests = _chain(node)
            links = zip(operands, tests, operands[1:], strict=False)
            return Junction(not negated, tuple(_comparison(*link, negated) for link in links))
    raise ValueError(f"{node.sql()} is not a comparison")


def _chain(node: exp.Expr) -> tuple[list[exp.Expr], list[str]]:
    """The operands of `0 < x <= 5` and the tests between them, from left to right."""
    if type(node) not in _TESTS:
        return [node], []
    (left, left_tests), (right, right_tests) = _chain(node.this), _chain(node.expression)
    return left + right, [*left_tests, _TESTS[type(node)], *right_tests]


def _is(subject: exp.Expr, what: exp.Expr) -> Condition:
    if type(subject) in _TESTS:
        raise ValueError(f"{subject.sql()} needs parentheses")
    if isinstance(what, exp.Boolean):
        return _condition(subject, negated=not what.this)
    if not isinstance(what, exp.Null):
        raise ValueError("only null, true or false can follow is")
    if isinstance(subject.unnest(), exp.Column):
        return Comparison(_name(subject), "equal", None)
    return Junction(False, (_condition(subject, False), _condition(subject, True))).complement()


def _comparison(left: exp.Expr, test: str, right: exp.Expr, negated: bool) -> Condition:
    if isinstance(right.unnest(), exp.Column) and not isinstance(left.unnest(), exp.Column):
        left, test, right = right, _MIRRORED.get(test, test), left
    name, value = _name(left), _literal(right)
    if value is None:  # No row is both missing and present.
        return Junction(True, (Comparison(name, "equal", None), Comparison(name, "not_equal", None)))
    return Comparison(name, OPPOSITE[test] if negated else test, value)


def _like(node: exp.Expr, escape: str | None, negated: bool) -> Condition:
    pattern, wildcards = _literal(node.expression), {"%": ".*", "_": "."}
    if not isinstance(pattern, str) or (escape is not None and len(escape) != 1):
        raise ValueError("like takes a pattern in quotes, and one character after escape")
    pieces = re.findall(f"{re.escape(escape)}.|." if escape else ".", pattern, re.DOTALL)
    regex = "".join(wildcards.get(piece, re.escape(piece[-1])) for piece in pieces)
    flags = "si" if isinstance(node, exp.ILike) else "s"
    return Comparison(_name(node.this), "not_like" if negated else "like", f"(?{flags})^{regex}$")


def _name(node: exp.Expr) -> str:
    column = node.unnest()
    if not isinstance(column, exp.Column) or column.table:
        raise ValueError(f"{node.sql()} is not a column's name")
    return column.name


def _literal(node: exp.Expr) -> Literal | None:
    match node.unnest():
        case exp.Null():
            return None
        case exp.Boolean(this=truth):
            return Decimal(truth)
        case exp.Literal() as literal:
            return literal.name if literal.is_string else as_number(literal.name)
        case exp.Neg(this=operand) if isinstance(number := _literal(operand), Decimal):
            return number.copy_negate()  # Unlike `-number`, this never rounds.
        case exp.Cast(this=exp.Literal(is_string=True) as literal) as cast if cast.is_type(
            *exp.DataType.TEMPORAL_TYPES
        ):
            return re.split("[ T]", literal.name)[0] if cast.is_type("date") else literal.name
    raise ValueError(f"{node.sql()} is not a value")

"""The `where` option: SQL text, parsed by sqlglot, as a `Condition`."""

from gpuanom.errors import InputError
from gpuanom.sources.conditions import Condition

__all__ = ["Condition", "parse_where"]


def parse_where(text: str) -> Condition:
    """The condition that `text` spells. Nothing in it is ever run."""
    if not isinstance(text, str):
        raise InputError(f'`where` must be text, such as "fare > 0", not {text!r}.')
    from gpuanom.sources.sql import parse_condition  # Only a job with a condition waits for sqlglot to load.

    try:
        return parse_condition(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(
            f"Cannot read `where` {text!r}: {cause}. Compare columns with values, and join the comparisons with and, "
            "or and not, as in \"fare > 0 and (zone in (1, 2) or `pay type` = 'cash')\". Text and dates need quotes."
        ) from error

"""Rewriting the Python keywords in a library message as the flags of the running command."""

import re
from collections.abc import Iterable
from typing import Any

# Quoted text is matched first and left alone, because it is the user's own: a column name, or a condition.
_QUOTED_OR_KEYWORD = re.compile(
    r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")|`(?P<keyword>\w+)(?:=(?P<value>[^`]+))?`"""
)
_FUNCTION = re.compile(r"`gpuanom\.(fit|score|evaluate)`")
_options: dict[str, Any] = {}  # the running command's options, by Python keyword


def use_flags_of(parameters: Iterable[Any]) -> None:
    """Record the parameters of the command that is about to run."""
    options = [parameter for parameter in parameters if parameter.opts[0].startswith("--")]
    _options.clear()
    _options.update({option.opts[0][2:].replace("-", "_"): option for option in options})
    _options.update({option.name: option for option in options})


def with_flags(message: str) -> str:
    """Rewrite `max_rows` as --max-rows, `cluster="none"` as --cluster none, and `report=False` as --no-report."""
    return _QUOTED_OR_KEYWORD.sub(_as_flag, _FUNCTION.sub(r"gpuanom \1", message))


def _as_flag(match: re.Match[str]) -> str:
    option, value = _options.get(match["keyword"]), match["value"]
    if option is None:
        return match[0]
    if value == "False" and option.secondary_opts:
        return option.secondary_opts[0]
    return option.opts[0] if value in (None, "True") else " ".join((option.opts[0], value.strip("'\"")))

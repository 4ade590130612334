"""The options that several commands share."""

import ast
import re
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

_FITTING, _RUNNING = "Fitting", "Where it runs"
_CREDENTIAL = re.compile("key|secret|token|password|user")  # Its value stays text even if it is all digits.

Inputs = Annotated[
    list[str],
    Argument(metavar="INPUT...", help="Parquet or CSV files, folders, globs or URLs, or a Delta or Iceberg table."),
]
Where = Annotated[str | None, Option(metavar="EXPR", help='Only these rows, as in "year = 2023 and fare > 0".')]
StorageOptions = Annotated[list[str] | None, Option("--storage-option", metavar="NAME=VALUE", help="For fsspec.")]
# cli/answers.py acts on this option, so a command only has to accept it and return its answer.
Json = Annotated[bool, Option("--json", help="Print one JSON object, and send all other output to standard error.")]


def _fitting(metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text, rich_help_panel=_FITTING)


Detector = Annotated[list[str] | None, _fitting("A,B", "One or more of iforest (default), eif, lof, kde, glosh, knn.")]
Params = Annotated[list[str] | None, _fitting("NAME=VALUE", "A parameter of the detector.", "--param")]
Columns = Annotated[list[str] | None, _fitting("A,B", "Score exactly these columns (names or globs).")]
Exclude = Annotated[list[str] | None, _fitting("GLOB", "Do not score these columns.")]
Categorical = Annotated[list[str] | None, _fitting("A,B", "Score these columns as categories, as text is.")]
By = Annotated[list[str] | None, _fitting("KEY,KEY", "Judge each row against its group, as in device,hour(ts).")]
Contamination = Annotated[str | None, _fitting("SHARE", "The share of rows to flag (0.01 by default), or auto.")]
Seed = Annotated[int | None, _fitting("N", "Decides the sample and the trees (0 by default).")]
ReferenceRows = Annotated[str | None, _fitting("N|all", "Rows that a neighbour detector compares with (262144).")]
Pca = Annotated[int | None, _fitting("N", "Give a neighbour detector N principal components.")]

Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="What computes the scores.", rich_help_panel=_RUNNING)]
Threads = Annotated[
    int | None, Option(metavar="N", help="The number of cores to use (all by default).", rich_help_panel=_RUNNING)
]
Cluster = Annotated[
    str,
    Option(
        metavar="auto|local|cuda|none|ADDRESS",
        help="A Dask cluster to start or join. auto is cuda for a large table on several GPUs.",
        rich_help_panel=_RUNNING,
    ),
]


def value_of(text: str) -> Any:
    """A number, boolean, None or other literal if `text` spells one, else the text."""
    words = {"true": True, "false": False, "inf": float("inf")}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def pairs(texts: list[str] | None) -> dict[str, Any]:
    for text in texts or ():
        if "=" not in text:
            raise BadParameter("Each --param and --storage-option must be NAME=VALUE.")  # It may hold a secret.
    split = (text.split("=", 1) for text in texts or ())
    return {name: value if _CREDENTIAL.search(name) else value_of(value) for name, value in split}


def names(texts: list[str] | None) -> list[str] | None:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()] if texts else None


def fit_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The model options that a command was given, as the keywords of `gpuanom.fit`."""
    parsers: dict[str, Any] = {"detector": names, "params": pairs, "columns": names, "exclude": names, "seed": int}
    parsers |= {"contamination": value_of, "reference_rows": value_of, "pca": int, "categorical": names, "by": names}
    return {name: parse(arguments[name]) for name, parse in parsers.items() if arguments.get(name) not in (None, [])}

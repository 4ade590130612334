"""Which columns are scored, as numbers or as categories, and why the others are not."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.core.names import as_names, matching
from gpuanom.core.threads import parallel_map
from gpuanom.errors import InputError
from gpuanom.inputs.arrow import is_moment, is_nested, is_number, is_text, plain_numbers
from gpuanom.model import fields as readers
from gpuanom.model.calendars import DATE_PATTERN, MONTH_PATTERN, is_calendar
from gpuanom.model.columns import Columns, Levels
from gpuanom.model.fields import Field, as_text, columns_of, is_number_list, leaves, matches, read_fields
from gpuanom.model.fitted_types import FittedTypes, fitted_field
from gpuanom.model.group_keys import parse_keys
from gpuanom.model.keys import MISSING_KEY, keys_of
from gpuanom.model.options import FitOptions
from gpuanom.model.spellings import with_spellings

NUMBER, CATEGORY, TEXT_NUMBER = "scored", "scored as a category", "scored as a number"
GROUP_KEY = "a group key"
HEAD_ROWS = 1000
MOST_CODES = 32

_LIST = "a list of numbers, scored only if chosen"
_AMOUNTS = "amounts written as text; store them as numbers"
_IDENTIFIER, _BATCH_LABEL = "named like an identifier", "labels the batch or file"
_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: \d+")
_NUMBERED = "account|booking|customer|invoice|order|phone|product|receipt|serial|session|ticket|transaction|user"
ID_NAME = re.compile(
    rf"(?i:(.*[\W_])?(id|uuid|guid)|({_NUMBERED})[\W_]?(id|no|nr|num|number|key)|id[\W_].*)|.*[a-z0-9](ID|Id)"
)
_AMOUNT_PATTERN = r"^\s*[-+(]?([$€£¥] ?-?[\d.,]+|[\d.,]+ ?[$€£¥%]|[\d.]+,\d\d?)\)?\s*$"
_BATCH_NAME = re.compile(
    r"((source|src|input)[\W_]?)?(batch|file|run|ingest(ion)?|snapshot|export|extract|partition)"
    r"([\W_]?(id|name|label|path|key|no|number))?|(load|job|etl)[\W_]?id",
    re.IGNORECASE,
)
_FEWEST_COUNTED_STEPS, _LONGEST_CATEGORY_BYTES, _FEWEST_FILE_ROWS = 20, 256, 10
_MOSTLY = 0.95


def is_scored(role: str) -> bool:
    return role in (NUMBER, CATEGORY, TEXT_NUMBER)


def describe_role(role: str) -> str:
    return role if is_scored(role) or role == GROUP_KEY else f"not scored: {role}"


class Choice:
    """Decides each column's role in two steps: by its name, type and first rows, and then by the fitting sample.

    `set_aside` gives the reason for fields that the source knows to be no data, such as partition keys.
    `read_head` reads about `HEAD_ROWS` rows of some fields' columns from the start of the table.
    """

    def __init__(
        self,
        schema: pa.Schema,
        set_aside: Mapping[str, str],
        options: FitOptions,
        read_head: Callable[[list[Field]], list[pa.RecordBatch]],
    ) -> None:
        self._leaves = {field.name: (field, kind) for field, kind in leaves(schema)}
        if len(self._leaves) < len(list(leaves(schema))):
            names = [field.name for field, _ in leaves(schema)]
            raise InputError(f"A column and a struct's field are both named {max(names, key=names.count)!r}.")
        self._schema, self.keys = schema, parse_keys(as_names(options.by) or (), schema)
        chosen, self._categorical = (
            self._named(options.columns, "columns"),
            self._named(options.categorical, "categorical"),
        )
        self._forced = chosen | self._categorical
        self.roles = {name: set_aside.get(name) or _by_type(own, kind) for name, (own, kind) in self._leaves.items()}
        if options.columns is not None:
            self.roles = dict.fromkeys(self.roles, "not among the chosen columns")
        self.roles |= {key.field.name: GROUP_KEY for key in self.keys}
        self.roles |= dict.fromkeys(self._forced, NUMBER) | dict.fromkeys(
            self._named(options.exclude, "exclude"), "excluded"
        )
        self._widths: dict[str, int] = {}
        for name in self._forced & set(self._candidates):
            kind = self._leaves[name][1]
            if is_nested(kind) and (name in self._categorical or not is_number_list(kind)):
                raise InputError(f"Column {name!r} holds {kind}, which cannot be scored. Leave it out.")
        if self._candidates:
            head = read_head(self._read_fields)
            self.roles |= {name: role for name in self._candidates if (role := self._by_head(name, head))}

    @property
    def inputs(self) -> list[str]:
        """The table's columns that the sample must hold."""
        return columns_of(self._read_fields)

    @property
    def width(self) -> int:
        """The most features that the model will have."""
        return sum(self._widths.get(name, 1) for name in self._candidates)

    @property
    def lists(self) -> list[str]:
        """The lists of numbers that were left out only because they were not chosen."""
        return [name for name, role in self.roles.items() if role == _LIST]

    def settle(self, sample: Sequence[pa.RecordBatch], files: np.ndarray) -> tuple[Columns, list[pa.RecordBatch]]:
        """Finish `roles`, and give the features and the sample in their types. `files` holds each row's file."""
        names, self.keys = self._candidates, tuple(key.settled(sample) for key in self.keys)
        seen = {name: _Sampled(self._leaves[name][0], sample, files) for name in names}
        self.roles |= dict(zip(names, parallel_map(lambda name: self._by_sample(name, seen[name]), names), strict=True))
        # In order of name, so that the order of columns in the files cannot change a model.
        names = sorted(self._candidates, key=lambda name: (name.casefold(), name))
        numbers = tuple(field for name in names if self.roles[name] != CATEGORY for field in self._fields(name))
        categories = tuple(self._leaves[name][0] for name in names if self.roles[name] == CATEGORY)
        labels: dict[str, list[Field]] = {name: [] for name in sorted(self.inputs)}
        for label in dict.fromkeys([*categories, *(key.field for key in self.keys if not key.time_part)]):
            labels[label.path[0]].append(label)
        schema = pa.schema(fitted_field(self._schema.field(name), own, sample) for name, own in labels.items())
        typed = list(map(FittedTypes.of(schema, numbers, categories, self.keys).applied, sample))
        return Columns(
            numbers,
            categories,
            tuple(Levels.of(_Sampled(field, typed, files).keys) for field in categories),
            frozenset(name for name in names if self.roles[name] == TEXT_NUMBER),
            pa.schema(with_spellings(field, labels[field.name], typed) for field in schema),
        ), typed

    @property
    def _candidates(self) -> list[str]:
        return [name for name, role in self.roles.items() if is_scored(role)]

    @property
    def _read_fields(self) -> list[Field]:
        return [self._leaves[name][0] for name in self._candidates] + [key.field for key in self.keys]

    def _named(self, patterns: str | Sequence[str] | None, option: str) -> set[str]:
        """A struct's name stands for all of its fields."""
        below: dict[str, list[str]] = {}
        for name, (field, _) in self._leaves.items():
            for depth in range(len(field.path)):
                below.setdefault(".".join(field.path[: depth + 1]), []).append(name)
        return {leaf for name in matching(as_names(patterns) or (), list(below), f"`{option}`") for leaf in below[name]}

    def _fields(self, name: str) -> list[Field]:
        field, width = self._leaves[name][0], self._widths.get(name)
        return [Field(f"{name}[{index}]", field.path, (index, width)) for index in range(width)] if width else [field]

    def _by_head(self, name: str, head: list[pa.RecordBatch]) -> str | None:
        field, kind = self._leaves[name]
        arrays = [read_fields(chunk, [field])[0] for chunk in head]
        if is_number_list(kind):
            lengths = (pc.list_value_length(own).drop_null() for own in arrays if is_number_list(own.type))
            self._widths[name] = next((own[0].as_py() for own in lengths if len(own)), 0)
            return None if self._widths[name] else "holds no values in its first rows"
        if name in self._forced:
            return None
        sizes = [pc.sum(pc.binary_length(as_text(own))).as_py() or 0 for own in arrays if is_text(own.type)]
        if sum(sizes) > _LONGEST_CATEGORY_BYTES * sum(map(len, arrays)):
            return "long text"
        return "counts the rows" if all(is_number(own.type) for own in arrays) and _counts_rows(arrays) else None

    def _by_sample(self, name: str, seen: "_Sampled") -> str:
        kind, short_name, is_forced = self._leaves[name][1], seen.field.path[-1], name in self._forced
        if name in self._categorical:
            return CATEGORY
        if name in self._widths:
            return NUMBER
        if not is_forced and seen.is_empty:
            return "holds no values"
        is_identifier = not is_forced and bool(ID_NAME.fullmatch(short_name))
        if not seen.has_numbers and not is_forced and seen.share(DATE_PATTERN) >= _MOSTLY:
            return "a date or time"
        is_numeric = seen.has_numbers or not is_text(kind) or seen.spells_quantities
        if not is_forced:
            if is_calendar(short_name, lambda: seen.numbers) or seen.share(MONTH_PATTERN) >= _MOSTLY:
                return "part of a date"
            if _BATCH_NAME.fullmatch(short_name) and is_numeric and not (seen.numbers % 1).any():
                return _BATCH_LABEL
        if is_numeric and not is_identifier:
            return NUMBER if seen.has_numbers or not is_text(kind) else TEXT_NUMBER
        if is_forced:
            return CATEGORY
        counts = seen.counts
        if is_numeric and len(counts) > min(MOST_CODES, counts.sum() / 10):
            return _IDENTIFIER
        if len(counts) > counts.sum() / 2 or np.count_nonzero(counts == 1) > counts.sum() / 4:
            return _AMOUNTS if seen.share(_AMOUNT_PATTERN) >= _MOSTLY else "nearly unique text"
        return _BATCH_LABEL if _BATCH_NAME.fullmatch(short_name) or seen.follows_files else CATEGORY


@dataclass
class _Sampled:
    """One field's values in the fitting sample."""

    field: Field
    sample: Sequence[pa.RecordBatch]
    files: np.ndarray

    @cached_property
    def arrays(self) -> list[pa.Array]:
        """Writers give a column without values whatever type they like, so such chunks are left out."""
        arrays = (read_fields(chunk, [self.field])[0] for chunk in self.sample)
        return [own for own in arrays if own.null_count < len(own)]

    @property
    def is_empty(self) -> bool:
        return all(pc.all(own.is_null(nan_is_null=True)).as_py() for own in self.arrays)

    @cached_property
    def has_numbers(self) -> bool:
        return any(is_number(own.type) or is_moment(own.type) for own in self.arrays)

    @property
    def numbers(self) -> np.ndarray:
        """The values that are finite numbers, or that spell them."""
        values = np.concatenate(
            [
                plain_numbers(readers.as_numbers(own, self.field.name, True)).to_numpy(zero_copy_only=False)
                for own in self.arrays
            ]
        )
        return values[np.isfinite(values)].astype(np.float64)

    @cached_property
    def keys(self) -> np.ndarray:
        return np.concatenate([keys_of(read_fields(chunk, [self.field])[0]) for chunk in self.sample])

    @cached_property
    def counts(self) -> np.ndarray:
        return np.unique(self.keys[self.keys != MISSING_KEY], return_counts=True)[1]

    @property
    def spells_quantities(self) -> bool:
        """Whether the texts are numbers, but not codes such as postcodes with a leading zero or telephone numbers."""
        return (
            self.share(readers.NUMBER_PATTERN) >= _MOSTLY
            and self.share(r"^\s*0\d+\s*$") < 0.001
            and self.share(r"^\s*\+[1-9]\d{9,14}\s*$") < _MOSTLY
        )

    @property
    def follows_files(self) -> bool:
        """Whether every file holds one value throughout, so that the next file may well hold a new one."""
        keys, files = self.keys[self.keys != MISSING_KEY], self.files
        if len(keys) < len(files):
            return False
        is_same_file = files[1:] == files[:-1]
        is_telling = len(self.counts) == 1 or is_same_file.mean() >= 1 - 1 / _FEWEST_FILE_ROWS
        return bool(is_telling and (keys[1:] == keys[:-1])[is_same_file].all())

    def share(self, pattern: str) -> float:
        """Of the texts that are not blank, the share that match `pattern`."""
        if not any(is_text(own.type) for own in self.arrays):
            return 0.0
        texts, counts = self._distinct_texts
        return float(counts[matches(texts, pattern).to_numpy(zero_copy_only=False)].sum() / max(counts.sum(), 1))

    @cached_property
    def _distinct_texts(self) -> tuple[pa.Array, np.ndarray]:
        texts = pa.chunked_array([as_text(own) for own in self.arrays if is_text(own.type)], pa.large_string())
        distinct = pc.value_counts(texts)
        distinct = distinct.filter(pc.invert(matches(distinct.field("values"), readers.BLANK_PATTERN)))
        return distinct.field("values"), distinct.field("counts").to_numpy()


def _by_type(field: Field, kind: pa.DataType) -> str:
    """`NUMBER` stands for any scored role until the sample has been seen."""
    if _INDEX_NAME.fullmatch(field.name):
        return "a pandas index"
    if kind == pa.null():
        return "holds no values"
    if is_number(kind) or is_text(kind):
        return NUMBER
    if pa.types.is_nested(kind):
        return _LIST if is_number_list(kind) else "nested"
    return "a date or time" if is_moment(kind) else f"holds {kind}"


def _counts_rows(arrays: list[pa.Array]) -> bool:
    """Whether the values are whole numbers that rise by one per row within each array."""
    with np.errstate(invalid="ignore", over="ignore"):
        columns = [plain_numbers(own).to_numpy(zero_copy_only=False).astype(np.float64) for own in arrays]
        rises = all((np.diff(own) == 1).all() and own[0] % 1 == 0 for own in columns if len(own))
    return rises and sum(len(own) - 1 for own in columns) >= _FEWEST_COUNTED_STEPS

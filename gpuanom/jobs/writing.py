"""Writing score files, in the encodings that cost least."""

import base64
import errno
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuanom.core.storage import Location
from gpuanom.sources.reading import MOST_BATCH_ROWS, Batch, positions_of
from gpuanom.sources.schema import Column

_SCORE_FIELDS = [
    pa.field("source_file", pa.dictionary(pa.int32(), pa.string()), nullable=False),
    pa.field("source_row", pa.int64(), nullable=False),
    pa.field("anomaly_score", pa.float64()),
    pa.field("is_anomaly", pa.bool_(), nullable=False),
    pa.field("missing_count", pa.int32(), nullable=False),
]
_OUR_NAMES = {field.name for field in _SCORE_FIELDS} | {"rank", "reasons", "pattern", "hint"}
_GROUP_ROWS, _GROUP_BYTES = 1 << 17, 1 << 25
_ZEROS = np.zeros(2 * MOST_BATCH_ROWS, np.int32)  # more than the rows of any run of batches


def output_names(names: Sequence[str]) -> list[str]:
    """The input's column names, with the prefix `input_` on any that gpuanom uses for its own columns."""
    taken, renamed = _OUR_NAMES | {name.casefold() for name in names}, []
    for name in names:
        clashes = name.casefold() in _OUR_NAMES
        while clashes and name.casefold() in taken:
            name = f"input_{name}"
        renamed.append(name)
    return renamed


def scores_schema(carried: Sequence[Column]) -> pa.Schema:
    names = output_names([column.name for column in carried])
    return pa.schema([*_SCORE_FIELDS, *zip(names, (column.type for column in carried), strict=True)])


def scores_table(
    schema: pa.Schema,
    batches: Sequence[Batch],
    scores: np.ndarray,
    threshold: float,
    missing: np.ndarray,
    only_flagged: bool,
    has_unscored: bool,
) -> pa.Table:
    """The output rows for `batches`. NaN in `scores` becomes null."""
    names: dict[str, int] = {}
    owners = np.array([names.setdefault(batch.piece.file.name, len(names)) for batch in batches], np.int32)
    lengths, positions, flags = [len(batch.positions) for batch in batches], positions_of(batches), scores > threshold
    carried = list(map(pa.chunked_array, zip(*(batch.carried for batch in batches), strict=True)))
    if only_flagged:
        kept = np.flatnonzero(flags)
        files = owners[np.searchsorted(np.cumsum(lengths), kept, "right")]
        positions, scores, flags, missing = (own[kept] for own in (positions, scores, flags, missing))
        carried = [own.take(kept) for own in carried]
    else:
        files = np.repeat(owners, lengths) if len(names) > 1 else _ZEROS

    # Arrow's conversions would each give up the GIL several times, which is slow when many threads want it.
    def column(index: int, values: np.ndarray, validity: pa.Buffer | None = None) -> pa.Array:
        return pa.Array.from_buffers(schema[index].type, len(scores), [validity, pa.py_buffer(values)])

    paths = pa.array(list(names), pa.string())
    columns = [
        pa.DictionaryArray.from_buffers(schema[0].type, len(scores), [None, pa.py_buffer(files)], paths),
        column(1, np.ascontiguousarray(positions, np.int64)),
        column(2, scores, pa.py_buffer(_bits(~np.isnan(scores))) if has_unscored else None),
        column(3, _bits(flags)),
        column(4, missing),
        *carried,
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _bits(flags: np.ndarray) -> np.ndarray:
    return np.packbits(flags, bitorder="little")


def write_scores(tables: Iterable[pa.Table], schema: pa.Schema, target: Any, expects_gaps: bool) -> None:
    carried = schema.names[len(_SCORE_FIELDS) :]
    # Counts that are all zero compress in a quarter of the time that any encoding takes, but others take longer.
    counts = {"missing_count": "DELTA_BINARY_PACKED" if expects_gaps else "PLAIN"}
    compressed = carried if expects_gaps else ["missing_count", *carried]
    options = {
        "use_dictionary": ["source_file", *carried],
        "column_encoding": {"source_row": "DELTA_BINARY_PACKED", "is_anomaly": "PLAIN"} | counts,
        "compression": dict.fromkeys(compressed, "snappy") or "none",  # Scores do not compress.
        "write_statistics": carried,
        "write_batch_size": 1 << 14,
        "max_rows_per_page": 2 * _GROUP_ROWS,  # With the default of 20,000, the scores take twice as long.
    }
    with pq.ParquetWriter(target, schema, store_schema=False, **options) as writer:
        waiting: list[pa.Table] = []
        for table in tables:
            waiting.append(table)
            if sum(map(len, waiting)) >= _GROUP_ROWS or (carried and sum(t.nbytes for t in waiting) >= _GROUP_BYTES):
                writer.write_table(pa.concat_tables(waiting))
                waiting.clear()
        if waiting:
            writer.write_table(pa.concat_tables(waiting))
        # Readers should see source_file as plain text, which joins with anything; a dictionary does not.
        plain = schema.set(0, schema[0].with_type(pa.string()))
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(plain.serialize())})


def sync(location: Location) -> None:
    """Force a file's content, or a folder's list of names, to the disk. An object store has already done so."""
    if not location.is_local:
        return
    descriptor = os.open(location.path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)

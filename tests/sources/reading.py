"""Shortcuts for reading a dataset without running a job."""

import pyarrow as pa

from gpuanom.sources.dataset import open_dataset
from gpuanom.sources.listing import Request
from gpuanom.sources.reading import Reader


def names(inputs, storage_options=None):
    return [file.name for file in Request(inputs, storage_options).listing.files]


def batches(inputs, features=(), carried=(), **options):
    dataset = open_dataset(inputs, **options)
    return list(Reader.of(dataset, features, carried).batches(dataset.row_groups))


def column(inputs, name, **options):
    """A column's values, as `keep` would copy them."""
    return pa.chunked_array(batch.carried[0] for batch in batches(inputs, carried=[name], **options)).to_pylist()

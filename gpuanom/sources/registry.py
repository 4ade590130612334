"""The kinds of input that gpuanom reads."""

from gpuanom.sources.csv import CsvSource
from gpuanom.sources.dask_frames import DaskFrameSource
from gpuanom.sources.delta import DeltaSource
from gpuanom.sources.frames import FrameSource
from gpuanom.sources.iceberg import IcebergSource
from gpuanom.sources.listing import Listing, Request
from gpuanom.sources.parquet import ParquetSource
from gpuanom.sources.source import Source

# They are asked in this order. Parquet comes last, because it accepts any files and explains those it cannot read.
SOURCES: list[type[Source]] = [
    DaskFrameSource,
    FrameSource,
    DeltaSource,
    IcebergSource,
    CsvSource,
    ParquetSource,
]


def open_source(request: Request) -> tuple[Source, Listing]:
    return next(opened for kind in SOURCES if (opened := kind.open(request)))

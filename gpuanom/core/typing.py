"""Type names shared across the package."""

from typing import Any, Protocol

from numpy.typing import ArrayLike

# A NumPy or a CuPy array. The two share no base class, and CuPy is optional.
type Array = Any


class HasShape(Protocol):
    """A data frame, series, tensor, sparse matrix or Dask collection."""

    @property
    def shape(self) -> tuple[Any, ...]: ...


# Anything that a detector takes as input.
type Data = ArrayLike | HasShape

# An array, series, frame, tensor or Dask collection: which one depends on the input's container.
type Result = Any

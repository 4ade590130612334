"""Type names shared across the package."""

from typing import Any, TypeAlias

# A NumPy or a CuPy array. The two share no base class, and CuPy is optional.
Array: TypeAlias = Any

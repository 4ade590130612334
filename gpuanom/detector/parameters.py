"""The values that an estimator's parameters may take, and the error that refuses any other."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from gpuanom.errors import InputError


class Allowed(NamedTuple):
    """A set of values, and the words that describe it in an error message."""

    description: str
    contains: Callable[[object], bool]


# For each parameter, the sets of which its value must be in at least one.
Constraints = dict[str, list[Allowed]]

NONE = Allowed("None", lambda value: value is None)
BOOLEAN = Allowed("True or False", lambda value: isinstance(value, bool | np.bool_))
RANDOM_STATE = Allowed("a NumPy RandomState", lambda value: isinstance(value, np.random.RandomState))


def one_of(*names: str) -> Allowed:
    words = ("one of " if len(names) > 1 else "") + ", ".join(map(repr, names))
    return Allowed(words, lambda value: isinstance(value, str) and value in names)


def whole_number(low: int, high: int = 2**31 - 1) -> Allowed:
    words = f"a whole number from {low:,} to {high:,}"
    return Allowed(words, lambda value: isinstance(value, Integral) and low <= int(value) <= high)


def number(description: str, accepts: Callable[[float], bool]) -> Allowed:
    """The finite numbers that `accepts` is true of."""
    return Allowed(
        description,
        lambda value: isinstance(value, Real) and abs(value) < 1e308 and accepts(float(value)),  # type: ignore[operator]
    )


def check_parameters(estimator: object, constraints: Mapping[str, list[Allowed]]) -> None:
    for name, choices in constraints.items():
        value = getattr(estimator, name)
        if not any(choice.contains(value) for choice in choices):
            wanted = ", or ".join(choice.description for choice in choices)
            raise InputError(f"The '{name}' parameter of {type(estimator).__name__} must be {wanted}, not {value!r}.")


def check_product(limit: int, advice: str, **factors: int) -> None:
    """Refuse sizes that are each allowed, but that together would exhaust any memory."""
    if math.prod(factors.values()) > limit:
        sizes = " times ".join(f"{size:,} {name.replace('_', ' ')}" for name, size in factors.items())
        raise InputError(f"{sizes} is over the limit of {limit:,}. {advice}")

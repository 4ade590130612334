"""Category and group values as 64-bit keys, and finding them without making Python objects.

Equal values get equal keys whatever their type, so 7, 7.0 and "7" are one value, and a model still applies when a
later file stores a column differently. A fraction has the key of its shortest text, so that a float32, a double and
"0.1" agree. A missing value's key is 0.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from gpuanom.core.compiling import loop
from gpuanom.core.sampling import draw
from gpuanom.inputs.arrow import is_moment, is_number, plain_numbers

MISSING_KEY = np.uint64(0)
ABSENT = -1

_WHOLE = np.uint64(1)
_TRUE, _FALSE = int.from_bytes(b"true"), int.from_bytes(b"false")
_MINUS, _ZERO = b"-0"
_MOST_MEANT_DIGITS = 14


def per_value(values: pa.Array, function: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """`function(values)`. With a dictionary, it runs on the dictionary alone, and each row takes its entry's result."""
    if not pa.types.is_dictionary(values.type):
        return function(values)
    dictionary, indices = values.dictionary, values.indices.cast(pa.int32())
    if len(dictionary) > len(values):
        return function(dictionary.take(indices))
    if indices.null_count:
        indices = indices.fill_null(len(dictionary))
        dictionary = pa.concat_arrays([dictionary, pa.nulls(1, dictionary.type)])
    return _gather(function(dictionary), indices.to_numpy())


def keys_of(values: pa.Array) -> np.ndarray:
    return per_value(values, _plain_keys)


def _plain_keys(values: pa.Array) -> np.ndarray:
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_keys(values.storage)
    if values.null_count == len(values):
        return np.zeros(len(values), np.uint64)
    if pa.types.is_integer(kind):
        keys = _whole_keys(
            (values.fill_null(0) if values.null_count else values).cast(pa.int64(), safe=False).to_numpy()
        )
    elif pa.types.is_decimal(kind) and kind.scale == 0:  # too long for a float, perhaps
        return _plain_keys(values.cast(pa.string()))
    elif is_number(kind) or is_moment(kind):
        return _float_keys(np.array(plain_numbers(values).to_numpy(zero_copy_only=False), np.float64))
    else:
        texts = values.cast(pa.large_binary())
        _, offsets, data = texts.buffers()
        ends = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset).copy()
        characters = np.frombuffer(data or b"", np.uint8)
        characters.flags.writeable = False  # Numba would compile once more for a writeable array
        keys = _text_keys(characters, ends)
    if values.null_count:
        keys[values.is_null().to_numpy(zero_copy_only=False)] = MISSING_KEY
    return keys


def _float_keys(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        wholes = values.astype(np.int64)
        keys = _whole_keys(wholes)
        if len(others := np.flatnonzero((wholes != values) | (values >= 2.0**63))):
            encoded = pa.array(values[others]).dictionary_encode()
            keys[others] = _plain_keys(_shortest_texts(encoded.dictionary.to_numpy()))[encoded.indices.to_numpy()]
    return keys


def _shortest_texts(doubles: np.ndarray) -> pa.Array:
    """A float32 that was widened to many digits, as 0.1 is to 0.10000000149011612, is spelled as that float32."""
    with np.errstate(over="ignore"):
        singles = doubles.astype(np.float32)
    short, exact = (pa.array(own, from_pandas=True).cast(pa.string()) for own in (singles, doubles))
    return pc.if_else(
        pc.and_(singles == doubles, pc.greater(pc.binary_length(exact), _MOST_MEANT_DIGITS)), short, exact
    )


def spelling_of(value: pa.Array) -> str | None:
    """Text that has the same key as this one number or time."""
    number = plain_numbers(value)[0].as_py()
    if isinstance(number, int) or (number.is_integer() and -(2**63) <= number < 2**63):
        return str(int(number))
    return _shortest_texts(np.array([number]))[0].as_py()


class KeyIndex:
    """Numbers distinct keys in the order in which they are added. Any number of threads may `find` at once."""

    def __init__(self, keys: np.ndarray | None = None) -> None:
        self._count, self._slots = 0, np.zeros((4, 2), np.uint64)
        if keys is not None:
            self.add(np.array(keys))

    def __len__(self) -> int:
        return self._count

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's number, or `ABSENT`."""
        return _find(self._slots, keys)

    def add(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's number, and the positions at which new keys first appear."""
        if 2 * (self._count + len(keys)) > len(self._slots):
            self._slots = _resized(self._slots, 1 << (2 * (self._count + len(keys))).bit_length())
        numbers = np.empty(len(keys), np.int32)
        firsts = _add(self._slots, keys, self._count, numbers)
        self._count += len(firsts)
        return numbers, firsts


@njit(nogil=True, cache=True)
def combine_keys(parents: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The key of each pair of a group and a value within it."""
    out = np.empty(len(keys), np.uint64)
    for row in range(len(keys)):
        out[row] = draw(draw(parents[row], 0) ^ keys[row], 1)
    return out


@njit(nogil=True, cache=True)
def row_keys(numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The key of each row of a table that is given column by column. Numbers count as their nearest float32."""
    out = np.zeros(codes.shape[1], np.uint64)
    for column in numbers:
        for row in range(len(out)):
            value = np.float32(column[row]) + np.float32(0)  # which turns -0 into 0
            out[row] = draw(out[row], np.float32(value).view(np.uint32) if value == value else np.uint32(1 << 31))
    for column in codes:
        for row in range(len(out)):
            out[row] = draw(out[row], column[row])
    return out


@njit(nogil=True, cache=True)
def _gather(entries: np.ndarray, indices: np.ndarray) -> np.ndarray:
    out = np.empty(len(indices), entries.dtype)
    for row in range(len(indices)):
        out[row] = entries[np.uint32(indices[row])]
    return out


@njit(nogil=True, cache=True)
def _whole_keys(values: np.ndarray) -> np.ndarray:
    out = np.empty(len(values), np.uint64)
    for row in range(len(values)):
        out[row] = draw(_WHOLE, values[row])
    return out


@njit(nogil=True, cache=True)
def _text_keys(characters: np.ndarray, ends: np.ndarray) -> np.ndarray:
    out = np.empty(len(ends) - 1, np.uint64)
    for row in range(len(out)):
        start, stop = ends[row], ends[row + 1]
        digits = start + (stop > start and characters[start] == _MINUS)
        # Only the usual spelling counts as a number, so "007" and "7" stay apart. Readers take month=07 for 7, though.
        is_whole = 0 < stop - digits <= 19 and (characters[digits] != _ZERO or (digits == start >= stop - 2))
        hashed, whole = np.uint64(0xCBF29CE484222325), np.int64(0)
        for at in range(start, stop):
            character = characters[np.uint64(at)]
            hashed = (hashed ^ np.uint64(character)) * np.uint64(0x100000001B3)  # FNV-1a
            if is_whole and at >= digits:
                is_whole, whole = _ZERO <= character <= _ZERO + 9, 10 * whole + (np.int64(character) - _ZERO)
        if stop - start in (4, 5) and not is_whole:
            lowered = 0
            for at in range(start, stop):
                lowered = lowered << 8 | characters[at] | 0x20
            is_whole, whole = lowered in (_TRUE, _FALSE) and digits == start, np.int64(lowered == _TRUE)
        out[row] = draw(_WHOLE, -whole if digits > start else whole) if is_whole else draw(hashed, stop - start)
    return out


@njit(inline="always")
def _slot_of(slots: np.ndarray, key: np.uint64) -> np.uint64:
    """The slot that holds `key`, or the empty one where it belongs. A slot is a key and its number plus one."""
    mask = np.uint64(len(slots) - 1)
    slot = key & mask
    while slots[slot, 0] != key and slots[slot, 1]:
        slot = (slot + np.uint64(1)) & mask
    return slot


@njit(nogil=True, cache=True)
def _find(slots: np.ndarray, keys: np.ndarray) -> np.ndarray:
    out = np.empty(len(keys), np.int32)
    for row in range(len(keys)):
        out[row] = np.int32(slots[_slot_of(slots, keys[row]), 1]) - 1
    return out


@njit(nogil=True, cache=True)
def _add(slots: np.ndarray, keys: np.ndarray, count: int, numbers: np.ndarray) -> np.ndarray:
    firsts, new = np.empty(len(keys), np.int64), 0
    for row in range(len(keys)):
        slot = _slot_of(slots, keys[row])
        if not slots[slot, 1]:
            firsts[new], new = row, new + 1
            slots[slot, 0], slots[slot, 1] = keys[row], count + new
        numbers[row] = np.int32(slots[slot, 1]) - 1
    return firsts[:new]


def _resized(slots: np.ndarray, size: int) -> np.ndarray:
    out = np.zeros((size, 2), np.uint64)
    _copy_slots(slots, out)
    return out


@loop
def _copy_slots(slots: np.ndarray, out: np.ndarray) -> None:
    for old in range(len(slots)):
        if slots[old, 1]:
            slot = _slot_of(out, slots[old, 0])
            out[slot, 0], out[slot, 1] = slots[old, 0], slots[old, 1]

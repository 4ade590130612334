"""Finding repeated rows by their hashes."""

from typing import NamedTuple

import numpy as np
from numba import njit

from gpuanom.core.typing import Array
from gpuanom.device import Device
from gpuanom.device.launch import launch


class Distinct(NamedTuple):
    """Distinct rows in the order of their hashes, which the order of the input does not affect."""

    salt: int  # the hash's seed, chosen so that no two distinct rows share a hash
    rows: Array  # for each distinct row, the number of one input row that equals it
    inverse: Array  # for each input row, which of `rows` it equals
    repeats: Array


@njit(nogil=True, cache=True)
def hash_rows(start: int, stop: int, words: Array, width: int, salt: int, hashes: Array) -> None:
    for row in range(start, stop):
        value = np.uint64(salt)
        for i in range(width):
            value = (value ^ np.uint64(words[row, i])) * np.uint64(0x9E3779B97F4A7C15)
            value ^= value >> np.uint64(29)
        hashes[row] = value


def row_hashes(points: Array, salt: int, device: Device) -> Array:
    words, hashes = points.view("u4"), device.xp.empty(len(points), "u8")
    launch(device, hash_rows, len(points), words, words.shape[1], salt, hashes, grain=1 << 16)
    return hashes


def find_distinct(points: Array, device: Device, salt: int = 1) -> Distinct:
    xp, count = device.xp, len(points)
    hashes = row_hashes(points, salt, device)
    order = xp.argsort(hashes)
    hashes = hashes[order]
    same = hashes[1:] == hashes[:-1]
    inverse = xp.empty(count, "i4")
    if not same.any():
        inverse[order] = xp.arange(count, dtype="i4")
        return Distinct(salt, order, inverse, xp.ones(count, "i4"))
    if (points[order[1:][same]] != points[order[:-1][same]]).any():
        return find_distinct(points, device, salt + 1)
    is_first = xp.concatenate([xp.ones(1, bool), ~same])
    inverse[order] = xp.cumsum(is_first, dtype="i4") - 1
    starts = xp.flatnonzero(is_first)
    return Distinct(salt, order[starts], inverse, xp.diff(starts, append=count).astype("i4"))

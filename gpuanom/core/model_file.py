"""The model file: safetensors arrays, a JSON header stored as one of them, and a checksum over both."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Protocol

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from gpuanom.core.storage import Location
from gpuanom.errors import ModelFileError, OutputError

FORMAT_VERSION = 4


@dataclass
class State:
    """A fitted model as arrays and JSON values."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: "Mapping[str, Saved | None]") -> "State":
        """One state that holds each of `parts` under its name."""
        present = {name: part.to_state() for name, part in parts.items() if part is not None}
        arrays = {f"{name}.{key}": array for name, part in present.items() for key, array in part.arrays.items()}
        return cls(arrays, {"parts": {name: part.values for name, part in present.items()}})

    def to_state(self) -> "State":
        return self

    def has(self, name: str) -> bool:
        return name in self.values["parts"]

    def part(self, name: str) -> "State":
        """What `joined` was given under `name`."""
        arrays = {key[len(name) + 1 :]: array for key, array in self.arrays.items() if key.startswith(f"{name}.")}
        return State(arrays, self.values["parts"][name])

    def require(self, condition: Any, what: str) -> None:
        if not condition:
            raise ValueError(f"bad {what}")

    def array(self, name: str, dtype: str, shape: tuple[int | None, ...]) -> np.ndarray:
        """The array `name`, which must have this type and shape. None stands for any length."""
        array = self.arrays[name]
        self.require(array.dtype == dtype and array.ndim == len(shape), f"type of {name}")
        self.require(all(want in (None, got) for want, got in zip(shape, array.shape, strict=True)), f"size of {name}")
        return array


class Saved(Protocol):
    def to_state(self) -> State: ...


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view("u1").data, checksum)
    return checksum


def encode(state: State) -> bytes:
    header = {"format": "gpuanom", "version": FORMAT_VERSION, **state.values}
    text = json.dumps(header, sort_keys=True, default=lambda number: number.item())
    # safetensors would write a Fortran-ordered array wrongly, without a word.
    arrays = {name: np.ascontiguousarray(array) for name, array in state.arrays.items()}
    arrays["header"] = np.frombuffer(text.encode(), "u1")
    return safetensors.numpy.save(arrays | {"checksum": np.array([_checksum(arrays)], "u4")})


def decode(data: bytes, source: str) -> State:
    try:
        arrays = safetensors.numpy.load(data)
        values = json.loads(arrays["header"].tobytes())
        name, version = values["format"], int(values["version"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{source} is not a gpuanom model file, or is damaged ({error}).") from error
    if name != "gpuanom":
        raise ModelFileError(f"{source} is not a gpuanom model file.")
    if version > FORMAT_VERSION:
        raise ModelFileError(f"{source} has format {version}; this gpuanom reads up to {FORMAT_VERSION}. Upgrade it.")
    if arrays.pop("checksum", np.empty(0)).tolist() != [_checksum(arrays)]:
        raise ModelFileError(f"{source} is damaged: its checksum does not match.")
    return State(arrays, values)


def write(state: State, path: str | PathLike[str], storage_options: dict[str, Any] | None = None) -> None:
    writable(path, storage_options).write(encode(state))


def is_safetensors(location: Location) -> bool:
    return location.is_file() and location.read(0, 10)[6:] == b'\0\0{"'


def writable(path: str | PathLike[str], storage_options: dict[str, Any] | None = None) -> Location:
    """`path`, unless a model written there would destroy something that is not a model."""
    location = Location.of(path, storage_options)
    if location.is_folder():
        raise OutputError(f"{location} is a folder; a model is one file, such as {location / 'model.safetensors'}.")
    if location.exists() and location.size() and not is_safetensors(location):
        raise OutputError(f"{location} exists and is not a model file, so it is not replaced.")
    return location

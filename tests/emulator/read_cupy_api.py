"""Rewrite cupy_api.json from the real CuPy, which needs no GPU for this: python -m tests.emulator.read_cupy_api."""

import inspect
import json
import re

import cupy
import numpy as np

from tests.emulator import FOLDER


def keywords(function):
    """None if they cannot be told."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        signature = re.match(r"[\w.]+\((.*)\)", getattr(function, "__doc__", None) or "")
        return re.findall(r"(\w+)\s*(?:=[^,]*)?(?:,|$)", signature[1]) if signature else None
    return None if any(own.kind == own.VAR_KEYWORD for own in parameters.values()) else list(parameters)


def shared_members(owner, counterpart):
    members = {name: getattr(owner, name) for name in dir(owner) if name[0] != "_" and name in dir(counterpart)}
    return {name: member for name, member in members.items() if not inspect.ismodule(member)}


members = shared_members(cupy, np)
api = {
    "version": cupy.__version__,
    "ufuncs": [name for name, member in members.items() if isinstance(member, cupy.ufunc)],
    "functions": {name: keywords(member) for name, member in members.items()},
    "methods": {name: keywords(member) for name, member in shared_members(cupy.ndarray, np.ndarray).items()},
}
(FOLDER / "cupy_api.json").write_text(json.dumps(api) + "\n")

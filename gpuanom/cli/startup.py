"""Starting a command quickly. These settings affect the whole process, so only the command may use them."""

import atexit
import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import Any


def start_quickly() -> None:
    # Full collections over the libraries' objects, while they are imported and again at exit, would take a quarter
    # of a small job's time. Young objects are collected as often as ever.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    # scikit-learn's base class imports this without using it, which would take another fifth.
    sys.modules.setdefault("scipy.stats", _ImportedOnUse("scipy.stats"))


class _ImportedOnUse(ModuleType):
    """Stands in for a module. With importlib's `LazyLoader`, an import statement would already count as a use."""

    def __getattr__(self, name: str) -> Any:
        if name == "__file__":  # which `inspect` and `warnings` ask of every module
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)

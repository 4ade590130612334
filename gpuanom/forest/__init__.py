"""Isolation forests."""

from gpuanom.forest.extended import ExtendedIsolationForest
from gpuanom.forest.isolation import IsolationForest

__all__ = ["ExtendedIsolationForest", "IsolationForest"]

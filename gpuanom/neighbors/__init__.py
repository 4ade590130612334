"""Detectors that judge a row by the rows around it, all on one exact neighbour search."""

from gpuanom.neighbors.distance import NeighborDistance
from gpuanom.neighbors.glosh import GLOSH
from gpuanom.neighbors.kde import KernelDensity
from gpuanom.neighbors.lof import LocalOutlierFactor

__all__ = ["GLOSH", "KernelDensity", "LocalOutlierFactor", "NeighborDistance"]

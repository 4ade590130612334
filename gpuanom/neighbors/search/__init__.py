"""Exact nearest-neighbour search, on which all four neighbour detectors are built."""

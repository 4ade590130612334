"""Kernel density sums and the choice of a bandwidth."""

"""Measuring detectors: their accuracy against labels, and their speed."""

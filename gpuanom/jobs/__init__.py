"""Fitting and scoring over whole tables."""

"""Parquet datasets: finding files, one schema, column roles, filtering, sampling, reading and writing."""

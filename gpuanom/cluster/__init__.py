"""Dask: collections, and table jobs on a cluster. Imported only when one of them is used."""

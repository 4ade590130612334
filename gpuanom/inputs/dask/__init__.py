"""Dask collections as inputs. Imported only when one is passed."""

"""Where a job's tasks run: on this process's threads, or on a Dask cluster."""

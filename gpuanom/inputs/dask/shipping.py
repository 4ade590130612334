"""Sending a large object to each worker once."""

import pickle
import warnings

from dask.base import get_scheduler
from distributed import Client, Future


def current_client() -> Client | None:
    """The client that `compute()` would use, if it would use one."""
    client = getattr(get_scheduler(), "__self__", None)
    return client if isinstance(client, Client) else None


def ship(client: Client, pickled: bytes, name: str) -> Future:
    """A future for a pickled object. Workers keep the object itself, and with it its copies on their devices.

    Unlike scattered data, it survives the loss of every worker that holds it.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(pickle.loads, pickled, key=f"gpuanom-model-{name}")

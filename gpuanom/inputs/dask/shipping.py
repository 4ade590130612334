"""Getting a large object to each worker once."""

import pickle
import uuid
import warnings
from typing import Any

from dask.base import get_scheduler
from distributed import Client, Future


def current_client() -> Client | None:
    """The client that `compute()` would use, if it would use one."""
    client = getattr(get_scheduler(), "__self__", None)
    return client if isinstance(client, Client) else None


def ship(client: Client, payload: Any) -> Future:
    """A future for a copy of `payload`. Workers keep the object itself, and with it its device copies.

    Unlike scattered data, it survives the loss of every worker that holds it.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(pickle.loads, pickle.dumps(payload, protocol=5), key=f"gpuanom-model-{uuid.uuid4().hex}")

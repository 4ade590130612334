"""Giving the libraries that cache compiled code a folder that they can write to."""

import atexit
import os
import sys
from pathlib import Path


def use_writable_caches() -> None:
    """Redirect each cache that cannot be written, as in a read-only container, to a private temporary folder.

    The folder is new for each run and closed to other users, because whoever can write to a cache can run code.
    """
    home = os.path.expanduser("~")
    user_cache = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    # For each environment variable, the folders that its library uses if the variable is not set.
    defaults = {
        "NUMBA_CACHE_DIR": [f"{Path(__file__).parent}/__pycache__", f"{user_cache}/numba"],
        "CUPY_CACHE_DIR": [f"{home}/.cupy/kernel_cache"],
        "MPLCONFIGDIR": [f"{user_cache}/matplotlib"],
    }
    unwritable = [
        variable
        for variable, folders in defaults.items()
        if not any(map(_can_write, [os.environ[variable]] if os.environ.get(variable) else folders))
    ]
    if not unwritable:
        return
    private = _private_folder()
    os.environ.update({variable: os.path.join(private, variable.lower()) for variable in unwritable})
    if "numba" in sys.modules:  # It has already read the environment.
        sys.modules["numba"].config.reload_config()


def _can_write(folder: str) -> bool:
    """Whether `folder` can be written to, or created."""
    path = Path(folder).absolute()
    nearest = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _private_folder() -> str:
    import shutil
    import tempfile

    try:
        folder = tempfile.mkdtemp(prefix="gpuanom-cache-")
    except OSError:  # A container with a read-only root has no /tmp, but it does have shared memory.
        folder = tempfile.mkdtemp(prefix="gpuanom-cache-", dir="/dev/shm")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child leaves the folder to its parent.
            shutil.rmtree(folder, ignore_errors=True)

    return folder

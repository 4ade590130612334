"""Errors whose message is all that a user needs: the command prints them without a traceback."""


class GpuanomError(Exception):
    """Base of every error that gpuanom raises on purpose."""


class InputError(GpuanomError, ValueError):
    """A table, column or option cannot be used."""


class ModelFileError(GpuanomError, ValueError):
    """A model file is damaged, foreign, or from a later release."""


class DeviceError(GpuanomError, RuntimeError):
    """A GPU was asked for and none works."""


class OutputError(GpuanomError, RuntimeError):
    """The output location cannot take this job."""


class ClusterError(GpuanomError, RuntimeError):
    """A Dask cluster cannot run this job."""

"""Errors whose message is all that a user needs: the command prints them without a traceback."""


class GpuanomError(Exception):
    """Base of every error that gpuanom raises on purpose."""


class InputError(GpuanomError, ValueError):
    """A table, a column or an option cannot be used, or storage cannot be read."""


class NoRowsError(InputError):
    """The input can be read, but it has no rows, or none that `where` keeps."""


class ModelFileError(GpuanomError, ValueError):
    """A model file is damaged, is not gpuanom's, or is from a later release."""


class DeviceError(GpuanomError, RuntimeError):
    """A GPU was asked for and none works."""


class OutputError(GpuanomError, RuntimeError):
    """The output location cannot be used for this job, or cannot be written."""


class ClusterError(GpuanomError, RuntimeError):
    """A Dask cluster cannot run this job."""

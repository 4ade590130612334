"""What gpuanom uses of cuDF 26.10, over pandas, with the signatures and refusals of cuDF's source."""

import cupy
import numpy as np
import pandas as pd
import pyarrow as pa

__version__ = "26.10.0"


class Index:
    pass


class _OnDevice:
    index = property(lambda self: self._host.index, lambda self, index: setattr(self._host, "index", index))
    shape = property(lambda self: self._host.shape)

    def __len__(self):
        return len(self._host)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed")

    def copy(self, deep=True):
        return type(self)(self._host.copy(deep))

    def to_pandas(self):
        return self._host


class Series(_OnDevice):
    name = property(lambda self: self._host.name)

    def __init__(self, data=None, index=None, dtype=None, name=None, copy=False):
        self._host = pd.Series(data.get() if isinstance(data, cupy.ndarray) else data, index, dtype, name)

    @property
    def dtype(self):
        """Any of cuDF's NumPy types can hold nulls."""
        dtype = self._host.dtype
        return dtype.numpy_dtype if getattr(dtype, "kind", "O") in "fiub" and hasattr(dtype, "numpy_dtype") else dtype

    @property
    def __cuda_array_interface__(self):
        self._exported = cupy.asarray(self.to_numpy())
        return self._exported.__cuda_array_interface__ | ({"mask": object()} if self._host.hasnans else {})

    def head(self, n=5):
        return Series(self._host.head(n))

    def astype(self, dtype):
        return Series(self._host.astype(dtype))

    def to_arrow(self):
        return pa.array(self._host)

    def to_numpy(self):
        return self._host.to_numpy("f8" if self._host.hasnans else self.dtype, na_value=np.nan)

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        if self._host.hasnans and na_value is None:
            raise ValueError("Column must have no nulls.")
        return cupy.asarray(self._host.to_numpy(dtype))


class DataFrame(_OnDevice):
    columns = property(lambda self: self._host.columns)

    def __init__(self, data=None, index=None, columns=None, dtype=None, copy=None):
        if copy is not None:
            raise NotImplementedError("copy is not currently implemented.")
        self._host = pd.DataFrame(data.get() if isinstance(data, cupy.ndarray) else data, index, columns, dtype)

    def __getitem__(self, label):
        return Series(self._host[label])

    def items(self):
        return ((label, self[label]) for label in self.columns)


def concat(objs, axis=0):
    return DataFrame(pd.concat([part.to_pandas() for part in objs], axis=axis))

"""CuPy's array and functions, computed by NumPy.

They refuse host operands, implicit conversions, and the names and keywords that cupy_api.json lacks. They tell
streams.py what they read and write, and they flush float32 denormals to zero, as CuPy's kernels do.
"""

import json
import weakref
from types import SimpleNamespace

import numpy as np

from tests.emulator import FOLDER
from tests.emulator.streams import Device, Memory, current_stream, start_copy_from

API = json.loads((FOLDER / "cupy_api.json").read_text())
exported = weakref.WeakValueDictionary()  # by address, the memory that other libraries were shown

_MAY_BE_VIEWS = {"reshape", "view", "transpose", "ravel", "swapaxes", "squeeze", "astype", "ascontiguousarray"}
_MAY_BE_VIEWS |= {"asfortranarray", "broadcast_to", "expand_dims", "moveaxis"}
_ONLY_MOVE = _MAY_BE_VIEWS | {"copy", "take", "concatenate", "stack", "hstack", "vstack", "where", "empty_like"}
_WAIT_FOR_RESULT = {"flatnonzero", "nonzero", "unique", "bincount"}
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905


def _on_device(value, sources=()):
    """A result as device arrays. One that is a view of a source shares its memory."""
    if isinstance(value, tuple | list):
        return type(value)(_on_device(part, sources) for part in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    result = object.__new__(ndarray)
    result._values = values = np.asarray(value)
    if values.dtype.kind not in "bifuc" or values.dtype == np.longdouble:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    for source in sources:
        if values is source._values or np.may_share_memory(values, source._values):
            result._memory = source._memory
            return result
    result._memory = Memory(values.nbytes)
    result._memory.write()
    return result


def _on_host(value, found, allow_host=False, flush=False):
    """Arguments as NumPy's. The device arrays among them are added to `found`."""
    if isinstance(value, ndarray):
        found.append(value)
        return _flushed(value._values) if flush else value._values
    if isinstance(value, tuple | list):
        return type(value)(_on_host(part, found, allow_host, flush) for part in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def _flushed(values):
    if getattr(values, "dtype", None) != np.float32:
        return values
    is_denormal = (np.abs(values) < 2.0**-126) & (values != 0)
    return np.where(is_denormal, values * 0, values) if is_denormal.any() else values


def _call(name, function, keywords, arguments, options, in_place=False):
    if keywords is not None and (unknown := options.keys() - set(keywords)):
        raise TypeError(f"CuPy's {name} takes no {unknown}")
    read, written = [], []
    computes = name not in _ONLY_MOVE or (name == "astype" and np.dtype(arguments[1]) != arguments[0].dtype)
    with np.errstate(all="ignore"):
        target = _on_host(arguments[:in_place], written)
        operands = _on_host(arguments[in_place:], read, allow_host=name == "take", flush=computes)
        options = {key: _on_host(value, written if key == "out" else read) for key, value in options.items()}
        result = function(*target, *operands, **options)
        if computes and (flushed := _flushed(result)) is not result:
            result = np.asarray(result)
            result[...] = flushed
    if name in _MAY_BE_VIEWS and read and (result is operands[0] or np.may_share_memory(result, operands[0])):
        return read[0] if result is operands[0] else _on_device(result, read)
    for array in read:
        array._memory.read()
    for array in written:
        array._memory.write()
    result = _on_device(result, written + read)
    if name in _WAIT_FOR_RESULT:
        current_stream().synchronize()
    return result


def _is_gather(key):
    return any(isinstance(part, np.ndarray | list) for part in (key if isinstance(key, tuple) else (key,)))


class ndarray:
    __module__ = "cupy"
    __array_priority__, __hash__ = 100, None

    T = property(lambda self: _on_device(self._values.T, [self]))
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))
    device = property(lambda self: Device(self._memory.device_id))

    @property
    def __cuda_array_interface__(self):
        values = self._values
        exported[values.ctypes.data] = self._memory
        address, stream = values.ctypes.data if values.size else 0, current_stream().ptr or 1
        return values.__array_interface__ | {"data": (address, False), "stream": stream}

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return getattr(function_named(ufunc.__name__), method)(*arguments, **options)

    def __array_function__(self, function, types, arguments, options):
        if function.__name__ not in API["functions"] or set(types) != {ndarray}:
            return NotImplemented
        return function_named(function.__name__)(*arguments, **options)

    def __getattr__(self, name):
        if name not in API["methods"]:
            raise AttributeError(f"CuPy's ndarray has no {name}")
        if name in ("item", "tolist", "tobytes"):
            return getattr(self.get(), name)
        if not callable(value := getattr(self._values, name)):
            return value
        method, keywords, in_place = getattr(np.ndarray, name), API["methods"][name], name in ("fill", "sort")
        return lambda *arguments, **options: _call(name, method, keywords, (self, *arguments), options, in_place)

    def get(self, *, order="C", out=None):
        with self.device:
            self._memory.read()
            current_stream().synchronize()
        if out is None:
            return self._values.copy(order)
        if (out.dtype, out.shape) != (self.dtype, self.shape):
            raise TypeError("`out` has another dtype or shape than the array")
        out[...] = self._values
        return out

    def set(self, host):
        if not isinstance(host, np.ndarray) or (host.dtype, host.shape) != (self.dtype, self.shape):
            raise TypeError("Only a NumPy array of the same dtype and shape can be set")
        self._memory.write()
        self._values[...] = host
        start_copy_from(host)

    def __getitem__(self, key):
        read = [self]
        key = _on_host(key if isinstance(key, tuple) else (key,), read, allow_host=True)
        if not _is_gather(key):
            return _on_device(self._values[key if ... in key else (*key, ...)], [self])
        for array in read:
            array._memory.read()
        if any(getattr(part, "dtype", None) == np.bool_ for part in key):
            current_stream().synchronize()  # the result's size must reach the host
        return _on_device(self._values[key])

    def __setitem__(self, key, value):
        read = []
        key = _on_host(key, read, allow_host=True)
        if not _is_gather(key) and not isinstance(value, ndarray) and np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        with np.errstate(all="ignore"):
            self._values[key] = _on_host(value, read, True, flush=getattr(value, "dtype", None) != self.dtype)
        for array in read:
            array._memory.read()
        self._memory.write()

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __repr__(self):
        return f"emulated {self._values!r}"

    def __reduce__(self):
        return array, (self.get(order="A"),)


def _add_operator(name, in_place=False):
    def operator(self, *others):
        if any(isinstance(other, list | tuple) for other in others):
            raise TypeError(f"Unsupported type {type(others[0])}")
        return _call(name, getattr(np.ndarray, f"__{name}__"), (), (self, *others), {}, in_place)

    setattr(ndarray, f"__{name}__", operator)


for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    _add_operator(_name)
for _name in _ARITHMETIC:
    _add_operator(_name)
    _add_operator(f"r{_name}")
    _add_operator(f"i{_name}", in_place=True)


class _Ufunc:
    def __init__(self, name):
        self._name, self._ufunc = name, getattr(np, name)

    def __call__(self, *arguments, **options):
        return _call(self._name, self._ufunc, ("out", "dtype", "casting"), arguments, options)

    def at(self, target, indices, values):
        if self._name in ("minimum", "maximum") and target.dtype.char not in "iIlLqQfd":
            raise TypeError(f"cupy.{self._name}.at does not support {target.dtype}")
        return _call(self._name, self._ufunc.at, (), (target, indices, values), {}, in_place=True)


def function_named(name):
    """What `cupy.<name>` is."""
    if name in ("array", "asarray", "asnumpy", "empty", "ndarray"):
        return globals()[name]
    if name in API["ufuncs"]:
        return _Ufunc(name)
    if name not in API["functions"]:
        raise AttributeError(f"Either CuPy or its emulation has no {name}")
    if isinstance(function := getattr(np, name), type) or not callable(function):
        return function
    return lambda *arguments, **options: _call(name, function, API["functions"][name], arguments, options)


def array(source, dtype=None, copy=True, order="K"):
    if not isinstance(source, ndarray) and hasattr(source, "__cuda_array_interface__"):
        interface = source.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ValueError("CuPy currently does not support masked arrays.")
        source = np.asarray(SimpleNamespace(__array_interface__=interface))
    if isinstance(source, ndarray):
        return source.astype(source.dtype if dtype is None else dtype, order=order, copy=copy)
    return _on_device(np.array(source, dtype, order=order))


def asarray(source, dtype=None, order=None):
    return array(source, dtype, False, order or "K")


def asnumpy(source):
    return asarray(source).get() if hasattr(source, "__cuda_array_interface__") else np.asarray(source)


def empty(shape, dtype=float, order="C"):
    result = object.__new__(ndarray)
    result._values = np.empty(shape, dtype, order)
    result._values.reshape(-1, order=order).view("u1")[:] = 0xFF  # a block from the pool is not zeroed
    result._memory = Memory(result._values.nbytes)
    return result

"""A Numba value that holds one 32-bit word for each row of a tile, so that a whole tile stays in vector registers."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from gpuanom.device.vectors import HAS_AVX512, broadcast

# The words in a register, and the registers in a value. With AVX2, one value and a few constants fill the processor.
_WIDTH, _REGISTERS = 16 if HAS_AVX512 else 8, 12
LANES = _WIDTH * _REGISTERS

_WORDS, _FLOATS = ir.VectorType(ir.IntType(32), _WIDTH), ir.VectorType(ir.FloatType(), _WIDTH)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.ArrayType(_WORDS, _REGISTERS))


def _registers(builder: Any, *values: Any) -> Iterable[tuple[Any, ...]]:
    """The first register of each value, then the second of each, and so on."""
    return zip(*(cgutils.unpack_tuple(builder, value) for value in values), strict=True)


def _emitting(emit: Callable[..., Iterable[Any]]) -> Callable[..., Any]:
    """The code of an intrinsic that returns the registers that `emit(builder, *arguments)` gives."""
    return lambda context, builder, signature, arguments: cgutils.pack_array(builder, list(emit(builder, *arguments)))


def _addresses(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = builder.gep(builder.bitcast(data, ir.ArrayType(_WORDS, _REGISTERS).as_pointer()), [arguments[1]])
    return [cgutils.gep_inbounds(builder, row, 0, register) for register in range(_REGISTERS)]


@intrinsic
def load(context: Any, array: Any, row: Any) -> Any:
    """Row `row` of a C-contiguous array of shape (any, LANES)."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return cgutils.pack_array(builder, [builder.load(at, align=4) for at in _addresses(context, builder, *call)])

    return _lanes(array, types.intp), emit


@intrinsic
def store(context: Any, array: Any, row: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for register, address in enumerate(_addresses(context, builder, signature, arguments)):
            builder.store(builder.extract_value(arguments[2], register), address, align=4)

    return types.void(array, types.intp, _lanes), emit


@intrinsic
def fill(context: Any, word: Any) -> Any:
    """`word` in every lane."""
    return _lanes(types.int32), _emitting(lambda builder, word: [broadcast(builder, word, _WIDTH)] * _REGISTERS)


@intrinsic
def add(context: Any, first: Any, second: Any) -> Any:
    """The sums as integers."""

    def emit(builder: Any, *values: Any) -> Iterable[Any]:
        return (builder.add(*pair) for pair in _registers(builder, *values))

    return _lanes(_lanes, _lanes), _emitting(emit)


@intrinsic
def multiply_add(context: Any, weight: Any, values: Any, total: Any) -> Any:
    """`weight * values + total` as floats, rounded once, as a GPU does."""

    def emit(builder: Any, weight: Any, values: Any, total: Any) -> Iterable[Any]:
        weights = broadcast(builder, weight, _WIDTH)
        for pair in _registers(builder, values, total):
            floats = [builder.bitcast(words, _FLOATS) for words in pair]
            yield builder.bitcast(vector_fma(builder, weights, *floats), _WORDS)

    return _lanes(types.float32, _lanes, _lanes), _emitting(emit)


@intrinsic
def branch(context: Any, values: Any, cut: Any, left: Any, right: Any) -> Any:
    """`right` where `values` are above `cut`, both taken as floats; `left` elsewhere.

    `values` may be an array of LANES words, which is then read one register at a time.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if isinstance(values, types.Array):
            addresses = _addresses(context, builder, signature, [arguments[0], ir.IntType(64)(0)])
            compared: Iterable[Any] = (builder.load(address, align=4) for address in addresses)
        else:
            compared = cgutils.unpack_tuple(builder, arguments[0])
        chosen = []
        for words, (cuts, if_left, if_right) in zip(compared, _registers(builder, *arguments[1:]), strict=True):
            above = builder.fcmp_ordered(">", builder.bitcast(words, _FLOATS), builder.bitcast(cuts, _FLOATS))
            chosen.append(builder.select(above, if_right, if_left))
        return cgutils.pack_array(builder, chosen)

    return _lanes(values, _lanes, _lanes, _lanes), emit


@intrinsic
def fma(context: Any, first: Any, second: Any, third: Any) -> Any:
    """The scalar `first * second + third`, rounded once."""
    return third(third, third, third), lambda context, builder, signature, terms: builder.fma(*terms)


@intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the second-level cache. An index out of bounds does no harm."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, word = context.make_array(signature.args[0])(context, builder, arguments[0]).data, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(2), word(1)])

    return types.void(array, types.intp), emit


def vector_fma(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, third: ir.Value) -> ir.Value:
    """Emit `first * second + third` for vectors of floats."""
    kind, name = ir.FunctionType(first.type, [first.type] * 3), f"llvm.fma.v{first.type.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [first, second, third])

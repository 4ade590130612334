"""A Numba value that holds one 32-bit word for each row of a tile, so that a whole tile stays in vector registers.

LLVM splits it into whatever vectors the processor has.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from gpuanom.device.vectors import HAS_AVX512, broadcast

LANES = 128 if HAS_AVX512 else 32  # three such values must fit in the registers

_WORDS, _FLOATS = ir.VectorType(ir.IntType(32), LANES), ir.VectorType(ir.FloatType(), LANES)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _WORDS)


def _emitting(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, arguments: emit(builder, *arguments)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _WORDS.as_pointer()), [arguments[1]])


@intrinsic
def load(context: Any, array: Any, row: Any) -> Any:
    """Row `row` of a C-contiguous array of shape (any, LANES)."""
    return _lanes(array, types.intp), lambda *call: call[1].load(_address(*call), align=4)


@intrinsic
def store(context: Any, array: Any, row: Any, value: Any) -> Any:
    def emit(*call: Any) -> None:
        call[1].store(call[3][2], _address(*call), align=4)

    return types.void(array, types.intp, _lanes), emit


@intrinsic
def fill(context: Any, word: Any) -> Any:
    """`word` in every lane."""
    return _lanes(types.int32), _emitting(lambda builder, word: broadcast(builder, word, LANES))


@intrinsic
def add(context: Any, first: Any, second: Any) -> Any:
    """The sums as integers."""
    return _lanes(_lanes, _lanes), _emitting(lambda builder, first, second: builder.add(first, second))


@intrinsic
def multiply_add(context: Any, weight: Any, values: Any, total: Any) -> Any:
    """`weight * values + total` as floats, rounded once, as a GPU does."""

    def emit(builder: Any, weight: Any, values: Any, total: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        fma = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{LANES}f32")
        floats = [builder.bitcast(words, _FLOATS) for words in (values, total)]
        return builder.bitcast(builder.call(fma, [broadcast(builder, weight, LANES), *floats]), _WORDS)

    return _lanes(types.float32, _lanes, _lanes), _emitting(emit)


@intrinsic
def branch(context: Any, values: Any, cut: Any, left: Any, right: Any) -> Any:
    """`right` where `values`, as floats, are above `cut`; `left` elsewhere."""

    def emit(builder: Any, values: Any, cut: Any, left: Any, right: Any) -> Any:
        above = builder.fcmp_ordered(">", builder.bitcast(values, _FLOATS), broadcast(builder, cut, LANES))
        return builder.select(above, right, left)

    return _lanes(_lanes, types.float32, _lanes, _lanes), _emitting(emit)


@intrinsic
def fma(context: Any, first: Any, second: Any, third: Any) -> Any:
    """The scalar `first * second + third`, rounded once."""
    return third(third, third, third), _emitting(lambda builder, *terms: builder.fma(*terms))

"""A leaf's 32 values as one LLVM vector. Left to itself, LLVM keeps such sums in memory, at a third of the speed."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from gpuanom.device.vectors import broadcast
from gpuanom.neighbors.search.tree import LEAF

# Callers do not pass the typing context, which Numba's own annotations would demand.
intrinsic: Any = extending.intrinsic


def _vector_at(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), LEAF)
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _bits(builder: Any, comparison: Any) -> Any:
    return builder.zext(builder.bitcast(comparison, ir.IntType(LEAF)), ir.IntType(64))


@intrinsic
def leaf_distances(typing: Any, leaves: Any, leaf: Any, query: Any, manhattan: Any, bound: Any, out: Any) -> Any:
    """Write the reduced distances from `query` to a leaf's points into `out`. A bit for each that is within `bound`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        leaves_value, leaf_value, query_value, is_manhattan, bound_value, out_value = arguments
        row = context.make_array(query)(context, builder, query_value)
        index = row.nitems.type
        first = builder.mul(leaf_value, row.nitems)
        vector = ir.VectorType(bound_value.type, LEAF)
        sums = cgutils.alloca_once_value(builder, vector(None))
        with builder.if_else(is_manhattan) as branches:
            for branch, absolute in zip(branches, (True, False), strict=True):
                with branch, cgutils.for_range(builder, row.nitems) as loop:
                    offset = builder.mul(builder.add(first, loop.index), index(LEAF))
                    values = builder.load(_vector_at(context, builder, leaves, leaves_value, offset), align=4)
                    gap = builder.fsub(
                        values, broadcast(builder, builder.load(builder.gep(row.data, [loop.index])), LEAF)
                    )
                    if absolute:
                        term = builder.select(builder.fcmp_ordered("<", gap, vector(None)), builder.fneg(gap), gap)
                    else:
                        term = builder.fmul(gap, gap)
                    builder.store(builder.fadd(builder.load(sums), term), sums)
        total = builder.load(sums)
        builder.store(total, _vector_at(context, builder, out, out_value, index(0)), align=4)
        return _bits(builder, builder.fcmp_ordered("<=", total, broadcast(builder, bound_value, LEAF)))

    return types.int64(leaves, types.intp, query, types.boolean, leaves.dtype, out), generate


@intrinsic
def at_least(typing: Any, values: Any, offset: Any, biases: Any, bias_offset: Any, needed: Any) -> Any:
    """A bit for each of the 32 values from flat `offset` on that, plus its bias, reaches `needed`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_vector_at(context, builder, values, *arguments[:2]), align=4)
        bias = builder.load(_vector_at(context, builder, biases, *arguments[2:4]), align=4)
        return _bits(
            builder, builder.fcmp_ordered(">=", builder.fadd(value, bias), broadcast(builder, arguments[4], LEAF))
        )

    return types.int64(values, types.intp, biases, types.intp, values.dtype), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The place of the lowest set bit of a number that is not zero."""
    return types.int64(types.int64), lambda context, builder, _, given: builder.cttz(given[0], cgutils.true_bit)

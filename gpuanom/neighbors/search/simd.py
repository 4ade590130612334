"""The searches' arithmetic as explicit LLVM vectors, which fix the order in which numbers are added.

Numba's `fastmath` would let LLVM choose that order, and it chooses one for code that it has just compiled and another
for the copy in its cache. Left to itself, LLVM also keeps a leaf's sums in memory, at a third of the speed.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from gpuanom.device.vectors import HAS_AVX512, broadcast
from gpuanom.neighbors.search.space import CHEBYSHEV, EUCLIDEAN, MANHATTAN
from gpuanom.neighbors.search.tree import LEAF

# Callers do not pass the typing context, which Numba's own annotations would demand.
intrinsic: Any = extending.intrinsic

# A box's columns are taken in vectors of each of these widths in turn.
_BOX_WIDTHS = (16, 4, 1)
# The queries and points of one tile of a matrix product. Its sums take 12 vector registers, and AVX2 has 16.
TILE_ROWS, _TILE_POINTS = 6, 32 if HAS_AVX512 else 16


def _vector_at(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, width: int = LEAF) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), width)
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _bits(builder: Any, comparison: Any) -> Any:
    return builder.zext(builder.bitcast(comparison, ir.IntType(comparison.type.count)), ir.IntType(64))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _multiply_add(builder: Any, type_name: str, *operands: Any) -> Any:
    kind = ir.FunctionType(operands[0].type, [operands[0].type] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.{type_name}"), operands)


def _combine(builder: Any, norm: int, first: Any, second: Any) -> Any:
    """The reduced distance over two sets of columns, given the reduced distance over each."""
    return _larger(builder, first, second) if norm == CHEBYSHEV else builder.fadd(first, second)


def _combine_lanes(builder: Any, norm: int, vector: Any) -> Any:
    """Combine a vector's halves until one number is left."""
    while half := vector.type.count // 2:
        lanes = ir.VectorType(ir.IntType(32), half)
        parts = (builder.shuffle_vector(vector, vector, lanes(list(range(at, at + half)))) for at in (0, half))
        vector = _combine(builder, norm, *parts)
    return builder.extract_element(vector, ir.IntType(32)(0))


def _each_norm(builder: Any, chosen: Any) -> Iterator[int]:
    """Emit the loop's body once for each norm. The copy for `chosen` is the one that runs."""
    with builder.if_else(builder.icmp_signed("==", chosen, chosen.type(EUCLIDEAN)), likely=True) as (euclidean, other):
        with euclidean:
            yield EUCLIDEAN
        with other, builder.if_else(builder.icmp_signed("==", chosen, chosen.type(MANHATTAN))) as branches:
            for branch, norm in zip(branches, (MANHATTAN, CHEBYSHEV), strict=True):
                with branch:
                    yield norm


@intrinsic
def leaf_distances(typing: Any, leaves: Any, leaf: Any, query: Any, norm: Any, bound: Any, out: Any) -> Any:
    """Write the reduced distances from `query` to a leaf's points into `out`. Returns a mask of those in `bound`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        leaves_value, leaf_value, query_value, chosen, bound_value, out_value = arguments
        row = context.make_array(query)(context, builder, query_value)
        index = row.nitems.type
        first = builder.mul(leaf_value, row.nitems)
        sums = cgutils.alloca_once_value(builder, ir.VectorType(bound_value.type, LEAF)(None))
        for norm in _each_norm(builder, chosen):
            with cgutils.for_range(builder, row.nitems) as loop:
                offset = builder.mul(builder.add(first, loop.index), index(LEAF))
                values = builder.load(_vector_at(context, builder, leaves, leaves_value, offset), align=4)
                gap = builder.fsub(values, broadcast(builder, builder.load(builder.gep(row.data, [loop.index])), LEAF))
                term = builder.fmul(gap, gap) if norm == EUCLIDEAN else _larger(builder, builder.fneg(gap), gap)
                builder.store(_combine(builder, norm, term, builder.load(sums)), sums)
        total = builder.load(sums)
        builder.store(total, _vector_at(context, builder, out, out_value, index(0)), align=4)
        return _bits(builder, builder.fcmp_ordered("<=", total, broadcast(builder, bound_value, LEAF)))

    return types.int64(leaves, types.intp, query, types.intp, leaves.dtype, out), generate


@intrinsic
def distance_to_box(typing: Any, boxes: Any, node: Any, query: Any, norm: Any) -> Any:
    """The reduced distance from `query` to a node's box. It adds the columns in another order than a point's does."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        boxes_value, node_value, query_value, chosen = arguments
        columns = context.make_array(query)(context, builder, query_value).nitems
        index, real = columns.type, context.get_data_type(boxes.dtype)
        lows = builder.mul(builder.add(node_value, node_value), columns)
        starts = (
            (boxes, boxes_value, lows),
            (boxes, boxes_value, builder.add(lows, columns)),
            (query, query_value, index(0)),
        )
        total = cgutils.alloca_once_value(builder, real(0))
        for norm in _each_norm(builder, chosen):
            start = index(0)
            for width in _BOX_WIDTHS:
                stop, zeros = builder.and_(columns, index(-width)), ir.VectorType(real, width)(None)
                with builder.if_then(builder.icmp_signed("<", start, stop)):
                    sums = cgutils.alloca_once_value(builder, zeros)
                    with cgutils.for_range_slice(builder, start, stop, index(width)) as (column, _):
                        low, negated_high, value = (
                            builder.load(
                                _vector_at(context, builder, kind, array, builder.add(at, column), width), align=4
                            )
                            for kind, array, at in starts
                        )
                        gap = _larger(builder, builder.fsub(low, value), builder.fadd(negated_high, value))
                        gap = _larger(builder, gap, zeros)
                        term = builder.fmul(gap, gap) if norm == EUCLIDEAN else gap
                        builder.store(_combine(builder, norm, term, builder.load(sums)), sums)
                    part = _combine_lanes(builder, norm, builder.load(sums))
                    builder.store(_combine(builder, norm, part, builder.load(total)), total)
                start = stop
        return builder.load(total)

    return boxes.dtype(boxes, types.intp, query, types.intp), generate


@intrinsic
def leaf_sum(typing: Any, values: Any) -> Any:
    """The sum of an array that has one value for each point of a leaf."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(_vector_at(context, builder, values, arguments[0], cgutils.intp_t(0)), align=4)
        return _combine_lanes(builder, MANHATTAN, vector)  # which adds them

    return values.dtype(values), generate


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """`first * second + addend` in float64, as one instruction on a processor that has it."""
    return types.float64(*[types.float64] * 3), lambda context, builder, _, given: _multiply_add(builder, "f64", *given)


@intrinsic
def leaf_candidates(
    typing: Any, leaves: Any, biases: Any, leaf: Any, queries: Any, first_row: Any, needed: Any, out: Any
) -> Any:
    """Multiply `TILE_ROWS` queries from `first_row` on by a leaf's points in float32, keeping the sums in registers.

    Each query's element of `out` gets a bit for each point whose product plus its bias reaches the query's `needed`.
    Returns whether any bit is set.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        leaves_value, biases_value, leaf_value, queries_value, first, needed_value, out_value = arguments
        matrix = context.make_array(queries)(context, builder, queries_value)
        needed_data = context.make_array(needed)(context, builder, needed_value).data
        out_data = context.make_array(out)(context, builder, out_value).data
        columns, index = builder.extract_value(matrix.shape, 1), first.type
        rows = [builder.add(first, index(row)) for row in range(TILE_ROWS)]
        row_data = [builder.gep(matrix.data, [builder.mul(row, columns)]) for row in rows]
        vector, found = ir.VectorType(ir.FloatType(), _TILE_POINTS), [index(0)] * TILE_ROWS

        def points_at(array_type: Any, array: Any, line: Any, part: int) -> Any:
            offset = builder.add(builder.mul(line, index(LEAF)), index(part))
            return builder.load(_vector_at(context, builder, array_type, array, offset, _TILE_POINTS), align=4)

        for part in range(0, LEAF, _TILE_POINTS):
            sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
            with cgutils.for_range(builder, columns) as loop:
                values = points_at(
                    leaves, leaves_value, builder.add(builder.mul(leaf_value, columns), loop.index), part
                )
                for data, total in zip(row_data, sums, strict=True):
                    own = broadcast(builder, builder.load(builder.gep(data, [loop.index])), _TILE_POINTS)
                    builder.store(
                        _multiply_add(builder, f"v{_TILE_POINTS}f32", own, values, builder.load(total)), total
                    )
            bias = points_at(biases, biases_value, leaf_value, part)
            for place, (row, total) in enumerate(zip(rows, sums, strict=True)):
                least = broadcast(builder, builder.load(builder.gep(needed_data, [row])), _TILE_POINTS)
                bits = _bits(builder, builder.fcmp_ordered(">=", builder.fadd(builder.load(total), bias), least))
                found[place] = builder.or_(found[place], builder.shl(bits, index(part)))
        for place, bits in enumerate(found):
            builder.store(bits, builder.gep(out_data, [index(place)]))
        return builder.icmp_unsigned("!=", reduce(builder.or_, found), index(0))

    return types.boolean(leaves, biases, types.intp, queries, types.intp, needed, out), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The index of the lowest set bit of a number that is not zero."""
    return types.int64(types.int64), lambda context, builder, _, given: builder.cttz(given[0], cgutils.true_bit)

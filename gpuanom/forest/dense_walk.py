"""The walk for cuts that weigh many columns: a row descends several trees at once, one in each lane of a vector.

A node is a series of four-word pieces. The first holds its cut, the word at which its left child starts (the right
child follows that), and a leaf's path length. Each further piece holds the 16-bit weights of eight columns. A leaf
is its own left child, and no row is above its cut. Each lane adds its terms in the order of the columns, so it rounds
as every other traversal does.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuanom.core.compiling import loop
from gpuanom.device.vectors import HAS_AVX512, broadcast
from gpuanom.forest.lanes import LANES, vector_fma
from gpuanom.forest.trees import Paths, Trees

# Each term waits for the one before. Processors without AVX-512 need a second vector to work on meanwhile.
_TREES_AT_ONCE = 8 if HAS_AVX512 else 16
_PIECE_WORDS, _PIECE_COLUMNS = 4, 8
_CUT, _LEFT, _LENGTH = range(3)

_WORD = ir.IntType(32)
_WORDS, _FLOATS = ir.VectorType(_WORD, _TREES_AT_ONCE), ir.VectorType(ir.FloatType(), _TREES_AT_ONCE)


def _node_words(width: int) -> int:
    return _PIECE_WORDS * (1 + -(-width // _PIECE_COLUMNS))


class DenseWalk:
    @staticmethod
    def can_hold(trees: Trees, width: int) -> bool:
        """Whether a 32-bit link can reach every node."""
        return (len(trees.roots) + _TREES_AT_ONCE + trees.children.size) * _node_words(width) < 2**32

    def __init__(self, trees: Trees, paths: Paths, width: int) -> None:
        roots = paths.roots[paths.roots >= 0]
        roots = np.pad(roots, (0, -len(roots) % _TREES_AT_ONCE), constant_values=~0)  # leaves that add nothing
        links = np.concatenate([roots, paths.children.ravel()])
        is_split, splits = links >= 0, links[links >= 0]
        words = _node_words(width)
        self._nodes = np.zeros((len(links), words), np.uint32)
        self._nodes[:, _CUT].view(np.float32)[:] = np.append(trees.cuts, np.inf)[np.maximum(links, -1)]
        self._nodes[:, _LEFT] = words * np.where(is_split, len(roots) + 2 * links, np.arange(len(links)))
        self._nodes[:, _LENGTH] = np.where(is_split, 0, ~links)
        weights = self._nodes[:, _PIECE_WORDS:].view(np.uint16)
        if trees.columns.shape[1]:
            nodes, terms = np.nonzero(trees.weights[splits])  # an unused term has the weight 0, and names column 0
            used = splits[nodes], terms
            weights[np.flatnonzero(is_split)[nodes], trees.columns[used]] = trees.weights[used]
        else:
            weights[is_split, :width] = trees.weights[splits]
        self._root_count, self._depth = len(roots), paths.depth

    def add_lengths(self, tiles: np.ndarray, totals: np.ndarray) -> None:
        """Add each row's path lengths, in the trees that have a split, to `totals`."""
        count = min(LANES, len(totals))
        rows = np.zeros((count, 2 * (self._nodes.shape[1] - _PIECE_WORDS)), np.float32)
        places = np.empty((count, _TREES_AT_ONCE), np.uint32)
        _walk(tiles, self._nodes.reshape(-1), self._nodes.shape[1], self._root_count, self._depth, rows, places, totals)


@loop
def _walk(
    tiles: np.ndarray,
    nodes: np.ndarray,
    node_words: int,
    root_count: int,
    depth: int,
    rows: np.ndarray,
    places: np.ndarray,
    totals: np.ndarray,
) -> None:
    for index in range(len(tiles)):
        count = min(LANES, len(totals) - index * LANES)
        for column in range(tiles.shape[1]):
            for row in range(count):
                rows[row, column] = tiles[index, column, row]
        for first in range(0, root_count, _TREES_AT_ONCE):
            for row in range(count):
                for lane in range(_TREES_AT_ONCE):
                    places[row, lane] = (first + lane) * node_words
            moved, level = True, 0
            while moved and level < depth:
                moved, level = False, level + 1
                for row in range(count):
                    moved |= _descend(nodes, node_words, rows[row], places[row])
            for row in range(count):
                total = np.uint64(0)
                for lane in range(_TREES_AT_ONCE):
                    total += nodes[places[row, lane] + np.uint64(_LENGTH)]
                totals[index * LANES + row] += np.int64(total)


@intrinsic
def _descend(context: Any, nodes: Any, node_words: Any, row: Any, places: Any) -> Any:
    """Move each of the `places` to the child that `row` belongs to, and tell whether any has moved."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        nodes, row, places = (
            context.make_array(signature.args[at])(context, builder, arguments[at]).data for at in (0, 2, 3)
        )
        node_words, long = arguments[1], arguments[1].type
        offsets = [builder.load(cgutils.gep(builder, places, lane)) for lane in range(_TREES_AT_ONCE)]
        starts = [builder.gep(nodes, [builder.zext(offset, long)]) for offset in offsets]
        dot = cgutils.alloca_once_value(builder, _FLOATS(None))
        with cgutils.for_range_slice(builder, long(_PIECE_WORDS), node_words, long(_PIECE_WORDS)) as (word, _):
            values = builder.gep(row, [builder.mul(builder.sub(word, long(_PIECE_WORDS)), long(2))])
            for at, pair in enumerate(_by_word(builder, [builder.gep(start, [word]) for start in starts])):
                for half, bits in enumerate((builder.shl(pair, _WORDS(16)), builder.and_(pair, _WORDS(-1 << 16)))):
                    value = builder.load(cgutils.gep(builder, values, 2 * at + half))
                    terms = builder.bitcast(bits, _FLOATS), broadcast(builder, value, _TREES_AT_ONCE)
                    builder.store(vector_fma(builder, *terms, builder.load(dot)), dot)
        cuts, lefts, *_ = _by_word(builder, starts)
        above = builder.fcmp_ordered(">", builder.load(dot), builder.bitcast(cuts, _FLOATS))
        places = builder.bitcast(places, _WORDS.as_pointer())
        moved = builder.icmp_unsigned("!=", lefts, builder.load(places, align=4))
        rights = builder.add(lefts, broadcast(builder, builder.trunc(node_words, _WORD), _TREES_AT_ONCE))
        builder.store(builder.select(above, rights, lefts), places, align=4)
        flags = builder.bitcast(moved, ir.IntType(_TREES_AT_ONCE))
        return builder.icmp_unsigned("!=", flags, flags.type(0))

    return types.boolean(nodes, types.int64, row, places), emit


def _by_word(builder: ir.IRBuilder, addresses: list[ir.Value]) -> list[ir.Value]:
    """Load one piece for each lane, and transpose them: vector `i` holds word `i` of every piece."""

    def shuffle(first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
        return builder.shuffle_vector(first, second, ir.VectorType(_WORD, len(picks))(picks))

    def joined(parts: list[ir.Value]) -> ir.Value:
        half = len(parts) // 2
        return shuffle(joined(parts[:half]), joined(parts[half:]), list(range(4 * len(parts)))) if half else parts[0]

    def interleaved(first: ir.Value, second: ir.Value, *picks: int) -> ir.Value:
        """Within each group of four words, picks 0 to 3 are from `first`, and 4 to 7 from `second`."""
        groups = range(0, _TREES_AT_ONCE, 4)
        return shuffle(first, second, [at + pick % 4 + pick // 4 * _TREES_AT_ONCE for at in groups for pick in picks])

    piece = ir.VectorType(_WORD, _PIECE_WORDS).as_pointer()
    pieces = [builder.load(builder.bitcast(address, piece), align=4) for address in addresses]
    a, b, c, d = (joined(pieces[at::4]) for at in range(4))
    halves = [(interleaved(a, b, *picks), interleaved(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [interleaved(*half, *picks) for half in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

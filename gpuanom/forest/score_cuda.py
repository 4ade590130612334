"""Forest traversal on a GPU: choosing a kernel, laying the trees out for it, and launching it.

Each kernel's file in kernels/forest describes its layout.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuanom.core.typing import Array
from gpuanom.device import Gpu
from gpuanom.forest.grow import tag_mask
from gpuanom.forest.scaling import GUARD_CAP, single_precision_table
from gpuanom.forest.trees import Paths, Trees, first_splits, split_records, step_savings

_DEEPEST_COMPLETE = 12
_WIDEST_IN_REGISTERS = 128
_STAGE_BYTES, _MOST_STAGED_TREES = 20 << 10, 10
_AXIS, _SPARSE, _DENSE = range(3)


class _Staged(NamedTuple):
    """A forest for one of the two kernels that stage trees in shared memory."""

    name: str
    stages: Array
    shared: int
    defines: dict[str, int]


class GpuScorer:
    def __init__(self, trees: Trees, paths: Paths, scaling: np.ndarray, gpu: Gpu) -> None:
        self._trees, self._paths, self._gpu = trees, paths, gpu
        self._width = len(scaling)
        self._scaling = gpu.put(np.hstack([scaling, single_precision_table(scaling).view(np.float64)]))
        self._guard = bool(scaling[:, GUARD_CAP].any())
        self._staged = self._stage_oblique() if trees.is_oblique else self._stage_complete()

    def score(self, X: Array) -> Array:
        out = self._gpu.xp.empty(len(X))
        if self._staged is None:
            self._launch_linked("linked.cu", "score_linked", X, out)
            return out
        name, stages, shared, defines = self._staged
        cells, reading = self._cells(X)
        kernel = self._gpu.kernel(f"forest/{name}.cu", f"score_{name}", COLUMNS=self._width, **reading, **defines)
        arguments = cells, len(X), self._scaling, stages, len(stages), self._paths.divisor, out
        kernel(-(-len(X) // defines["ROWS"]), defines["THREADS"], *arguments, shared=shared)
        return out

    def explain(self, X: Array) -> Array:
        by_column = self._gpu.xp.zeros(X.shape[::-1])
        self._launch_linked("explain.cu", "explain_linked", X, self._savings, self._trees.weights.shape[1], by_column)
        return self._gpu.xp.ascontiguousarray(by_column.T)

    def _cells(self, X: Array) -> tuple[Array, dict[str, Any]]:
        in_pieces = self._gpu.address(X) % 16 == 0 and self._width * X.itemsize % 16 == 0
        cells, order = (X, 1 + in_pieces) if X.flags.c_contiguous else (X.T, 0)
        single = X.dtype == np.float32 and not self._gpu.has_fast_doubles
        return cells, {"T": X.dtype, "ORDER": order, "GUARD": self._guard, "SINGLE": single}

    def _for_all_streams(self, array: np.ndarray) -> Array:
        copy = self._gpu.put(array)
        self._gpu.synchronize()
        return copy

    def _stage_complete(self) -> _Staged | None:
        trees, depth, mask = self._trees, max(self._paths.depth, 2), tag_mask(self._width)
        if depth > _DEEPEST_COMPLETE:
            return None
        tagged = np.array_equal(trees.cuts.view(np.int32) & mask, trees.columns[:, 0])
        tree_bytes = (8 if tagged else 12) << depth
        row_bytes, count = 4 * (self._width + self._guard), len(trees.roots)

        def tile(blocks: int, stage_bytes: int) -> tuple[int, int]:
            """The rows per block and the trees per stage, with the least padding in the last stage."""
            most = min(_MOST_STAGED_TREES, max(1, stage_bytes // tree_bytes), count)
            stage = min(range(most, most // 2, -1), key=lambda size: -count % size)
            room = self._gpu.shared_bytes // blocks - 1024 - stage * tree_bytes
            return min(1024, room // row_bytes // 128 * 128), stage

        # A stage should serve many rows. If two blocks fit, one can walk its trees while the other loads.
        rows, stage = max(tile(2, _STAGE_BYTES), tile(2, _STAGE_BYTES // 2))
        if rows < 256:
            rows, stage = tile(1, _STAGE_BYTES)
        if rows < 128:
            return None
        words = _complete_trees(trees, self._paths, depth, tagged)
        words = np.pad(words, ((0, -count % stage), (0, 0))).reshape(-1, stage * words.shape[1])
        defines = {"ROWS": rows, "THREADS": rows // 2 if rows >= 512 else rows, "DEPTH": depth, "STAGE": stage}
        defines["TAG_MASK"] = mask if tagged else -1
        return _Staged("complete", self._gpu.put(words), stage * tree_bytes + rows * row_bytes, defines)

    def _stage_oblique(self) -> _Staged | None:
        trees, width = self._trees, self._width
        if width > min(_WIDEST_IN_REGISTERS, 6 * trees.weights.shape[1]):
            return None
        split_words = (3 + (width + 1) // 2) | 1
        largest = int(np.diff(first_splits(trees)).max()) * split_words + 2
        stage_words = max(_STAGE_BYTES * 2 // 4, -(-largest // 2048) * 2048)
        rows = 512 if width <= 32 else 256
        shared = 4 * (rows + max(rows * width, stage_words))
        if shared > self._gpu.shared_bytes:
            return None
        stages = _oblique_stages(trees, self._paths, width, split_words, stage_words)
        return _Staged(
            "oblique", self._gpu.put(stages), shared, {"ROWS": rows, "THREADS": rows, "STAGE_WORDS": stage_words}
        )

    @cached_property
    def _savings(self) -> Array:
        return self._for_all_streams(step_savings(self._trees))

    @cached_property
    def _linked(self) -> tuple[int, Array, Array, Array]:
        trees = self._trees
        splits = split_records(trees, self._paths)
        if trees.is_oblique and trees.columns.shape[1]:
            pairs = np.stack([trees.columns.astype(np.uint32), trees.weights.astype(np.uint32) << 16], axis=2)
            kind, terms = _SPARSE, _padded(pairs.reshape(len(pairs), 2 * pairs.shape[1]), 4)
        else:
            kind, terms = (_DENSE if trees.is_oblique else _AXIS), _padded(trees.weights, 8).view(np.uint32)
        roots, splits, terms = map(self._for_all_streams, (self._paths.roots, splits, terms))
        return kind, roots, splits, terms

    def _launch_linked(self, file: str, name: str, X: Array, *extra: Any) -> None:
        threads, row_bytes = 256, 32 * -(-self._width // 8)
        room = self._gpu.shared_bytes - 4096
        # Small tiles leave room for many blocks and for the cache that holds the trees.
        rows = next((rows for rows in (128, 64) if rows * row_bytes <= 16 << 10), 32)
        while rows > 4 and rows * row_bytes > room // 3:
            rows //= 2
        spills, blocks = rows * row_bytes > room, -(-len(X) // rows)
        spill = self._gpu.xp.empty(blocks * rows * row_bytes // 4 if spills else 1, np.float32)
        kind, roots, splits, terms = self._linked
        cells, reading = self._cells(X)
        kernel = self._gpu.kernel(
            f"forest/{file}", name, ROWS=rows, THREADS=threads, CUTS=kind, SPILL=spills, **reading
        )
        forest = roots, len(roots), splits, terms, terms.shape[1] // 4, self._paths.divisor
        arguments = cells, len(X), self._width, self._scaling, *forest, spill, *extra
        kernel(blocks, threads, *arguments, shared=0 if spills else rows * row_bytes)


def _padded(array: np.ndarray, multiple: int) -> np.ndarray:
    out = np.zeros((len(array), -(-array.shape[1] // multiple) * multiple), array.dtype)
    out[:, : array.shape[1]] = array
    return out


def _complete_trees(trees: Trees, paths: Paths, depth: int, tagged: bool) -> np.ndarray:
    """One row of words per tree. Below an early leaf, a cut that nothing exceeds leads left to that leaf's length."""
    links, levels = paths.roots[:, None], [np.full((len(paths.roots), 1), -1)]
    children = np.vstack([paths.children, [[0, 0]]])
    for _ in range(depth):
        levels.append(np.maximum(links, -1))
        links = np.where(links[..., None] < 0, links[..., None], children[levels[-1]]).reshape(len(links), -1)
    splits = np.hstack(levels)
    nodes = np.append(trees.cuts, np.float32(np.inf)).view(np.int32)[splits]
    if not tagged:
        nodes = np.stack([nodes, np.append(trees.columns, 0)[splits]], axis=2).reshape(len(nodes), -1)
    return np.hstack([nodes, ~links]).astype(np.uint32)


def _oblique_stages(trees: Trees, paths: Paths, width: int, split_words: int, stage_words: int) -> np.ndarray:
    weights = trees.weights
    if trees.columns.shape[1]:
        weights = np.zeros((len(weights), width), np.uint16)
        splits, terms = np.nonzero(trees.weights)
        weights[splits, trees.columns[splits, terms]] = trees.weights[splits, terms]
    records = np.zeros((len(weights), split_words), np.int32)
    records[:, 0] = trees.cuts.view(np.int32)
    records[:, 3 : 3 + (width + 1) // 2] = _padded(weights, 2).view(np.int32)
    starts = first_splits(trees)
    needed = starts * split_words + np.arange(len(starts))
    stages, first = [], 0
    while first < len(trees.roots):
        last = int(np.searchsorted(needed, needed[first] + stage_words - 1, "right")) - 1
        own = slice(starts[first], starts[last])
        links = np.concatenate([paths.roots[first:last], paths.children[own].ravel()])
        links = np.where(links < 0, links, (links - own.start) * split_words + 1 + last - first)
        records[own, 1:3] = links[last - first :].reshape(-1, 2)
        words = np.concatenate([[last - first], links[: last - first], records[own].ravel()])
        stages.append(np.pad(words, (0, stage_words - len(words))))
        first = last
    return np.array(stages, np.int32)

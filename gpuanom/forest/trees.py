"""A forest as flat arrays, and the path lengths that follow from them."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpuanom.core.model_file import State

MAX_DEPTH = 255
# Scores are identical on every device because path lengths are whole multiples of 1 / UNIT, which add exactly.
UNIT = 1 << 20
# This many of the longest paths still fit in 32 bits.
TREES_PER_WORD = 8


class Trees(NamedTuple):
    """A link is the index of a split if it is not negative; otherwise a leaf that held `~link` sampled rows.

    Each split has one link to it, from `roots` or from an earlier split of its tree, and a tree's splits are
    adjacent. A row goes right when its value, or its dot product with the weights, is above the cut.
    """

    roots: np.ndarray  # int32 (trees,)
    children: np.ndarray  # int32 (splits, 2)
    cuts: np.ndarray  # float32 (splits,)
    columns: np.ndarray  # int32 (splits, terms), ascending; no terms if every split weighs every column
    weights: np.ndarray  # uint16 (splits, terms), a float32's upper half; no terms if cuts are axis-parallel

    @property
    def is_oblique(self) -> bool:
        return self.weights.shape[1] > 0

    def float_weights(self) -> np.ndarray:
        return (self.weights.astype(np.uint32) << 16).view(np.float32)

    def term_columns(self) -> np.ndarray:
        """`columns`, written out even if every split weighs every column."""
        if self.columns.shape[1]:
            return np.array(self.columns, order="C")
        return np.tile(np.arange(self.weights.shape[1], dtype=np.int32), (len(self.cuts), 1))


class Paths(NamedTuple):
    """`Trees`' links with each leaf as `~(path length * UNIT)`, and what else traversal needs."""

    roots: np.ndarray
    children: np.ndarray
    depth: int  # of the deepest leaf
    divisor: float  # the sum of path lengths that scores 0.5


def concatenate(parts: list[Trees]) -> Trees:
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0] + [len(part.cuts) for part in parts[:-1]]).tolist()
    moved = [
        part._replace(roots=shifted(part.roots, start), children=shifted(part.children, start))
        for part, start in zip(parts, starts, strict=True)
    ]
    return Trees(*map(np.concatenate, zip(*moved, strict=True)))


def shifted(links: np.ndarray, by: int | np.ndarray) -> np.ndarray:
    """`links` after the splits have moved `by` places. Leaves stay as they are."""
    return links + (links >= 0) * np.asarray(by, links.dtype)


def average_path_length(sizes: np.ndarray) -> np.ndarray:
    """c(n): the mean depth at which a random tree isolates one of n rows."""
    n = np.maximum(sizes, 2).astype(np.float64)
    return np.where(sizes <= 2, sizes == 2, 2 * (np.log(n - 1) + np.euler_gamma) - 2 * (n - 1) / n)


def levels(trees: Trees) -> Iterator[np.ndarray]:
    """The splits of all trees at each depth, from the roots down."""
    links = trees.roots
    while len(splits := links[links >= 0]):
        yield splits
        links = trees.children[splits].ravel()


def sums_below(trees: Trees, leaf_values: np.ndarray) -> np.ndarray:
    """For each side of each split, the sum of `leaf_values` over the leaves on that side."""
    sums = leaf_values.astype(np.int64)
    for splits in reversed(list(levels(trees))):
        links = trees.children[splits]
        sums[splits] = np.where(links < 0, sums[splits], sums[np.maximum(links, 0)].sum(axis=2))
    return sums


def paths_of(trees: Trees, sample_size: int) -> Paths:
    def with_lengths(links: np.ndarray, depths: np.ndarray | int) -> np.ndarray:
        # A sample of one row has no path at all; like any sample of equal rows, it scores everything 0.5.
        lengths = depths + average_path_length(np.maximum(~links, 0)) + (sample_size == 1)
        return np.where(links < 0, ~np.rint(lengths * UNIT).astype(np.int32), links)

    depths = np.zeros(len(trees.cuts), np.int64)
    for depth, splits in enumerate(levels(trees), 1):
        depths[splits] = depth
    neutral = ~int(with_lengths(np.array([~sample_size]), 0)[0])
    return Paths(
        with_lengths(trees.roots, 0),
        with_lengths(trees.children, depths[:, None]),
        int(depths.max(initial=0)),
        float(neutral * len(trees.roots)),
    )


def first_splits(trees: Trees) -> np.ndarray:
    """Where each tree's splits start, and where the last one's end."""
    count = len(trees.cuts)
    starts = np.append(np.where(trees.roots < 0, count, trees.roots), count).astype(np.int64)
    return np.minimum.accumulate(starts[::-1])[::-1]


def split_records(trees: Trees, paths: Paths) -> np.ndarray:
    """Each split as four adjacent words, for a walk: its cut, its column if it has only one, and its two links."""
    columns = np.zeros(len(trees.cuts), np.int32) if trees.is_oblique else trees.columns[:, 0]
    return np.column_stack([trees.cuts.view(np.int32), columns, paths.children])


def step_savings(trees: Trees) -> np.ndarray:
    """How much each side of each split shortens a row's expected path, times UNIT: c(parent) - 1 - c(child)."""
    sizes = sums_below(trees, ~trees.children)
    return UNIT * (average_path_length(sizes.sum(axis=1, keepdims=True)) - 1 - average_path_length(sizes))


def restore_trees(state: State, n_columns: int) -> Trees:
    """The trees of a model file, with every invariant that traversal relies on checked."""
    roots, children = state.array("roots", "i4", (None,)), state.array("children", "i4", (None, 2))
    count = len(children)
    cuts, columns = state.array("cuts", "f4", (count,)), state.array("columns", "i4", (count, None))
    weights = state.array("weights", "u2", (count, None))
    terms = (columns.shape[1], weights.shape[1])
    state.require(terms in ((1, 0), (0, n_columns)) or 0 < terms[0] == terms[1] < n_columns, "number of terms")
    state.require(((columns >= 0) & (columns < n_columns)).all(), "column index")
    state.require(not np.isnan(cuts).any() and (weights & 0x7F80 != 0x7F80).all(), "cut")
    links = np.concatenate([roots, children.ravel()])
    state.require(len(roots) and np.array_equal(np.sort(links[links >= 0]), np.arange(count)), "links")
    parents, sides = np.nonzero(children >= 0)
    starts, below = roots[roots >= 0], children[parents, sides]
    state.require((below > parents).all() and (np.diff(starts) > 0).all(), "order of splits")
    state.require((np.searchsorted(starts, below, "right") == np.searchsorted(starts, parents, "right")).all(), "tree")
    trees = Trees(roots, children, cuts, columns, weights)
    state.require(not list(islice(levels(trees), MAX_DEPTH, MAX_DEPTH + 1)), "depth")
    return trees

// Exact k-NN through the tree. Each thread handles one query, and a warp starts from the home leaf of its middle lane.
// SLOTS is the length of the list in registers, or 0 for a heap.
#include "neighbors/lists.cuh"
#include "neighbors/walk.cuh"

struct Nearest {
#if SLOTS
  SortedList<SLOTS> list;
#else
  HeapList list;
#endif
  Query query;
  const real *leaves, *boxes;
  int first_leaf, skip;
  real bound;

  __device__ __forceinline__ bool wants(int node) const { return box_distance(boxes, node, query) <= bound; }
  __device__ __forceinline__ int first_child(int node) const { return nearer_child(boxes, first_leaf, node, query); }
  __device__ __forceinline__ void visit(int leaf) {
    const real* points = packed_row(leaves, leaf * LEAF);
    real distances[1][LEAF];
    tile_distances<FUSED>(points, &query, distances);
    // Filter first and insert after, so that the lanes insert side by side.
    const real reach = bound * (1 + FUSING_ERROR);
    unsigned close = 0;
    #pragma unroll
    for (int point = 0; point < LEAF; point++) close |= unsigned(distances[0][point] <= reach) << point;
    if (skip >> 5 == leaf) close &= ~(1u << (skip & 31));
    for (; close; close &= close - 1) {
      int point = __ffs(close) - 1;
      list.offer({point_distance<LEAF>(points + point, query), leaf * LEAF + point});
      bound = list.bound();
    }
  }
};

extern "C" __global__ void __launch_bounds__(128) nearest_in_tree(
    int count, const real* __restrict__ leaves, const real* __restrict__ boxes, int first_leaf,
    const real* __restrict__ queries, const int* __restrict__ homes, const int* __restrict__ skips, int k,
    real* __restrict__ distances, int* __restrict__ positions) {
  if (thread_index() / 32 * 32 >= count) return;
  bool idle = thread_index() >= count;
  int row = idle ? count - 1 : thread_index();
  Nearest nearest;
  nearest.query.load(queries, row);
  nearest.leaves = leaves, nearest.boxes = boxes, nearest.first_leaf = first_leaf, nearest.skip = skips[row];
  nearest.bound = idle ? -1 : FARTHEST;
  nearest.list.open(distances + (long long)row * k, positions + (long long)row * k, idle ? 0 : k);
  walk(nearest, first_leaf, first_leaf + __shfl_sync(WARP, homes[row], 16));
  nearest.list.close();
}

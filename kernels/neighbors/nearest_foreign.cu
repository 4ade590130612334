// One round of Boruvka's algorithm: each searching point's lightest edge, in mutual reachability, out of its
// component. Each thread handles one point. Points of one component share their best weight so far through `bounds`.
// `bits` is the unsigned integer of the size of `real`: weights are not negative, so their bits order as they do.
#include "neighbors/walk.cuh"

struct Foreign {
  Query query;
  const real *leaves, *boxes, *cores, *node_cores;
  const int *components, *node_components;
  real* shared_bound;
  int first_leaf, component, target;
  real floor, bound;

  __device__ __forceinline__ bool wants(int node) const {
    return node_components[node] != component && fmax(floor, node_cores[node]) < bound &&
           box_distance(boxes, node, query) < bound;
  }
  __device__ __forceinline__ int first_child(int node) const { return nearer_child(boxes, first_leaf, node, query); }
  __device__ __forceinline__ void visit(int leaf) {
    real distances[1][LEAF];
    tile_distances<EXACT>(packed_row(leaves, leaf * LEAF), &query, distances);
    real before = bound;
    #pragma unroll
    for (int point = 0; point < LEAF; point++) {
      int position = leaf * LEAF + point;
      real weight = fmax(fmax(distances[0][point], cores[position]), floor);
      if (weight < bound && components[position] != component) bound = weight, target = position;
    }
    real shared = *(volatile real*)shared_bound;
    if (shared < bound) {
      bound = shared, target = -1;
    } else if (bound < before) {
      bits pattern;
      memcpy(&pattern, &bound, sizeof(bits));
      atomicMin((bits*)shared_bound, pattern);
    }
  }
};

extern "C" __global__ void __launch_bounds__(128) nearest_foreign(
    int count, const real* __restrict__ leaves, const real* __restrict__ boxes, int first_leaf,
    const int* __restrict__ searching, const real* __restrict__ cores, const real* __restrict__ node_cores,
    const int* __restrict__ components, const int* __restrict__ node_components, real* bounds,
    real* __restrict__ floors, int* __restrict__ targets) {
  if (thread_index() / 32 * 32 >= count) return;
  bool idle = thread_index() >= count;
  int point = searching[idle ? count - 1 : thread_index()];
  Foreign foreign;
  foreign.query.load(leaves, point);
  foreign.leaves = leaves, foreign.boxes = boxes, foreign.first_leaf = first_leaf;
  foreign.cores = cores, foreign.node_cores = node_cores;
  foreign.components = components, foreign.node_components = node_components;
  foreign.component = components[point], foreign.shared_bound = bounds + foreign.component;
  foreign.floor = idle ? FARTHEST : floors[point], foreign.target = -1;
  foreign.bound = idle ? 0 : *(volatile real*)foreign.shared_bound;
  walk(foreign, first_leaf, first_leaf + __shfl_sync(WARP, point, 16) / LEAF);
  if (!idle) floors[point] = fmax(foreign.floor, foreign.bound), targets[point] = foreign.target;
}

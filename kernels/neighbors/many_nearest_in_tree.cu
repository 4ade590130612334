// Exact k-NN through the tree for a k too large for registers. A warp owns a query and a lane owns a point of the
// leaf. Points within the bound pile up in shared memory; a full pile is sorted and cut to k, which lowers the bound.
#include "neighbors/lists.cuh"
#include "neighbors/walk.cuh"

struct Pile {
  Query query;
  const real *leaves, *boxes;
  Neighbor* entries;
  int first_leaf, skip, k, capacity, size;
  real bound;

  __device__ __forceinline__ bool wants(int node) const { return box_distance(boxes, node, query) <= bound; }
  __device__ __forceinline__ int first_child(int node) const { return nearer_child(boxes, first_leaf, node, query); }
  __device__ __forceinline__ void visit(int leaf) {
    int lane = threadIdx.x % 32, position = leaf * LEAF + lane;
    real distance = point_distance<LEAF>(packed_row(leaves, position), query);
    bool close = distance <= bound && position != skip;
    unsigned arrivals = __ballot_sync(WARP, close);
    if (close) entries[size + __popc(arrivals & ((1u << lane) - 1))] = {distance, position};
    size += __popc(arrivals);
    if (size > capacity - LEAF) cut();
  }

  // A bitonic sort whose comparisons all point one way, so that the places past `size` can be left out.
  __device__ __forceinline__ void cut() {
    __syncwarp();
    for (int run = 2; run < 2 * size; run *= 2)
      for (int gap = run / 2; gap; gap /= 2) {
        for (int pair = threadIdx.x % 32; pair < capacity / 2; pair += 32) {
          int low = 2 * pair - (pair & (gap - 1)), high = low ^ (2 * gap == run ? run - 1 : gap);
          if (high >= size) continue;
          Neighbor first = entries[low], second = entries[high];
          if (second.before(first)) entries[low] = second, entries[high] = first;
        }
        __syncwarp();
      }
    size = k, bound = entries[k - 1].distance;
  }
};

// `capacity` is a power of two, at least k + 32.
extern "C" __global__ void __launch_bounds__(128) many_nearest_in_tree(
    int count, const real* __restrict__ leaves, const real* __restrict__ boxes, int first_leaf,
    const real* __restrict__ queries, const int* __restrict__ homes, const int* __restrict__ skips, int k,
    real* __restrict__ distances, int* __restrict__ positions, int capacity) {
  extern __shared__ Neighbor piles[];
  long long row = thread_index() / 32;
  if (row >= count) return;
  Pile pile;
  pile.query.load(queries, row);
  pile.leaves = leaves, pile.boxes = boxes, pile.first_leaf = first_leaf, pile.skip = skips[row];
  pile.entries = piles + threadIdx.x / 32 * capacity, pile.k = k, pile.capacity = capacity, pile.size = 0;
  pile.bound = FARTHEST;
  walk(pile, first_leaf, first_leaf + homes[row]);
  pile.cut();
  for (int i = threadIdx.x % 32; i < k; i += 32)
    distances[row * k + i] = pile.entries[i].distance, positions[row * k + i] = pile.entries[i].position;
}

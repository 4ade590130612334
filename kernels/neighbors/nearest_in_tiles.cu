// Exact Euclidean k-NN where no tree prunes. Tensor cores compare every pair in half precision, and a pair that
// might be among the nearest, rounding allowed for, is measured exactly. Each thread handles one query, and a
// block starts from its own part of the tree.
#include "neighbors/lists.cuh"
#include "neighbors/tiles.cuh"

// Candidates wait until one thread has this many, so that the lanes measure theirs side by side.
constexpr int MOST_WAITING = 16;

// A bit for each point of the leaf that has the affinity that this lane's own query needs.
__device__ __forceinline__ unsigned candidates(Products& affinities, const float (&needed)[4]) {
  bool any = false;
  #pragma unroll
  for (int i = 0; i < 32; i++) any |= affinities.at(i / 8, i % 8) >= needed[i / 8];
  if (!__any_sync(WARP, any)) return 0;
  unsigned own = 0;
  #pragma unroll
  for (int query = 0; query < 4; query++) {
    unsigned found = 0;
    #pragma unroll
    for (int i = 0; i < 8; i++) found |= unsigned(affinities.at(query, i) >= needed[query]) << (i / 2 * 8 + i % 2);
    found <<= Products::point(0);
    found |= __shfl_xor_sync(WARP, found, 1);
    found |= __shfl_xor_sync(WARP, found, 2);
    if (threadIdx.x % 4 == query) own = found;
  }
  return own;
}

// `margins` holds, for each query, the needed affinity as a polynomial in its search radius.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) nearest_in_tiles(
    int count, const real* __restrict__ points, const unsigned* __restrict__ rounded_points,
    const float* __restrict__ biases, int stages, const real* __restrict__ queries,
    const unsigned* __restrict__ rounded_queries, const double* __restrict__ margins, double scale,
    const int* __restrict__ homes, const int* __restrict__ skips, int k, real* __restrict__ distances,
    int* __restrict__ positions) {
  __shared__ Stage staged;
  bool idle = thread_index() >= count;
  int row = idle ? count - 1 : thread_index();
  HeapList list;
  list.open(distances + (long long)row * k, positions + (long long)row * k, idle ? 0 : k);
  QueryOperands operands;
  operands.load(rounded_queries);
  float needed[4];
  uint2 waiting[MOST_WAITING + STAGE];  // a leaf's first position, and its candidates
  int leaves_waiting = 0, points_waiting = 0;

  auto measure_waiting = [&] {
    Query query;
    query.load(queries, row);
    int skip = skips[row];
    uint2 current = {0, 0};
    for (leaves_waiting = 0; points_waiting; points_waiting--, current.y &= current.y - 1) {
      if (!current.y) current = waiting[leaves_waiting++];
      int position = current.x + __ffs(current.y) - 1;
      if (position != skip) list.offer({point_distance<1>(points + (long long)position * COLUMNS, query), position});
    }
    leaves_waiting = 0;
    const double* margin = margins + 3ll * row;
    double radius = sqrt(double(list.bound())) * scale;
    // Padding has a bias of minus infinity, which must never be enough.
    float own = idle ? 3e38 : fmax(margin[0] - radius * (margin[1] + radius * margin[2]), -3e38);
    #pragma unroll
    for (int i = 0; i < 4; i++) needed[i] = __shfl_sync(WARP, own, threadIdx.x % 32 / 4 * 4 + i);
  };
  measure_waiting();

  int home = homes[min(blockIdx.x * (long long)THREADS + THREADS / 2, count - 1ll)] / STAGE;
  for (int turn = 0; turn < 1 << (32 - __clz(stages - 1)); turn++) {
    int stage = home ^ turn;
    if (stage >= stages) continue;
    const uint4* tile = staged.load(rounded_points, biases, stage);
    #pragma unroll 1
    for (int leaf = 0; leaf < STAGE; leaf++) {
      Products affinities;
      affinities.start_from(staged.biases + leaf * LEAF);
      affinities.add(operands, tile + leaf * LEAF_VECTORS, [](auto add) { add(FRONT, FRONT), add(BACK, BACK); });
      unsigned found = candidates(affinities, needed);
      if (found) waiting[leaves_waiting++] = {unsigned(stage * STAGE + leaf) * LEAF, found};
      points_waiting += __popc(found);
    }
    if (__syncthreads_or(points_waiting >= MOST_WAITING)) measure_waiting();
  }
  measure_waiting();
  list.close();
}

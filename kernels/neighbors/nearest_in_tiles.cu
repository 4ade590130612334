// Exact Euclidean k-NN where no tree prunes. Tensor cores compare every pair in half precision, and a pair that
// might be among the nearest, rounding allowed for, is measured exactly. A thread owns a query; a block of 256
// takes STAGE leaves at a time, starting from its own part of the tree.
//
// Rounded rows are laid out as [leaf][step][32 rows][32 columns]. Lane 4g + t loads columns 8t to 8t + 7 of a
// step. It holds the products of its quad's four queries with points 8j + 2t and 8j + 2t + 1, for j below 4.
#include "neighbors/lists.cuh"

constexpr int THREADS = 256, STEPS = (COLUMNS + 31) / 32, LEAF_VECTORS = STEPS * 128;
constexpr bool STAGED = STAGE * STEPS <= 16, HELD = STEPS <= 4;
constexpr int STEP_UNROLL = HELD ? STEPS : 2;
// Candidates wait until one thread has this many, so that the lanes measure theirs side by side.
constexpr int PATIENCE = 16;

#ifdef __CUDA_ARCH__
// sums += a (16 x 16) times b (16 x 8), in the fragments of PTX's mma.m16n8k16.
__device__ __forceinline__ void mma_m16n8k16(float (&sums)[4], uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#endif
}
#endif

// The four queries of a quad, and the affinity that a point needs to be a candidate for each.
struct Quad {
  const uint4* rounded;
  uint4 held[HELD ? STEPS : 1][4];
  float needed[4];

  __device__ __forceinline__ void load(const uint4* warp_queries) {
    int lane = threadIdx.x % 32;
    rounded = warp_queries + lane / 4 * 16 + lane % 4;
    #pragma unroll
    for (int i = 0; i < (HELD ? STEPS * 4 : 0); i++) held[i / 4][i % 4] = rounded[i / 4 * 128 + i % 4 * 4];
  }
  __device__ __forceinline__ uint4 fragment(int step, int query) const {
    return HELD ? held[HELD ? step : 0][query] : rounded[step * 128 + query * 4];
  }
  __device__ __forceinline__ void share_needed(float own) {
    #pragma unroll
    for (int query = 0; query < 4; query++) needed[query] = __shfl_sync(WARP, own, threadIdx.x % 32 / 4 * 4 + query);
  }

  // A bit for each point of the leaf that is a candidate for this lane's own query.
  __device__ __forceinline__ unsigned candidates(const uint4* leaf, const float* biases) const {
    int lane = threadIdx.x % 32;
    float affinity[2][4][4];
    #pragma unroll
    for (int j = 0; j < 4; j++) {
      float2 bias = ((const float2*)biases)[4 * j + lane % 4];
      #pragma unroll
      for (int i = 0; i < 8; i++) affinity[i / 4][j][i % 4] = i % 2 ? bias.y : bias.x;
    }
    #pragma unroll STEP_UNROLL
    for (int step = 0; step < STEPS; step++) {
      uint4 own[4] = {fragment(step, 0), fragment(step, 1), fragment(step, 2), fragment(step, 3)};
      #pragma unroll
      for (int j = 0; j < 4; j++) {
        uint4 point = leaf[step * 128 + j * 32 + lane];
        #pragma unroll
        for (int pair = 0; pair < 2; pair++) {
          uint4 upper = own[2 * pair], lower = own[2 * pair + 1];
          mma_m16n8k16(affinity[pair][j], {upper.x, lower.x, upper.y, lower.y}, {point.x, point.y});
          mma_m16n8k16(affinity[pair][j], {upper.z, lower.z, upper.w, lower.w}, {point.z, point.w});
        }
      }
    }
    bool any = false;
    #pragma unroll
    for (int i = 0; i < 32; i++) any |= affinity[i / 16][i / 4 % 4][i % 4] >= needed[i / 16 * 2 + i % 4 / 2];
    if (!__any_sync(WARP, any)) return 0;

    unsigned own = 0;
    #pragma unroll
    for (int query = 0; query < 4; query++) {
      unsigned found = 0;
      #pragma unroll
      for (int i = 0; i < 8; i++)
        found |= unsigned(affinity[query / 2][i / 2][query % 2 * 2 + i % 2] >= needed[query]) << (i / 2 * 8 + i % 2);
      found <<= lane % 4 * 2;
      found |= __shfl_xor_sync(WARP, found, 1);
      found |= __shfl_xor_sync(WARP, found, 2);
      if (lane % 4 == query) own = found;
    }
    return own;
  }
};

// `margins` holds, for each query, the needed affinity as a polynomial in its search radius.
extern "C" __global__ void __launch_bounds__(256, 2) nearest_in_tiles(
    int count, const real* __restrict__ points, const unsigned* __restrict__ rounded_points,
    const float* __restrict__ biases, int stages, const real* __restrict__ queries,
    const unsigned* __restrict__ rounded_queries, const double* __restrict__ margins, double scale,
    const int* __restrict__ homes, const int* __restrict__ skips, int k, real* __restrict__ distances,
    int* __restrict__ positions) {
  __shared__ uint4 staged[STAGED ? STAGE * LEAF_VECTORS : 1];
  __shared__ __align__(8) float staged_biases[STAGE * LEAF];
  bool idle = thread_index() >= count;
  int row = idle ? count - 1 : thread_index();
  HeapList list;
  list.open(distances + (long long)row * k, positions + (long long)row * k, idle ? 0 : k);
  Quad quad;
  quad.load((const uint4*)rounded_queries + thread_index() / 32 * LEAF_VECTORS);
  uint2 waiting[PATIENCE + STAGE];  // a leaf's first position, and its candidates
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
    quad.share_needed(idle ? 3e38 : fmax(margin[0] - radius * (margin[1] + radius * margin[2]), -3e38));
  };
  quad.share_needed(idle ? 3e38f : -3e38f);

  int home = homes[min(blockIdx.x * (long long)THREADS + THREADS / 2, count - 1ll)] / STAGE;
  for (int turn = 0; turn < 1 << (32 - __clz(stages - 1)); turn++) {
    int stage = home ^ turn;
    if (stage >= stages) continue;
    const uint4* tile = (const uint4*)rounded_points + (long long)stage * STAGE * LEAF_VECTORS;
    if (STAGED) {
      #pragma unroll
      for (int i = 0; i < STAGE * LEAF_VECTORS; i += THREADS)
        if (i + threadIdx.x < STAGE * LEAF_VECTORS) staged[i + threadIdx.x] = tile[i + threadIdx.x];
    }
    for (int i = threadIdx.x; i < STAGE * LEAF; i += THREADS) staged_biases[i] = biases[stage * STAGE * LEAF + i];
    __syncthreads();
    #pragma unroll 1
    for (int leaf = 0; leaf < STAGE; leaf++) {
      unsigned found = quad.candidates((STAGED ? staged : tile) + leaf * LEAF_VECTORS, staged_biases + leaf * LEAF);
      if (found) waiting[leaves_waiting++] = {unsigned(stage * STAGE + leaf) * LEAF, found};
      points_waiting += __popc(found);
    }
    if (__syncthreads_or(points_waiting >= PATIENCE)) measure_waiting();
  }
  measure_waiting();
  list.close();
}

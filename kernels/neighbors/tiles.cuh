// Products of all queries with all points on the tensor cores, for a block of 256 queries and STAGE leaves at a time.
//
// Operands are half precision, laid out as [leaf][STEPS][32 rows][32 halves]. Lane 4g + t loads halves 8t to 8t + 7
// of a step. It holds the products of its quad's four queries with points 8j + 2t and 8j + 2t + 1, for j below 4.

constexpr int THREADS = 256, LEAF_VECTORS = STEPS * 128;
constexpr bool STAGED = STAGE * STEPS <= 16, HELD = STEPS <= 8;
constexpr int STEP_UNROLL = HELD ? STEPS : 2, RESIDENT_BLOCKS = HELD && STEPS > 4 ? 1 : 2;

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

// The operands of a quad's four queries: in registers if they fit.
struct QueryOperands {
  const uint4* first;
  uint4 held[HELD ? STEPS : 1][4];

  __device__ __forceinline__ void load(const unsigned* operands) {
    long long warp = ((long long)blockIdx.x * THREADS + threadIdx.x) / 32;
    first = (const uint4*)operands + warp * LEAF_VECTORS + threadIdx.x % 32 / 4 * 16 + threadIdx.x % 4;
    #pragma unroll
    for (int i = 0; i < (HELD ? STEPS * 4 : 0); i++) held[i / 4][i % 4] = first[i / 4 * 128 + i % 4 * 4];
  }
  __device__ __forceinline__ uint4 at(int step, int query) const {
    return HELD ? held[HELD ? step : 0][query] : first[step * 128 + query * 4];
  }
};

// Which four of a lane's eight halves a product takes.
enum Part { FRONT, BACK };

struct Products {
  float fragments[2][4][4];

  // The lane's i-th point, of eight, is number `point(i)` of the leaf.
  __device__ __forceinline__ static int point(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  __device__ __forceinline__ float& at(int query, int i) { return fragments[query / 2][i / 2][query % 2 * 2 + i % 2]; }

  __device__ __forceinline__ void start_from(const float* biases) {
    #pragma unroll
    for (int i = 0; i < 8; i += 2) {
      float2 bias = *(const float2*)(biases + point(i));
      #pragma unroll
      for (int query = 0; query < 4; query++) at(query, i) = bias.x, at(query, i + 1) = bias.y;
    }
  }

  // Calls `multiply` at each step with a function that adds one part of the queries times one part of the points.
  template <class Multiply>
  __device__ __forceinline__ void add(const QueryOperands& queries, const uint4* leaf, Multiply multiply) {
    #pragma unroll STEP_UNROLL
    for (int step = 0; step < STEPS; step++) {
      uint4 own[4], points[4];
      #pragma unroll
      for (int i = 0; i < 4; i++)
        own[i] = queries.at(step, i), points[i] = leaf[step * 128 + i * 32 + threadIdx.x % 32];
      multiply([&](Part of_queries, Part of_points) {
        #pragma unroll
        for (int i = 0; i < 8; i++) {
          uint4 upper = own[i % 2 * 2], lower = own[i % 2 * 2 + 1], other = points[i / 2];
          uint4 front = {upper.x, lower.x, upper.y, lower.y}, back = {upper.z, lower.z, upper.w, lower.w};
          uint2 part = of_points == FRONT ? uint2{other.x, other.y} : uint2{other.z, other.w};
          mma_m16n8k16(fragments[i % 2][i / 2], of_queries == FRONT ? front : back, part);
        }
      });
    }
  }
};

struct Stage {
  uint4 operands[STAGED ? STAGE * LEAF_VECTORS : 1];
  float biases[STAGE * 32];

  // Copies a stage into this shared memory, unless it is too wide, and returns where its operands are.
  __device__ __forceinline__ const uint4* load(const unsigned* all_operands, const float* all_biases, int stage) {
    const uint4* source = (const uint4*)all_operands + (long long)stage * STAGE * LEAF_VECTORS;
    #pragma unroll
    for (int i = 0; i < (STAGED ? STAGE * LEAF_VECTORS : 0); i += THREADS)
      if (i + threadIdx.x < STAGE * LEAF_VECTORS) operands[i + threadIdx.x] = source[i + threadIdx.x];
    if (threadIdx.x < STAGE * 32) biases[threadIdx.x] = all_biases[stage * STAGE * 32 + threadIdx.x];
    __syncthreads();
    return STAGED ? operands : source;
  }
};

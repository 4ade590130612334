// Scores under axis-parallel trees padded to complete ones of DEPTH >= 2 levels: no branches, no links.
//
// A thread walks ROWS / THREADS rows of the block's tile through STAGE trees at a time, staged in shared memory.
// A tree is its cuts (root at 1, children at 2i and 2i + 1), then its leaves' path lengths. With a TAG_MASK a cut's
// low bits name its column; without, each cut is followed by its column.
// Shared-memory loads bound this kernel, so the top two levels are read once for all of a thread's rows.
// Defines: those of rows.cuh, COLUMNS, DEPTH, STAGE, TAG_MASK (-1 for none).
#include "forest/rows.cuh"

constexpr int EACH = ROWS / THREADS, LEAVES = 1 << DEPTH;
constexpr int NODE_WORDS = TAG_MASK < 0 ? 2 : 1, TREE_WORDS = (NODE_WORDS + 1) * LEAVES;

#if TAG_MASK < 0
struct __align__(8) Node {
  unsigned cut, index;
  __device__ unsigned column() const { return index; }
};
#else
struct Node {
  unsigned cut;
  __device__ unsigned column() const { return cut & TAG_MASK; }
};
#endif
struct __align__(16) Top { Node nodes[4]; };

__device__ inline bool goes_right(Node node, const float* row) {
  // The stride comes from blockDim, not ROWS: one multiply-add, where a constant becomes three instructions.
  return *(const float*)((const char*)row + node.column() * (blockDim.x * EACH * 4)) > __uint_as_float(node.cut);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) score_complete(
    const T* __restrict__ X, long long n, const double* __restrict__ scaling, const unsigned* __restrict__ forest,
    int stages, double divisor, double* __restrict__ out) {
  extern __shared__ uint4 stage[];
  constexpr int STAGE_SIZE = STAGE * TREE_WORDS / 4;
  float* tile = (float*)(stage + STAGE_SIZE);
  float* excess = tile + COLUMNS * ROWS;
  load_tile(X, n, COLUMNS, scaling, tile, excess);

  unsigned long long totals[EACH] = {};
  for (const uint4* next = (const uint4*)forest; stages--; next += STAGE_SIZE) {
    #pragma unroll
    for (int i = 0; i < STAGE_SIZE; i += THREADS)
      if (i + threadIdx.x < STAGE_SIZE) stage[i + threadIdx.x] = next[i + threadIdx.x];
    __syncthreads();
    unsigned sums[EACH] = {};  // the launcher keeps STAGE small enough for 32 bits
    #pragma unroll
    for (int t = 0; t < STAGE; t++) {
      const char* tree = (const char*)stage + t * TREE_WORDS * 4;
      const Top top = *(const Top*)tree;
      #pragma unroll
      for (int r = 0; r < EACH; r++) {
        const float* row = tile + r * THREADS + threadIdx.x;
        bool right = goes_right(top.nodes[1], row);
        unsigned at = (right ? 6 : 4) * sizeof(Node);  // in bytes, which saves one shift per level
        if (goes_right(right ? top.nodes[3] : top.nodes[2], row)) at += sizeof(Node);
        #pragma unroll
        for (int level = 2; level < DEPTH; level++)
          at = 2 * at + (goes_right(*(const Node*)(tree + at), row) ? sizeof(Node) : 0);
        sums[r] += *(const unsigned*)(tree + at / NODE_WORDS + (NODE_WORDS - 1) * LEAVES * 4);
      }
    }
    #pragma unroll
    for (int r = 0; r < EACH; r++) totals[r] += sums[r];
    __syncthreads();
  }
  #pragma unroll
  for (int r = 0; r < EACH; r++) write_score(totals[r], divisor, excess, r * THREADS + threadIdx.x, n, out);
}

// Scores under extended trees that weigh most of a few dozen columns. Each thread holds one row in registers.
//
// Trees pass through shared memory a stage at a time. A stage is its tree count, its roots, and its splits as
// (cut, left, right, weights). A link is a word offset into the stage, or ~length for a leaf. A split takes an odd
// number of words and a level's splits are adjacent, so that a warp's loads rarely share a bank.
// Defines: those of rows.cuh with ROWS = THREADS, COLUMNS, STAGE_WORDS.
#include "forest/rows.cuh"

constexpr int PAIRS = (COLUMNS + 1) / 2;
constexpr int BLOCKS = COLUMNS <= 96 ? 2 : 1;  // two, if that leaves the row its registers

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) score_oblique(
    const T* __restrict__ X, long long n, const double* __restrict__ scaling, const int* __restrict__ forest,
    int stages, double divisor, double* __restrict__ out) {
  extern __shared__ uint4 memory[];
  float* excess = (float*)memory;
  uint4* stage = memory + ROWS / 4;  // first the tile, then the trees
  load_tile(X, n, COLUMNS, scaling, (float*)stage, excess);
  float x[2 * PAIRS];
  #pragma unroll
  for (int column = 0; column < 2 * PAIRS; column++)
    x[column] = column < COLUMNS ? ((const float*)stage)[column * ROWS + threadIdx.x] : 0.f;

  const int* words = (const int*)stage;
  unsigned long long total = 0;
  for (const uint4* next = (const uint4*)forest; stages--; next += STAGE_WORDS / 4) {
    __syncthreads();
    #pragma unroll 2
    for (int i = threadIdx.x; i < STAGE_WORDS / 4; i += THREADS) stage[i] = next[i];
    __syncthreads();
    for (int tree = words[0]; tree > 0; tree--) {
      int link = words[tree];
      while (link >= 0) {
        const int* split = words + link;
        float dot = 0;
        #pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) dot = add_pair(split[3 + pair], x[2 * pair], x[2 * pair + 1], dot);
        link = split[dot > __int_as_float(split[0]) ? 2 : 1];
      }
      total += (unsigned)~link;
      __syncwarp();
    }
  }
  write_score(total, divisor, excess, threadIdx.x, n, out);
}

// Scores under any forest. THREADS / ROWS threads share a row and divide the trees among them, so that
// a tile of few, wide rows still keeps a block busy.
#include "forest/linked.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) score_linked(
    const T* __restrict__ X, long long n, int width, const double* __restrict__ scaling,
    const int* __restrict__ roots, int trees, const int* __restrict__ splits, const unsigned* __restrict__ terms,
    int pieces, double divisor, float* spill, double* __restrict__ out) {
  __shared__ float excess[ROWS];
  __shared__ unsigned long long totals[THREADS];
  const float* row = padded_tile(X, n, width, scaling, spill, excess) + threadIdx.x % ROWS;
  unsigned long long total = 0;
  for (int tree = threadIdx.x / ROWS; tree < trees; tree += THREADS / ROWS) {
    int link = roots[tree];
    while (link >= 0) {
      int4 split = ((const int4*)splits)[link];
      link = goes_right(split, (const uint4*)terms + (long long)link * pieces, pieces, row) ? split.w : split.z;
    }
    total += (unsigned)~link;
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= ROWS) return;
  for (int other = threadIdx.x + ROWS; other < THREADS; other += ROWS) total += totals[other];
  write_score(total, divisor, excess, threadIdx.x, n, out);
}

// Weighted Gaussian sums over every point, on the tensor cores. Each thread handles one query.
//
// Each coordinate is a whole number (FRONT) plus a fraction (BACK). Rows are short enough for the products of the
// whole parts, where all the cancellation is, to be exact in float32. The rest is added once the largest of those
// has been taken off. Sums are of weight * 2^(rate * (q.p + bias - shift)).
#include "neighbors/tiles.cuh"

constexpr unsigned WARP = ~0u;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) gaussian_tiles(
    int count, const unsigned* __restrict__ points, const float* __restrict__ biases,
    const float* __restrict__ weights, int stages, const unsigned* __restrict__ queries,
    const int* __restrict__ skips, float rate, double* __restrict__ totals, double* __restrict__ shifts) {
  __shared__ Stage staged;
  __shared__ __align__(8) float staged_weights[STAGE * 32];
  long long row = (long long)blockIdx.x * THREADS + threadIdx.x;
  QueryOperands operands;
  operands.load(queries);
  int skip[4];
  float shift[4];
  double total[4];
  #pragma unroll
  for (int query = 0; query < 4; query++)
    skip[query] = skips[min(row / 4 * 4 + query, count - 1ll)], shift[query] = -1e30f, total[query] = 0;

  for (int stage = 0; stage < stages; stage++) {
    if (threadIdx.x < STAGE * 32) staged_weights[threadIdx.x] = weights[stage * STAGE * 32 + threadIdx.x];
    const uint4* tile = staged.load(points, biases, stage);
    float parts[4] = {};
    #pragma unroll 1
    for (int leaf = 0; leaf < STAGE; leaf++) {
      Products powers;
      powers.start_from(staged.biases + leaf * 32);
      powers.add(operands, tile + leaf * LEAF_VECTORS, [](auto add) { add(FRONT, FRONT); });
      #pragma unroll
      for (int query = 0; query < 4; query++) {
        if (skip[query] >> 5 == stage * STAGE + leaf) {
          #pragma unroll
          for (int i = 0; i < 8; i++)
            if (Products::point(i) == skip[query] % 32) powers.at(query, i) = -__int_as_float(0x7f800000);
        }
        float highest = shift[query];
        #pragma unroll
        for (int i = 0; i < 8; i++) highest = fmaxf(highest, powers.at(query, i));
        if (highest > shift[query]) {
          float factor = exp2f((shift[query] - highest) * rate);
          total[query] *= factor, parts[query] *= factor, shift[query] = highest;
        }
        #pragma unroll
        for (int i = 0; i < 8; i++) powers.at(query, i) -= highest;
      }
      __syncwarp();
      powers.add(operands, tile + leaf * LEAF_VECTORS, [](auto add) {
        add(BACK, BACK), add(BACK, FRONT), add(FRONT, BACK);
      });
      #pragma unroll
      for (int i = 0; i < 8; i += 2) {
        float2 weight = *(const float2*)(staged_weights + leaf * 32 + Products::point(i));
        #pragma unroll
        for (int query = 0; query < 4; query++) {
          parts[query] = fmaf(weight.x, exp2f(powers.at(query, i) * rate), parts[query]);
          parts[query] = fmaf(weight.y, exp2f(powers.at(query, i + 1) * rate), parts[query]);
        }
      }
    }
    #pragma unroll
    for (int query = 0; query < 4; query++) total[query] += parts[query];
    __syncthreads();
  }

  // Each lane of a quad has a quarter of the points for all four queries.
  #pragma unroll
  for (int query = 0; query < 4; query++) {
    float highest = fmaxf(shift[query], __shfl_xor_sync(WARP, shift[query], 1));
    highest = fmaxf(highest, __shfl_xor_sync(WARP, highest, 2));
    double sum = total[query] * exp2f((shift[query] - highest) * rate);
    sum += __shfl_xor_sync(WARP, sum, 1);
    sum += __shfl_xor_sync(WARP, sum, 2);
    if (row % 4 == query && row < count) totals[row] = sum, shifts[row] = highest;
  }
}

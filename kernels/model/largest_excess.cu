// How many fences from its median each row's farthest value lies. Inside the fence, the excess rises from 0 at the edge
// of the fitted values. A thread owns a row. `values` is values[column][row]. A column's row of `table` is its median,
// the start of the excess past a fence, and then pairs for below and above the median: the fences, the slopes of that
// excess, and the edges. Defines: real.
#include "widened.cuh"

extern "C" __global__ void largest_excess(
    int count, const real* __restrict__ values, int columns, const double* __restrict__ table,
    double* __restrict__ excesses) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  double largest = 0;
  for (long long column = 0; column < columns; column++) {
    const double* own = table + 8 * column;
    double value = widened(values[column * count + row]), distance = fabs(value - own[0]);
    if (!(value < own[6] || value > own[7])) continue;
    int side = value > own[7];
    double fence = own[2 + side], edge = fabs(own[6 + side] - own[0]);
    if (distance > fence) {
      double excess = fmin(__dadd_rn(own[1], __dmul_rn(distance, own[4 + side])), 1e300);
      largest = fmax(largest, isinf(value) ? distance : excess);
    } else if (distance > edge) {
      largest = fmax(largest, (distance - edge) / (fence - edge));
    }
  }
  excesses[row] = largest;
}

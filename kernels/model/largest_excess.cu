// How many fences from its median each row's farthest value lies. Inside the fence, the excess rises from 0 at the edge
// of the fitted values. A thread owns a row. `values` is values[column][row]. A column's row of `table` is its median,
// its fence, the start and slope of the excess past the fence, and its two edges. Defines: real.
#include "widened.cuh"

extern "C" __global__ void largest_excess(
    int count, const real* __restrict__ values, int columns, const double* __restrict__ table,
    double* __restrict__ excesses) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  double largest = 0;
  for (long long column = 0; column < columns; column++) {
    const double* own = table + 6 * column;
    double value = widened(values[column * count + row]), distance = fabs(value - own[0]);
    if (!(value < own[4] || value > own[5])) continue;
    double edge = value > own[5] ? own[5] - own[0] : own[0] - own[4];
    if (distance > own[1]) {
      double excess = fmin(__dadd_rn(own[2], __dmul_rn(distance, own[3])), 1e300);
      largest = fmax(largest, isinf(value) ? distance : excess);
    } else if (distance > edge) {
      largest = fmax(largest, (distance - edge) / (own[1] - edge));
    }
  }
  excesses[row] = largest;
}

// Measures each value from its group's centre, in units of its group's spread. A thread owns a row.
// `values` and `out` are [column][row]; `table` is [group][column][centre, 1 / spread]. Defines: real.
#include "widened.cuh"

extern "C" __global__ void standardize_by_group(
    int count, const real* __restrict__ values, int columns, const int* __restrict__ groups,
    const double* __restrict__ table, float* __restrict__ out) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  const double2* own = (const double2*)table + (long long)groups[row] * columns;
  for (long long column = 0; column < columns; column++) {
    double value = widened(values[column * count + row]), scaled = (value - own[column].x) * own[column].y;
    // A finite value stays finite, and clear of the denormals that a GPU would flush.
    if (fabs(scaled) < 1e-30) scaled = 0;
    if (fabs(scaled) > 1e30 && !isinf(value)) scaled = scaled > 0 ? 1e30 : -1e30;
    out[column * count + row] = scaled;
  }
}

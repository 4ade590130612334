// Adds each row's surprise, from a curve of 128 knots, to its total. A thread owns a row.
// `table` is the knots, then the height at each, then the slope after each. Products and sums are rounded separately,
// as in gpuanom/model/surprise.py, so that both devices give the same bits.

extern "C" __global__ void add_surprise(
    int count, const double* __restrict__ measures, const double* __restrict__ table, double weight,
    double* __restrict__ total) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  const double *knots = table, *heights = table + 128, *slopes = table + 256;
  double measure = measures[row] > 1e300 ? 1e300 : measures[row];
  if (!(measure > knots[0])) return;
  int knot = 0;
  #pragma unroll
  for (int step = 64; step; step /= 2) knot += knots[knot + step] <= measure ? step : 0;
  double rise = __dmul_rn(measure - knots[knot], slopes[knot]);
  if (knots[knot + 1] > 1.7e308)
    rise = __dmul_rn(__double_as_longlong(__dadd_rn(1, fmin(rise, 1e300))) - 0x3FF0000000000000LL, 0x1p-52);
  total[row] = __dadd_rn(total[row], __dmul_rn(weight, __dadd_rn(heights[knot], rise)));
}

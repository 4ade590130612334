// Summaries of each query's sorted neighbours, each counted as often as its row repeats. Each thread handles one query.
// `skips` is the point that the search left out, or -1; its other repeats are neighbours at distance 0.
// Products are rounded before they are added, as on the CPU.

// The mean of `values` over the neighbours; under `reach`, of each value or the distance to it if that is more.
extern "C" __global__ void neighbor_means(
    int count, const real* __restrict__ distances, const int* __restrict__ positions, int k,
    const int* __restrict__ skips, const int* __restrict__ repeats, const double* __restrict__ values, bool reach,
    double* __restrict__ means) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  int skip = skips[row];
  double weight = skip < 0 ? 0 : repeats[skip] - 1, sum = skip < 0 ? 0 : __dmul_rn(weight, values[skip]);
  for (long long i = row * k; i < (row + 1) * k; i++) {
    int position = positions[i];
    double value = reach ? fmax(values[position], double(distances[i])) : values[position];
    weight += repeats[position], sum += __dmul_rn(repeats[position], value);
  }
  means[row] = sum / weight;
}

// The mean and the largest distance to the `wanted` nearest rows.
extern "C" __global__ void nearest_rows(
    int count, const real* __restrict__ distances, const int* __restrict__ positions, int k,
    const int* __restrict__ skips, const int* __restrict__ repeats, int wanted, double* __restrict__ means,
    real* __restrict__ largest) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  int missing = wanted - (skips[row] < 0 ? 0 : repeats[skips[row]] - 1);
  double sum = 0;
  real last = 0;
  for (long long i = row * k; i < (row + 1) * k && missing > 0; i++) {
    int taken = min(repeats[positions[i]], missing);
    last = distances[i], sum += __dmul_rn(last, taken), missing -= taken;
  }
  means[row] = sum / wanted, largest[row] = last;
}

// The sum of the rarities of each row's categories. A thread owns a row.
// `codes` is codes[category][row], and a category's rarities begin at its entry of `starts`.

extern "C" __global__ void sum_rarities(
    int count, const int* __restrict__ codes, int categories, const double* __restrict__ rarities,
    const long long* __restrict__ starts, double* __restrict__ sums) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  double sum = 0;
  for (long long category = 0; category < categories; category++)
    sum += rarities[starts[category] + codes[category * count + row]];
  sums[row] = sum;
}

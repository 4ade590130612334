// For each row, the sum over sets of features of the rarest missing value in each set. A thread owns a row.
// `values` is values[number][row] and `codes` is codes[category][row], where 0 is missing. `order` lists the features
// set by set, rarest first within each; `ends` says for each entry where its set ends. Defines: real.

extern "C" __global__ void sum_missing(
    int count, const real* __restrict__ values, int numbers, const int* __restrict__ codes, int features,
    const long long* __restrict__ order, const long long* __restrict__ ends, const double* __restrict__ rarities,
    double* __restrict__ sums) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  double sum = 0;
  for (long long at = 0; at < features;) {
    long long feature = order[at];
    bool is_missing = feature < numbers ? isnan(values[feature * count + row]) : !codes[(feature - numbers) * count + row];
    if (is_missing) sum += rarities[feature];
    at = is_missing ? ends[at] : at + 1;
  }
  sums[row] = sum;
}

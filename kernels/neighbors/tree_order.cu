// One pass of the tree build. A node is a run of 2^shift entries of `order`. Nothing here multiplies inexactly,
// so no fused multiply-add can make this tree differ from the CPU's.

constexpr int SAMPLES = 64;

// The column of each node in which a sample of its points deviates most from their mean. Each thread handles one node.
extern "C" __global__ void split_columns(
    int count, const real* __restrict__ points, int width, const int* __restrict__ order, int total, int shift,
    int* __restrict__ columns) {
  long long node = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (node >= count) return;
  long long first = node << shift, size = min(1ll << shift, total - first);
  int rows[SAMPLES];
  #pragma unroll
  for (int i = 0; i < SAMPLES; i++) rows[i] = order[first + size * i / SAMPLES];
  double widest = -1;
  for (int column = 0; column < width; column++) {
    real values[SAMPLES];
    double sum = 0, spread = 0;
    #pragma unroll
    for (int i = 0; i < SAMPLES; i++) sum += values[i] = points[(long long)rows[i] * width + column];
    #pragma unroll
    for (int i = 0; i < SAMPLES; i++) spread += fabs(values[i] - sum / SAMPLES);
    if (spread > widest) widest = spread, columns[node] = column;
  }
}

// Keys that sort each node by its column: the node, 32 bits of the value, and the place in the node.
// The value is taken relative to one of the node's own, so that a large offset costs no bits.
extern "C" __global__ void split_keys(
    int count, const real* __restrict__ points, int width, const int* __restrict__ order, int shift,
    const int* __restrict__ columns, long long* __restrict__ keys) {
  long long place = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (place >= count) return;
  long long node = place >> shift, first = node << shift;
  long long middle = (first + min(first + (1ll << shift), 0ll + count)) / 2;
  const real* column = points + columns[node];
  double value = double(column[(long long)order[place] * width]) - column[(long long)order[middle] * width];
  long long high = __double_as_longlong(value) >> 32;
  keys[place] = first << 32 | (high < 0 ? ~high : high + (1ll << 31)) << shift | (place - first);
}

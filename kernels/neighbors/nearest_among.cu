// The exact k nearest among each query's candidates. Each thread handles one query.
#include "neighbors/lists.cuh"

extern "C" __global__ void nearest_among(
    int count, const real* __restrict__ points, const real* __restrict__ queries, const int* __restrict__ skips,
    const int* __restrict__ candidates, int width, int k, real* __restrict__ distances, int* __restrict__ positions) {
  long long row = thread_index();
  if (row >= count) return;
  Query query;
  query.load(queries, row);
  HeapList list;
  list.open(distances + row * k, positions + row * k, k);
  for (int i = 0; i < width; i++) {
    int position = candidates[row * width + i];
    if (position == skips[row]) continue;
    list.offer({point_distance<1>(points + (long long)position * COLUMNS, query), position});
  }
  list.close();
}

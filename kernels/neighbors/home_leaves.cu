// The leaf that each query reaches by always taking the nearer child. Each thread handles one query.
#include "neighbors/distance.cuh"

extern "C" __global__ void home_leaves(
    int count, const real* __restrict__ boxes, int first_leaf, const real* __restrict__ queries,
    int* __restrict__ homes) {
  if (thread_index() >= count) return;
  Query query;
  query.load(queries, thread_index());
  int node = 1;
  while (node < first_leaf)
    node = 2 * node + (box_distance(boxes, 2 * node + 1, query) < box_distance(boxes, 2 * node, query));
  homes[thread_index()] = node - first_leaf;
}

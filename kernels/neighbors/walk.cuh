// The one traversal. The root is node 1, the children of n are 2n and 2n + 1, and leaves start at `first_leaf`.
// A warp walks as a packet: it enters a node if any lane wants it, so all lanes read the same addresses.
//
// A collector has `wants(node)`, `visit(leaf)` and `first_child(node)`, which is the same in every lane.
#include "neighbors/distance.cuh"

template <class Collector> __device__ __forceinline__ void walk(Collector& collector, int first_leaf, int node) {
  // Bit i: the sibling of the ancestor i levels up is still to do. That is the whole stack.
  unsigned pending = (1u << (31 - __clz(node))) - 1;
  while (true) {
    if (__any_sync(WARP, collector.wants(node))) {
      if (node < first_leaf) {
        node = collector.first_child(node), pending = pending << 1 | 1;
        continue;
      }
      collector.visit(node - first_leaf);
    }
    if (!pending) return;
    int up = __ffs(pending) - 1;
    node = (node >> up) ^ 1, pending = (pending >> up) ^ 1;
  }
}

// The child that most lanes are nearer to. Close to the leaves the order saves less than it costs.
__device__ __forceinline__ int nearer_child(const real* boxes, int first_leaf, int node, const Query& query) {
  if (node >= first_leaf / 4) return 2 * node;
  bool right = box_distance(boxes, 2 * node + 1, query) < box_distance(boxes, 2 * node, query);
  return 2 * node + (__popc(__ballot_sync(WARP, right)) > 16);
}

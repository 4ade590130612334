// Weighted sums of a density kernel over the tree. A thread owns ROWS queries, so that one load of a point
// serves several. SHAPE numbers the kernels as kernel_shapes.py does.
//
// A row adds only the leaves that it wants itself, left to right, so the rest of its packet never changes its
// sum. Kernels with a tail are 2^(-rate * falloff); their sums are relative to the least falloff met so far.
#include "neighbors/walk.cuh"

enum Shape { GAUSSIAN, EXPONENTIAL, TOPHAT, EPANECHNIKOV, LINEAR, COSINE };
constexpr bool COMPACT = SHAPE >= TOPHAT;
constexpr int POINTS = sizeof(real) * ROWS <= 8 ? 32 : 16;

// The kernels take squared distances under every norm.
__device__ __forceinline__ real as_square(real reduced) {
  return NORM == EUCLIDEAN ? reduced : rounded_square(reduced);
}

struct Sum {
  double total;
  real shift, bound;
  int skip;
  bool wanted;
};

struct Sums {
  Query queries[ROWS];
  Sum sums[ROWS];
  const real *leaves, *boxes, *weights;
  real rate, reach, log_tolerance;

  __device__ __forceinline__ real compact_kernel(real squared) const {
    if (!(squared < reach)) return 0;
    real ratio = fmin(squared * rate, real(1));
    if (SHAPE == EPANECHNIKOV) return 1 - ratio;
    if (SHAPE == LINEAR) return 1 - sqrt(ratio);
    return SHAPE == COSINE ? cos(real(1.5707963267948966) * sqrt(ratio)) : 1;
  }

  __device__ __forceinline__ void add(Sum& sum, int first, real (&falloffs)[POINTS]) const {
    #pragma unroll
    for (int point = 0; point < POINTS; point++) falloffs[point] = as_square(falloffs[point]);
    if (unsigned(sum.skip - first) < POINTS) {
      #pragma unroll
      for (int point = 0; point < POINTS; point++)
        if (first + point == sum.skip) falloffs[point] = __int_as_float(0x7f800000);
    }
    real shift = sum.shift, part = 0;
    #pragma unroll
    for (int point = 0; point < (COMPACT ? 0 : POINTS); point++) {
      if (SHAPE == EXPONENTIAL) falloffs[point] = sqrt(falloffs[point]);
      shift = fmin(shift, falloffs[point]);
    }
    #pragma unroll
    for (int point = 0; point < POINTS; point += VECTOR) {
      Vector<VECTOR> weight = *(const Vector<VECTOR>*)(weights + first + point);
      #pragma unroll
      for (int i = 0; i < VECTOR; i++) {
        real falloff = falloffs[point + i];
        part = fma(weight.at[i], COMPACT ? compact_kernel(falloff) : exp2((shift - falloff) * rate), part);
      }
    }
    if (!sum.wanted) return;
    if (shift < sum.shift) sum.total *= exp2((shift - sum.shift) * rate), sum.shift = shift;
    sum.total += part;
  }

  // The weights add up to 1, so all that lies beyond the bound adds at most the tolerance times the sum.
  __device__ __forceinline__ void tighten(Sum& sum) const {
    if (COMPACT || !sum.wanted) return;
    real falloff = (sum.shift + fmax(-log_tolerance - log2(real(sum.total)), real(0)) * (1 / rate)) * real(1.000001);
    sum.bound = fmin(sum.bound, SHAPE == EXPONENTIAL ? falloff * falloff : falloff);
  }

  template <int COUNT> __device__ __forceinline__ void add_leaf(int leaf, const Query* own, Sum* into) const {
    #pragma unroll 1
    for (int first = leaf * LEAF; first < (leaf + 1) * LEAF; first += POINTS) {
      real distances[COUNT][POINTS];
      tile_distances<COMPACT ? EXACT : FUSED>(packed_row(leaves, first), own, distances);
      #pragma unroll
      for (int row = 0; row < COUNT; row++) add(into[row], first, distances[row]);
    }
    #pragma unroll
    for (int row = 0; row < COUNT; row++) tighten(into[row]);
  }

  __device__ __forceinline__ bool wants(int node) {
    bool any = false;
    #pragma unroll
    for (int row = 0; row < ROWS; row++)
      any |= sums[row].wanted = as_square(box_distance(boxes, node, queries[row])) <= sums[row].bound;
    return any;
  }
  __device__ __forceinline__ int first_child(int node) const { return 2 * node; }
  __device__ __forceinline__ void visit(int leaf) { add_leaf<ROWS>(leaf, queries, sums); }
};

extern "C" __global__ void __launch_bounds__(128) kernel_sums(
    int count, const real* __restrict__ leaves, const real* __restrict__ boxes, int first_leaf,
    const real* __restrict__ weights, const real* __restrict__ queries, const int* __restrict__ homes,
    const int* __restrict__ skips, real rate, real reach, real log_tolerance, double* __restrict__ totals,
    double* __restrict__ shifts) {
  long long first_row = thread_index() / 32 * 32 * ROWS;
  if (first_row >= count) return;
  first_row += threadIdx.x % 32;
  Sums own;
  own.leaves = leaves, own.boxes = boxes, own.weights = weights;
  own.rate = rate, own.reach = reach, own.log_tolerance = log_tolerance;
  #pragma unroll
  for (int i = 0; i < ROWS; i++) {
    int row = min(first_row + 32 * i, count - 1ll);
    own.queries[i].load(queries, row);
    Sum& sum = own.sums[i] = {0, FARTHEST, reach, skips[row], true};
    // The home leaf gives a first bound. The walk adds it again in its turn.
    if (!COMPACT) own.add_leaf<1>(homes[row], own.queries + i, &sum);
    sum.total = 0;
  }
  walk(own, first_leaf, 1);
  #pragma unroll
  for (int i = 0; i < ROWS; i++) {
    long long row = first_row + 32 * i;
    if (row < count) totals[row] = own.sums[i].total, shifts[row] = own.sums[i].shift;
  }
}

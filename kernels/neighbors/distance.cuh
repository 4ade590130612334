// Distances in their reduced form: squared if NORM is EUCLIDEAN, and plain otherwise. Needs `real` and COLUMNS.
//
// A pair of points has the same distance, bit for bit, however it was found and on either device, so ties are
// broken alike everywhere. For that, an EXACT distance rounds each square before adding it, as the CPU does.
// A FUSED one takes a third fewer instructions, and serves for pruning and for kernels without an edge.
//
// Points and queries are packed 32 to a leaf, a column at a time: [leaf][column][32].

enum Norm { EUCLIDEAN, MANHATTAN, CHEBYSHEV };  // numbered as in space.py

constexpr int LEAF = 32, VECTOR = 16 / sizeof(real);
constexpr unsigned WARP = ~0u;
// Finite, so that the infinite coordinates of padding and of empty boxes are beyond every bound.
constexpr real FARTHEST = sizeof(real) == 4 ? 3e38 : 1e308;
constexpr bool NARROW = COLUMNS <= 16;
constexpr int UNROLL = NARROW ? COLUMNS : 4;
constexpr bool EXACT = true, FUSED = false;
// The most by which a FUSED distance and an EXACT one can differ, as a share of either.
constexpr real FUSING_ERROR = (COLUMNS + 2) * 0x1p-22;

template <int WIDTH> struct __align__(WIDTH * sizeof(real)) Vector { real at[WIDTH]; };

__device__ __forceinline__ long long thread_index() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ __forceinline__ const real* packed_row(const real* packed, int row) {
  return packed + (long long)(row / LEAF) * COLUMNS * LEAF + row % LEAF;
}

// One packed row: in registers if it is narrow, else read in place, coalesced across the warp.
struct Query {
  const real* packed;
  real held[NARROW ? COLUMNS : 1];

  __device__ __forceinline__ void load(const real* queries, int row) {
    packed = packed_row(queries, row);
    #pragma unroll
    for (int column = 0; column < (NARROW ? COLUMNS : 0); column++) held[column] = packed[column * LEAF];
  }
  __device__ __forceinline__ real operator[](int column) const {
    return NARROW ? held[NARROW ? column : 0] : __ldg(packed + column * LEAF);
  }
};

// The compiler never fuses these intrinsics into a sum.
__device__ __forceinline__ float rounded_square(float value) { return __fmul_rn(value, value); }
__device__ __forceinline__ double rounded_square(double value) { return __dmul_rn(value, value); }

template <bool IS_EXACT> __device__ __forceinline__ real accumulate(real sum, real difference) {
  if (NORM == MANHATTAN) return sum + fabs(difference);
  if (NORM == CHEBYSHEV) return fmax(sum, fabs(difference));
  return IS_EXACT ? sum + rounded_square(difference) : fma(difference, difference, sum);
}

// At most the exact distance to any point in the box. A box is its lows, then its negated highs.
__device__ __forceinline__ real box_distance(const real* boxes, int node, const Query& query) {
  const real* box = (const real*)__builtin_assume_aligned(boxes, 16) + (long long)node * 2 * COLUMNS;
  real sum = 0;
  #pragma unroll UNROLL
  for (int column = 0; column < COLUMNS; column++) {
    real value = query[column];
    sum = accumulate<FUSED>(sum, fmax(fmax(box[column] - value, box[COLUMNS + column] + value), real(0)));
  }
  return sum * (1 - FUSING_ERROR);
}

// The exact distance to a point whose columns lie STRIDE apart: LEAF if it is packed, 1 if it is a row of a matrix.
template <int STRIDE> __device__ __forceinline__ real point_distance(const real* point, const Query& query) {
  constexpr int WIDTH = STRIDE == 1 && COLUMNS % VECTOR == 0 ? VECTOR : 1;
  real sum = 0;
  #pragma unroll UNROLL
  for (int column = 0; column < COLUMNS; column += WIDTH) {
    Vector<WIDTH> values = *(const Vector<WIDTH>*)(point + column * STRIDE);
    #pragma unroll
    for (int i = 0; i < WIDTH; i++) sum = accumulate<EXACT>(sum, values.at[i] - query[column + i]);
  }
  return sum;
}

// From QUERIES queries to POINTS consecutive points of one leaf.
template <bool IS_EXACT, int QUERIES, int POINTS>
__device__ __forceinline__ void tile_distances(const real* first, const Query* queries, real (&sums)[QUERIES][POINTS]) {
  #pragma unroll
  for (int i = 0; i < QUERIES * POINTS; i++) sums[i / POINTS][i % POINTS] = 0;
  #pragma unroll UNROLL
  for (int column = 0; column < COLUMNS; column++) {
    real own[QUERIES];
    #pragma unroll
    for (int row = 0; row < QUERIES; row++) own[row] = queries[row][column];
    #pragma unroll
    for (int point = 0; point < POINTS; point += VECTOR) {
      Vector<VECTOR> values = *(const Vector<VECTOR>*)(first + column * LEAF + point);
      #pragma unroll
      for (int i = 0; i < QUERIES * VECTOR; i++) {
        real& sum = sums[i / VECTOR][point + i % VECTOR];
        sum = accumulate<IS_EXACT>(sum, values.at[i % VECTOR] - own[i / VECTOR]);
      }
    }
  }
}

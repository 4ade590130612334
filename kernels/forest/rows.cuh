// Loading a block's rows into a tile, and turning path lengths into scores. gpuanom/forest/tiles.py does
// the same arithmetic, rounded in the same places.
//
// Defines: T, the input's type; ROWS and THREADS per block; GUARD, whether the tail guard is on; SINGLE, whether
// to load float cells without FP64 instructions where that gives the same bits; and ORDER: 0 if each column is
// contiguous, 1 if each row is, 2 if rows are also whole, aligned 16-byte pieces.
// The tile is tile[column][row]: a warp that reads any columns of 32 adjacent rows meets no bank conflict.

#include "widened.cuh"

#define SMALLEST 0x1p-50f
#define LARGEST 0x1p50f
#define LN2 0.6931471805599453

// The center is `high + low` exactly. See `single_precision_table` in gpuanom/forest/scaling.py.
struct __align__(16) SingleScaling { float high, low, scale, limit; };
struct __align__(16) Scaling { double center, scale, guard_scale, guard_cap; SingleScaling single; };

__device__ inline float infinity() { return __uint_as_float(0x7F800000); }

__device__ inline float excess_of(double deviation, const Scaling& by) {
  double ratio = fabs(deviation) * by.guard_scale;
  return ratio > by.guard_cap && fabs(deviation) < infinity() ? by.guard_cap : ratio;
}

__device__ inline float clamped(float value) {
  return fabsf(value) >= SMALLEST ? fmaxf(fminf(value, LARGEST), -LARGEST) : 0.f;  // NaN becomes the median
}

// FP64 runs at 1/32 or 1/64 of the rate on many GPUs. Knuth's two-sum splits `cell - high` exactly into a rounded
// part and its error. If `error - low` is exact too, the deviation is a sum of two floats, and such a sum rounds
// to the same float whether or not it passes through a double. Returns false for the rare cell where it is not,
// which could meet a denormal, or which the tail guard must see. NaN passes every test.
__device__ inline bool load_in_single(float cell, SingleScaling by, float* slot) {
  float rounded = cell - by.high, cell_part = rounded + by.high;
  float error = (cell - cell_part) + ((cell_part - rounded) - by.high), rest = error - by.low;
  bool is_inexact = fabsf((rest + by.low) - error) + fabsf((rest - error) + by.low) > 0;
  bool is_tiny = (__float_as_uint(cell) << 1) - 1 < (24u << 24) - 1;  // not zero, and below 2^-103
  *slot = clamped((rounded + rest) * by.scale);
  return !(is_inexact | is_tiny | (fabsf(rounded) >= by.limit));
}

__device__ inline void load_cell(T cell, const Scaling& by, float* slot, float* excess) {
  if (SINGLE && load_in_single(cell, by.single, slot)) return;
  double deviation = widened(cell) - by.center;
  *slot = clamped(deviation * by.scale);
  if (GUARD) {
    float ratio = excess_of(deviation, by);
    if (ratio > 1.f) atomicMax((unsigned*)excess, __float_as_uint(ratio));  // positive floats order as their bits
  }
}

// Rows past the last are copies of it. `excess` gets each row's largest distance in units of the fence.
__device__ inline void load_tile(const T* X, long long n, int width, const double* table, float* tile, float* excess) {
  const Scaling* scaling = (const Scaling*)table;
  const long long first = (long long)blockIdx.x * ROWS;
  if (GUARD) {
    for (int row = threadIdx.x; row < ROWS; row += THREADS) excess[row] = 1.f;
    __syncthreads();
  }
  if (ORDER == 2) {
    constexpr int PIECE = 16 / sizeof(T);
    struct __align__(16) Piece { T cells[PIECE]; };
    // Neighbouring threads take neighbouring pieces, so that each 32-byte sector is fetched once.
    const int pair = width % (2 * PIECE) ? 1 : 2;
    #pragma unroll 4
    for (int job = threadIdx.x; job < ROWS * (width / PIECE); job += THREADS) {
      int row = job / pair % ROWS, column = (job / pair / ROWS * pair + job % pair) * PIECE;
      Piece piece = *(const Piece*)(X + min(first + row, n - 1) * width + column);
      #pragma unroll
      for (int i = 0; i < PIECE; i++)
        load_cell(piece.cells[i], scaling[column + i], tile + (column + i) * ROWS + row, excess + row);
    }
  } else {
    #pragma unroll 4
    for (int job = threadIdx.x; job < ROWS * width; job += THREADS) {
      int row = job % ROWS, column = job / ROWS;
      long long source = min(first + row, n - 1);
      load_cell(X[ORDER ? source * width + column : column * n + source], scaling[column], tile + job, excess + row);
    }
  }
  __syncthreads();
}

__device__ inline double guarded(double ratio, float excess) {
  if (!(excess < infinity())) return 0;
  int exponent;
  double mantissa = 2 * frexp((double)excess, &exponent), series = 0;
  double x = (mantissa - 1) / (mantissa + 1);
  #pragma unroll
  for (int odd = 25; odd > 0; odd -= 2) series = fma(series, x * x, 1.0 / odd);
  return ratio / (1 + fma(series * x, 2 / LN2, exponent - 1.0));
}

__device__ inline double half_to_power(double power) {
  double whole = floor(power + 0.5), x = (whole - power) * LN2, series = 1;
  #pragma unroll
  for (int order = 12; order > 0; order--) series = fma(series * x, 1.0 / order, 1.0);
  return series * __longlong_as_double((1023 - (long long)whole) << 52);
}

__device__ inline void write_score(unsigned long long total, double divisor, const float* excess, int row, long long n,
                                   double* out) {
  long long at = (long long)blockIdx.x * ROWS + row;
  double ratio = total / divisor;
  if (GUARD && excess[row] > 1.f) ratio = guarded(ratio, excess[row]);
  if (at < n) out[at] = half_to_power(ratio);
}

// Weights are the upper halves of floats, two to a word.
__device__ inline float add_pair(unsigned weights, float first, float second, float dot) {
  return fmaf(__uint_as_float(weights & 0xFFFF0000), second, fmaf(__uint_as_float(weights << 16), first, dot));
}

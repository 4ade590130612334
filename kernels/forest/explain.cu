// Each column's part in shortening a row's paths, added to out[column][row], which starts at zero. Each thread
// handles one row.
// `savings` holds what each side of each split saves. Defines: those of linked.cuh.
#include "forest/linked.cuh"

struct Term { int column; float weight; };

__device__ inline Term term_of(const unsigned* terms, int index) {
  if (CUTS == SPARSE) return {(int)terms[2 * index], __uint_as_float(terms[2 * index + 1])};
  return {index, __uint_as_float((unsigned)((const unsigned short*)terms)[index] << 16)};
}

// Divide an oblique split's saving among the columns, by how far each pushed the row to its side.
__device__ inline void divide_saving(double saving, const unsigned* terms, int count, const float* row, double sign,
                                 double* out, long long n) {
  double pushed = 0;
  for (int i = 0; i < count; i++) {
    Term term = term_of(terms, i);
    pushed += fmax(0.0, sign * term.weight * row[term.column * ROWS]);
  }
  for (int i = 0; i < count; i++) {
    Term term = term_of(terms, i);
    double push = fmax(0.0, sign * term.weight * row[term.column * ROWS]);
    if (push || !pushed) out[term.column * n] += saving * (pushed ? push / pushed : 1.0 / count);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) explain_linked(
    const T* __restrict__ X, long long n, int width, const double* __restrict__ scaling,
    const int* __restrict__ roots, int trees, const int* __restrict__ splits, const unsigned* __restrict__ terms,
    int pieces, double divisor, float* spill, const double* __restrict__ savings, int term_count, double* out) {
  __shared__ float excess[ROWS];
  const float* row = padded_tile(X, n, width, scaling, spill, excess) + threadIdx.x;
  const long long at = (long long)blockIdx.x * ROWS + threadIdx.x;
  if (threadIdx.x >= ROWS || at >= n) return;
  out += at;
  double ratio = 1;
  for (int tree = 0; tree < trees; tree++)
    for (int link = roots[tree]; link >= 0;) {
      int4 split = ((const int4*)splits)[link];
      const uint4* own_terms = (const uint4*)terms + (long long)link * pieces;
      bool right = goes_right(split, own_terms, pieces, row);
      double saving = savings[2LL * link + right] / divisor;
      if (CUTS == AXIS) out[split.y * n] += saving;
      else divide_saving(saving, (const unsigned*)own_terms, term_count, row, right ? 1 : -1, out, n);
      ratio -= saving;
      link = right ? split.w : split.z;
    }
  if (!GUARD || excess[threadIdx.x] <= 1.f) return;
  for (int column = 0; column < width; column++) {
    const Scaling& by = ((const Scaling*)scaling)[column];
    if (excess_of(widened(X[ORDER ? at * width + column : column * n + at]) - by.center, by) == excess[threadIdx.x]) {
      out[column * n] += ratio - guarded(ratio, excess[threadIdx.x]);
      return;
    }
  }
}

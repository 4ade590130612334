// Trees of any depth over rows of any width, read from device memory.
//
// A split is (cut, column, left, right). Its terms, if it has any, are `pieces` 16-byte pieces: of two
// (column, weight) pairs if CUTS is SPARSE, of eight weights for the next eight columns if it is DENSE.
// Defines: those of rows.cuh, CUTS, and SPILL: whether even a tile of few rows must live in device memory.
#include "forest/rows.cuh"

enum { AXIS, SPARSE, DENSE };

__device__ inline bool goes_right(int4 split, const uint4* terms, int pieces, const float* row) {
  if (CUTS == AXIS) return row[split.y * ROWS] > __int_as_float(split.x);
  float dot = 0;
  for (int i = 0; i < pieces; i++) {
    uint4 piece = terms[i];
    if (CUTS == SPARSE) {
      dot = fmaf(__uint_as_float(piece.y), row[piece.x * ROWS], dot);
      dot = fmaf(__uint_as_float(piece.w), row[piece.z * ROWS], dot);
    } else {
      const float* x = row + 8 * i * ROWS;
      dot = add_pair(piece.y, x[2 * ROWS], x[3 * ROWS], add_pair(piece.x, x[0], x[ROWS], dot));
      dot = add_pair(piece.w, x[6 * ROWS], x[7 * ROWS], add_pair(piece.z, x[4 * ROWS], x[5 * ROWS], dot));
    }
  }
  return dot > __int_as_float(split.x);
}

// The block's tile, padded with zeros to whole pieces.
__device__ inline const float* padded_tile(const T* X, long long n, int width, const double* scaling, float* spill,
                                           float* excess) {
  extern __shared__ float shared_tile[];
  int padded = (width + 7) / 8 * 8;
  float* tile = SPILL ? spill + (long long)blockIdx.x * ROWS * padded : shared_tile;
  for (int i = width * ROWS + threadIdx.x; i < padded * ROWS; i += THREADS) tile[i] = 0;
  load_tile(X, n, width, scaling, tile, excess);
  return tile;
}

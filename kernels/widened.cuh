// CuPy compiles with -ftz=true, under which a plain conversion would turn a denormal float into zero.
__device__ inline double widened(double cell) { return cell; }
#ifdef __CUDA_ARCH__
__device__ inline double widened(float cell) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(cell));
  return wide;
}
#endif

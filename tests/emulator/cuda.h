// Enough of CUDA to run a kernel's own source on the CPU. Each thread of a block is a fibre, and a
// barrier yields until every live thread of the block (or warp) has reached it.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulated {
constexpr unsigned STACK_BYTES = 1 << 17, SHARED_BYTES = 1 << 18;
enum Status { OK, SHARED_OVERRUN, DEADLOCK };
struct Barrier { unsigned live, waiting, round; };

static Barrier block, warps[32];
typedef void* Place[5];  // for __builtin_setjmp
static Place scheduler, starts[1024], fibres[1024];
static Barrier* waits_at[1024];
static unsigned waits_for[1024];
static bool done[1024];
static unsigned long long lanes[2][1024];
alignas(16) static unsigned char shared[SHARED_BYTES];
static void (*body)();

// swapcontext would make a system call for each switch, which takes several times as long as most kernels' own work.
[[noreturn]] __attribute__((noinline)) static void jump(Place to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void switch_to(Place to, Place back) {
  if (!__builtin_setjmp(back)) jump(to);
}

static void release_if_full(Barrier& barrier) {
  if (barrier.waiting && barrier.waiting == barrier.live) barrier.waiting = 0, barrier.round++;
}

static void wait(Barrier& barrier) {
  waits_at[threadIdx.x] = &barrier, waits_for[threadIdx.x] = barrier.round;
  barrier.waiting++;
  release_if_full(barrier);
  if (barrier.round == waits_for[threadIdx.x]) switch_to(scheduler, fibres[threadIdx.x]);
}

static void thread() {
  if (!__builtin_setjmp(starts[threadIdx.x])) jump(scheduler);
  body();
  done[threadIdx.x] = true;
  block.live--, warps[threadIdx.x / 32].live--;
  release_if_full(block), release_if_full(warps[threadIdx.x / 32]);
  jump(scheduler);
}

// Gives a thread its stack, and runs it as far as the place from which each block starts it.
__attribute__((noinline)) static void create_fibre(unsigned t) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES), context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, thread, 0);
  threadIdx.x = t;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static Status run_block(unsigned threads, unsigned shared_bytes) {
  memset(shared, 0xFF, shared_bytes + 4096);  // NaN to a read of what was never written
  block = {threads, 0, 0};
  for (unsigned t = 0; t < threads; t++) {
    warps[t / 32] = {t % 32 + 1, 0, 0}, done[t] = false, waits_at[t] = nullptr;
    if (!starts[t][1]) create_fibre(t);
  }
  while (block.live) {
    bool moved = false;
    for (unsigned t = 0; t < threads; t++)
      if (!done[t] && (!waits_at[t] || waits_at[t]->round != waits_for[t]))
        threadIdx.x = t, moved = true, switch_to(waits_at[t] ? fibres[t] : starts[t], scheduler);
    if (!moved) return DEADLOCK;
  }
  for (unsigned i = shared_bytes; i < shared_bytes + 4096; i++)
    if (shared[i] != 0xFF) return SHARED_OVERRUN;
  return OK;
}

// CuPy compiles with -ftz=true, under which float arithmetic takes a denormal for zero.
struct FlushDenormals {
#ifdef __x86_64__
  unsigned before = __builtin_ia32_stmxcsr();
  FlushDenormals(bool on) { __builtin_ia32_ldmxcsr(before | (on ? 0x8040 : 0)); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(before); }
#else
  FlushDenormals(bool on) {}
#endif
};

static Status launch(unsigned blocks, unsigned threads, unsigned shared_bytes, bool flushes, void (*kernel)()) {
  FlushDenormals mode(flushes);
  body = kernel, gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    if (Status status = run_block(threads, shared_bytes)) return status;
  return OK;
}

template <int... I> struct Indices {};
template <class... Parameters, int... I>
void call(void (*kernel)(Parameters...), void** arguments, Indices<I...>) { kernel(*(Parameters*)arguments[I]...); }
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  call(kernel, arguments, Indices<__integer_pack(int(sizeof...(Parameters)))...>());
}

template <class To, class From> To bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// Every lane's value. Two buffers take turns, so one barrier per exchange is enough.
template <class Value> const unsigned long long* exchange(Value value) {
  Barrier& warp = warps[threadIdx.x / 32];
  unsigned long long* mine = lanes[warp.round & 1] + threadIdx.x / 32 * 32;
  mine[threadIdx.x % 32] = bits<unsigned long long>(value);
  wait(warp);
  return mine;
}
}  // namespace emulated

static void __syncthreads() { emulated::wait(emulated::block); }
static void __syncwarp(unsigned = ~0u) { emulated::wait(emulated::warps[threadIdx.x / 32]); }
static void __threadfence() {}
static unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned long long* votes = emulated::exchange(vote);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; lane++) mask |= unsigned(votes[lane]) << lane;
  return mask;
}
static bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
static bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }
template <class Value> Value __shfl_sync(unsigned, Value value, int lane) {
  return emulated::bits<Value>(emulated::exchange(value)[lane & 31]);
}
template <class Value> Value __shfl_xor_sync(unsigned mask, Value value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

template <class Value> Value min(Value a, Value b) { return b < a ? b : a; }
template <class Value> Value max(Value a, Value b) { return a < b ? b : a; }
template <class Value> Value atomicAdd(Value* at, Value value) { Value old = *at; *at += value; return old; }
template <class Value> Value atomicMin(Value* at, Value value) { Value old = *at; *at = min(old, value); return old; }
template <class Value> Value atomicMax(Value* at, Value value) { Value old = *at; *at = max(old, value); return old; }
template <class Value> Value __ldg(const Value* at) { return *at; }

static float __uint_as_float(unsigned value) { return emulated::bits<float>(value); }
static float __int_as_float(int value) { return emulated::bits<float>(value); }
static unsigned __float_as_uint(float value) { return emulated::bits<unsigned>(value); }
static int __float_as_int(float value) { return emulated::bits<int>(value); }
static double __longlong_as_double(long long value) { return emulated::bits<double>(value); }
static long long __double_as_longlong(double value) { return emulated::bits<long long>(value); }
static float __fmul_rn(float a, float b) { volatile float unfused = a * b; return unfused; }
static double __dmul_rn(double a, double b) { volatile double unfused = a * b; return unfused; }
static double __dadd_rn(volatile double a, volatile double b) { return a + b; }
// PTX's cvt.f64.f32 without .ftz, which keeps a denormal.
static double widened(float value) {
  unsigned pattern = __float_as_uint(value);
  return pattern & 0x7F800000 ? value : copysign((pattern & 0x7FFFFF) * 0x1p-149, int(pattern) < 0 ? -1.0 : 1.0);
}
static int __clz(int value) { return value ? __builtin_clz(value) : 32; }
static int __ffs(int value) { return __builtin_ffs(value); }
static int __popc(unsigned value) { return __builtin_popcount(value); }

static int __syncthreads_or(int vote) {
  static int votes;
  __syncthreads(), votes = 0;
  __syncthreads(), votes |= vote != 0;
  __syncthreads();
  return votes;
}

// PTX's mma.m16n8k16 on half-precision operands. Lane 4g + t holds columns 2t, 2t + 1, 2t + 8 and 2t + 9 of rows
// g and g + 8 of a and of row g of b's transpose, and gets columns 2t and 2t + 1 of rows g and g + 8 of the product.
static void mma_m16n8k16(float (&sums)[4], uint4 a, uint2 b) {
  static float operands[2][1024][12];
  auto* warp = operands[emulated::warps[threadIdx.x / 32].round & 1] + threadIdx.x / 32 * 32;
  unsigned lane = threadIdx.x % 32, words[] = {a.x, a.z, a.y, a.w, b.x, b.y};
  for (int i = 0; i < 12; i++) {
    unsigned half = words[i / 2] >> i % 2 * 16, exponent = half >> 10 & 31, fraction = half & 1023;
    float size = ldexpf(exponent ? fraction + 1024 : fraction, max(int(exponent), 1) - 25);
    warp[lane][i] = half & 0x8000 ? -size : size;
  }
  __syncwarp();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++)
      sums[i] += warp[lane / 4 * 4 + k / 4][i / 2 * 4 + k % 4] * warp[(lane % 4 * 2 + i % 2) * 4 + k / 4][8 + k % 4];
}

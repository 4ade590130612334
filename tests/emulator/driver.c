// A stand-in for libcuda.so.1. It keeps what the driver keeps (each thread's contexts, and the process that
// initialised CUDA), and accepts the calls with which the real numba-cuda loads and launches a kernel.
// EMULATED_GPUS sets the number of GPUs.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };
enum { MOST_GPUS = 8, MOST_CONTEXTS = 64 };

static pid_t owner;
static char contexts[MOST_GPUS];  // an entry's address is the GPU's context, and its value says whether it exists
static __thread char* stack[MOST_CONTEXTS];
static __thread int depth;

// Set by growth.py.
int (*emulated_on_launch)(void** parameters);
int (*emulated_on_synchronize)(void* stream);

int emulated_is_initialized() { return owner != 0; }
int emulated_has_context(int gpu) { return contexts[gpu]; }

// As with the real driver, a child that was forked after initialisation can never use CUDA.
#define REQUIRE_INITIALIZED if (owner != getpid()) return NOT_INITIALIZED

static int gpu_count() { return getenv("EMULATED_GPUS") ? atoi(getenv("EMULATED_GPUS")) : 1; }

int cuInit(unsigned flags) {
  if (!owner) owner = getpid();
  REQUIRE_INITIALIZED;
  return SUCCESS;
}
int cuDriverGetVersion(int* version) { *version = 13000; return SUCCESS; }
int cuDeviceGetCount(int* count) { REQUIRE_INITIALIZED; *count = gpu_count(); return SUCCESS; }
int cuDeviceGet(int* gpu, int index) { *gpu = index; return SUCCESS; }
int cuDeviceGetName(char* name, int size, int gpu) { strncpy(name, "Emulated GPU", size); return SUCCESS; }
int cuDeviceGetUuid(char* uuid, int gpu) { memset(uuid, 1 + gpu, 16); return SUCCESS; }
int cuMemGetInfo(size_t* free, size_t* total) { *free = *total = 16ul << 30; return SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int gpu) {
  enum { THREADS_PER_BLOCK = 1, WARP_SIZE = 10, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
  switch (attribute) {
    case THREADS_PER_BLOCK: *value = 1024; break;
    case WARP_SIZE: *value = 32; break;
    case CAPABILITY_MAJOR: *value = 9; break;
    case CAPABILITY_MINOR: *value = 0; break;
    default: *value = 1;
  }
  return SUCCESS;
}

int cuDevicePrimaryCtxRetain(char** context, int gpu) {
  REQUIRE_INITIALIZED;
  if (gpu >= gpu_count()) return INVALID_DEVICE;
  *context = contexts + gpu, **context = 1;
  return SUCCESS;
}
int cuCtxGetCurrent(char** context) { REQUIRE_INITIALIZED; *context = depth ? stack[depth - 1] : NULL; return SUCCESS; }
int cuCtxPushCurrent(char* context) { REQUIRE_INITIALIZED; stack[depth++] = context; return SUCCESS; }
int cuCtxPopCurrent(char** context) {
  if (!depth) return INVALID_CONTEXT;
  depth--;
  if (context) *context = stack[depth];
  return SUCCESS;
}
int cuCtxSetCurrent(char* context) {
  REQUIRE_INITIALIZED;
  if (depth) depth--;
  return context ? cuCtxPushCurrent(context) : SUCCESS;
}
int cuCtxGetDevice(int* gpu) {
  REQUIRE_INITIALIZED;
  if (!depth) return INVALID_CONTEXT;
  *gpu = stack[depth - 1] - contexts;
  return SUCCESS;
}
int cuStreamGetCtx(void* stream, char** context) { return cuCtxGetCurrent(context); }
int cuStreamSynchronize(void* stream) { return emulated_on_synchronize(stream); }
int cuLaunchKernelEx(void* shape, void* kernel, void** parameters) { return emulated_on_launch(parameters); }

// NVRTC would look in here for the driver's cache of compiled code.
int cuGetExportTable() { return NOT_SUPPORTED; }

static int succeed() { return SUCCESS; }
static int give_handle(void** handle) { *handle = &owner; return SUCCESS; }
static int give_attribute(int* value) { *value = 32; return SUCCESS; }

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags, int* status) {
#define OWN(function) {#function, function}
  static const struct { const char* name; void* function; } known[] = {
      OWN(cuInit), OWN(cuDriverGetVersion), OWN(cuDeviceGetCount), OWN(cuDeviceGet), OWN(cuDeviceGetName),
      OWN(cuDeviceGetUuid), OWN(cuDeviceGetAttribute), OWN(cuMemGetInfo), OWN(cuDevicePrimaryCtxRetain),
      OWN(cuCtxGetCurrent), OWN(cuCtxSetCurrent), OWN(cuCtxPushCurrent), OWN(cuCtxPopCurrent), OWN(cuCtxGetDevice),
      OWN(cuStreamGetCtx), OWN(cuStreamSynchronize), OWN(cuLaunchKernelEx), {"cuGetProcAddress", cuGetProcAddress_v2},
      {"cuLibraryLoadData", give_handle}, {"cuLibraryGetKernel", give_handle}, {"cuLibraryGetModule", give_handle},
      {"cuModuleLoadData", give_handle}, {"cuModuleLoadDataEx", give_handle}, {"cuModuleGetFunction", give_handle},
      {"cuKernelGetFunction", give_handle}, {"cuKernelGetAttribute", give_attribute},
      {"cuFuncGetAttribute", give_attribute}, OWN(cuGetExportTable)};
  *function = succeed;
  for (int i = 0; i < sizeof known / sizeof *known; i++)
    if (!strcmp(name, known[i].name)) *function = known[i].function;
  if (status) *status = SUCCESS;
  return SUCCESS;
}

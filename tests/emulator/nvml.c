// A stand-in for libnvidia-ml.so.1: what dask-cuda and Dask's monitor ask about the one emulated GPU.
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlInitWithFlags() { return SUCCESS; }
int nvmlShutdown() { return SUCCESS; }
int nvmlDeviceGetMigMode() { return NOT_SUPPORTED; }
int nvmlDeviceGetUtilizationRates() { return NOT_SUPPORTED; }
int nvmlDeviceGetCpuAffinity() { return NOT_SUPPORTED; }

int nvmlSystemGetDriverVersion(char* version, unsigned size) { strncpy(version, "580.0", size); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 1; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** gpu) { *gpu = nvmlShutdown; return SUCCESS; }
int nvmlDeviceGetIndex(void* gpu, unsigned* index) { *index = 0; return SUCCESS; }
int nvmlDeviceIsMigDeviceHandle(void* gpu, unsigned* is_mig) { *is_mig = 0; return SUCCESS; }
int nvmlDeviceGetName(void* gpu, char* name, unsigned size) { strncpy(name, "Emulated GPU", size); return SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses_v3(void* gpu, unsigned* count) { *count = 0; return SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses_v2(void* gpu, unsigned* count) { *count = 0; return SUCCESS; }

int nvmlDeviceGetUUID(void* gpu, char* uuid, unsigned size) {
  strncpy(uuid, "GPU-01010101-0101-0101-0101-010101010101", size);
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void* gpu, unsigned long long* total_free_used) {
  total_free_used[0] = total_free_used[1] = 16ull << 30, total_free_used[2] = 0;
  return SUCCESS;
}

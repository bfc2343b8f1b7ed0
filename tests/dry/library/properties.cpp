// Which GPUs the host seems to have, as the runtime, the driver and NVML each describe them.
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include "device.h"

namespace dry {

const Gpu &gpu() {
  static const Gpu known[] = {
      {"h100", "Dry H100 80GB HBM3", 9, 0, 132, 232'448, 50, 80},
      {"a100", "Dry A100-SXM4-80GB", 8, 0, 108, 166'912, 40, 80},
      {"l40s", "Dry L40S", 8, 9, 142, 101'376, 96, 45},
      {"b200", "Dry B200", 10, 0, 148, 232'448, 126, 179},
  };
  const char *key = getenv("DRY_GPU");
  for (const Gpu &each : known)
    if (!key || strcmp(key, each.key) == 0) return each;
  fprintf(stderr, "DRY_GPU=%s: must be h100, a100, l40s or b200\n", key);
  exit(2);
}

int installed_gpus() {
  const char *count = getenv("DRY_GPU_COUNT");
  return count ? atoi(count) : 1;
}

}  // namespace dry

using namespace dry;

namespace {

constexpr int CUDA_RELEASE = 13'000;
thread_local int current_device = 0;

int visible_gpus() {
  const char *variable = getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return installed_gpus();
  std::string list = variable;
  if (list.empty() || list[0] == '-') return 0;
  return std::min<int>(installed_gpus(), 1 + std::ranges::count(list, ','));
}

// The driver gives its attributes the same numbers as the runtime does.
int attribute(int number) {
  const Gpu &g = gpu();
  const std::map<int, int> values = {
      {cudaDevAttrComputeCapabilityMajor, g.major},
      {cudaDevAttrComputeCapabilityMinor, g.minor},
      {cudaDevAttrMultiProcessorCount, g.processors},
      {cudaDevAttrL2CacheSize, g.l2_mib << 20},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, g.shared_bytes},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, g.shared_bytes + 1024},
      {cudaDevAttrMaxRegistersPerBlock, 64 << 10},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 64 << 10},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
      {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMaxGridDimY, UINT16_MAX},
      {cudaDevAttrMaxGridDimZ, UINT16_MAX},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrClockRate, CLOCK_KHZ},
      {cudaDevAttrMemoryClockRate, CLOCK_KHZ},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrUnifiedAddressing, 1},
      {cudaDevAttrCooperativeLaunch, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
  };
  return values.contains(number) ? values.at(number) : 0;
}

}  // namespace

// The runtime

EXPORT cudaError_t cudaGetDeviceCount(int *count) {
  *count = visible_gpus();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

EXPORT cudaError_t cudaSetDevice(int device) {
  if (device >= visible_gpus()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDevice(int *device) {
  *device = current_device;
  return cudaSuccess;
}

EXPORT cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDA_RELEASE;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

EXPORT cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp *out, int device) {
  *out = {};
  snprintf(out->name, sizeof out->name, "%s", gpu().name);
  out->uuid.bytes[sizeof out->uuid.bytes - 1] = device;
  out->totalGlobalMem = size_t(gpu().memory_gib) << 30;
  out->major = attribute(cudaDevAttrComputeCapabilityMajor);
  out->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  out->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  out->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  out->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  out->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  out->warpSize = attribute(cudaDevAttrWarpSize);
  out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  out->unifiedAddressing = out->canMapHostMemory = 1;
  for (int axis = 0; axis < 3; axis++) {
    out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    out->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult *status) {
  auto driver_status = reinterpret_cast<CUdriverProcAddressQueryResult *>(status);
  return static_cast<cudaError_t>(cuGetProcAddress(name, function, 0, 0, driver_status));
}

// The driver

EXPORT CUresult cuInit(unsigned) { return visible_gpus() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

EXPORT CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t,
                                 CUdriverProcAddressQueryResult *status) {
  // cuda.h renames most functions that have had a second version.
  *function = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(RTLD_DEFAULT, name);
  if (status)
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDriverGetVersion(int *version) { return CUresult(cudaDriverGetVersion(version)); }

EXPORT CUresult cuDeviceGetCount(int *count) { return CUresult(cudaGetDeviceCount(count)); }

EXPORT CUresult cuCtxGetDevice(CUdevice *device) { return CUresult(cudaGetDevice(device)); }

EXPORT CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(uintptr_t(device) + 1);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(CUcontext *context) {
  return cuDevicePrimaryCtxRetain(context, current_device);
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *active) {
  *flags = 0;
  *active = bytes_in_use() > 0;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetLimit(size_t *value, CUlimit which) {
  *value = which == CU_LIMIT_STACK_SIZE ? 1024 : 0;
  return CUDA_SUCCESS;
}

// NVML. A handle is the GPU's index plus one.

EXPORT int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = installed_gpus();
  return 0;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) {
  *handle = index + 1;
  return 0;
}

EXPORT int nvmlDeviceGetName(uintptr_t, char *name, unsigned size) {
  snprintf(name, size, "%s", gpu().name);
  return 0;
}

EXPORT int nvmlDeviceGetUUID(uintptr_t handle, char *uuid, unsigned size) {
  snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012lx", handle - 1);
  return 0;
}

EXPORT int nvmlDeviceGetCudaComputeCapability(uintptr_t, int *major, int *minor) {
  *major = gpu().major;
  *minor = gpu().minor;
  return 0;
}

struct NvmlMemory {
  size_t total, free, used;
};

EXPORT int nvmlDeviceGetMemoryInfo(uintptr_t, NvmlMemory *memory) {
  cudaMemGetInfo(&memory->free, &memory->total);
  memory->used = memory->total - memory->free;
  return 0;
}

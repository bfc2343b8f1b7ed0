// Device memory is address space that the host has reserved and hardly ever touches.
// A process keeps one account of it, because each rank of an engine uses one GPU.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "device.h"

using namespace dry;

namespace {

constexpr size_t CONTEXT_BYTES = 500 << 20;
constexpr size_t PAGE_BYTES = 2 << 20;
// Larger copies and fills are skipped, so that weights and the KV cache take no host memory.
constexpr size_t LARGEST_REAL_COPY = 8 << 20;

struct Range {
  size_t size;
  cudaMemoryType type;
};

struct Memory {
  std::map<const char *, Range> ranges;
  size_t in_use = 0;
};

size_t capacity() { return size_t(gpu().memory_gib) << 30; }

size_t bytes_free() { return capacity() - CONTEXT_BYTES - bytes_in_use(); }

bool charge(size_t size) {
  Lock held = lock();
  if (size > bytes_free()) return false;
  state<Memory>().in_use += size;
  return true;
}

char *address_space(size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<char *>(mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0));
}

void *remember(void *start, size_t size, cudaMemoryType type) {
  Lock held = lock();
  state<Memory>().ranges[static_cast<char *>(start)] = {size, type};
  return start;
}

cudaMemoryType type_of(const void *pointer) {
  Lock held = lock();
  auto &ranges = state<Memory>().ranges;
  auto after = ranges.upper_bound(static_cast<const char *>(pointer));
  if (after == ranges.begin()) return cudaMemoryTypeUnregistered;
  auto &[start, range] = *std::prev(after);
  return pointer < start + range.size ? range.type : cudaMemoryTypeUnregistered;
}

bool happens_now(cudaStream_t stream, size_t size) {
  return size <= LARGEST_REAL_COPY && !capture_of(stream);
}

}  // namespace

size_t dry::bytes_in_use() {
  Lock held = lock();
  return state<Memory>().in_use;
}

EXPORT cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = bytes_free();
  *total = capacity();
  return cudaSuccess;
}

EXPORT cudaError_t cudaMalloc(void **pointer, size_t size) {
  if (cudaError_t error = check_not_capturing("cudaMalloc")) return error;
  if (!charge(size)) return fail(cudaErrorMemoryAllocation);
  *pointer = remember(address_space(size), size, cudaMemoryTypeDevice);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFree(void *pointer) {
  if (!pointer) return cudaSuccess;
  if (cudaError_t error = check_not_capturing("cudaFree")) return error;
  Lock held = lock();
  auto freed = state<Memory>().ranges.extract(static_cast<char *>(pointer));
  if (!freed) return break_rule(cudaErrorInvalidValue, "cudaFree of memory that is not allocated");
  state<Memory>().in_use -= freed.mapped().size;
  munmap(pointer, freed.mapped().size + 1);
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned) {
  *pointer = remember(address_space(size), size, cudaMemoryTypeHost);
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned) {
  remember(pointer, size, cudaMemoryTypeHost);
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned) {
  *on_device = on_host;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetSymbolAddress(void **pointer, const void *) {
  *pointer = address_space(PAGE_BYTES);
  return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *out, const void *pointer) {
  *out = {};
  out->type = type_of(pointer);
  out->hostPointer = out->devicePointer = const_cast<void *>(pointer);
  return cudaGetDevice(&out->device);
}

EXPORT CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr pointer) {
  cudaMemoryType type = type_of(reinterpret_cast<void *>(pointer));
  if (type == cudaMemoryTypeUnregistered) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    *static_cast<CUdeviceptr *>(out) = pointer;
  else
    *static_cast<int *>(out) = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : 0;
  return CUDA_SUCCESS;
}

EXPORT cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind,
                                   cudaStream_t stream) {
  if (happens_now(stream, size)) memmove(to, from, size);
  return submit(stream, {USUAL_MS});
}

EXPORT cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  if (cudaError_t error = check_not_capturing("cudaMemcpy")) return error;
  wait_until_idle();
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

EXPORT cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) {
  if (happens_now(stream, size)) memset(to, byte, size);
  return submit(stream, {USUAL_MS});
}

// Virtual memory management, with which vLLM grows its KV cache. A handle points at its size.

EXPORT CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *,
                                              CUmemAllocationGranularity_flags) {
  *size = PAGE_BYTES;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr,
                                    unsigned long long) {
  alignment = std::max(alignment, PAGE_BYTES);
  char *unaligned = address_space(size + alignment);
  char *aligned = unaligned + alignment - reinterpret_cast<size_t>(unaligned) % alignment;
  *start = reinterpret_cast<CUdeviceptr>(remember(aligned, size, cudaMemoryTypeDevice));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                            const CUmemAllocationProp *, unsigned long long) {
  if (!charge(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new size_t(size));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Lock held = lock();
  state<Memory>().in_use -= *reinterpret_cast<size_t *>(handle);
  delete reinterpret_cast<size_t *>(handle);
  return CUDA_SUCCESS;
}

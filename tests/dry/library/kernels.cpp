// Loading and launching kernels. No kernel runs; a launch only takes its time on the device.
#include <cstdint>
#include <cstring>
#include <optional>

#include "device.h"

using namespace dry;

namespace {

constexpr int MOST_THREADS = 1024, REGISTERS = 64;

// What a test has said of the launches that this thread is about to make.
thread_local std::optional<Work> described;

// The kernel of `torch.cuda._sleep`, whose argument is a number of clock cycles.
const void *spin_kernel = nullptr;

// `kernel<<<...>>>()` hands these to the runtime, and takes them back for the launch.
struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration configuration;

cudaError_t launch(cudaStream_t stream, const Module *module = nullptr) {
  Work work = described.value_or(Work{USUAL_MS});
  work.module = module;
  return submit(stream, work);
}

}  // namespace

// A null label ends the description.
EXPORT void dry_describe_launches(double ms, const char *label) {
  described = label ? std::optional(Work{ms, nullptr, label}) : std::nullopt;
}

// Kernels that nvcc has compiled into a library

EXPORT void **__cudaRegisterFatBinary(void *) { return new void *; }

EXPORT void __cudaRegisterFunction(void **, const void *function, char *, const char *name) {
  if (strncmp(name, "_ZN2at4cuda", 11) == 0 && strstr(name, "spin_kernel")) spin_kernel = function;
}

EXPORT cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return cudaSuccess;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                            cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                              cudaStream_t *stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

EXPORT cudaError_t cudaLaunchKernel(const void *function, dim3, dim3, void **arguments, size_t,
                                    cudaStream_t stream) {
  if (function != spin_kernel) return launch(stream);
  return submit(stream, {*static_cast<int64_t *>(arguments[0]) / double(CLOCK_KHZ)});
}

EXPORT cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                                      size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *, void **) {
  return launch(config->stream);
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *out, const void *) {
  *out = {};
  out->maxThreadsPerBlock = MOST_THREADS;
  out->numRegs = REGISTERS;
  // torch has no code for sm_89, so an L40S runs that for sm_86. CUB refuses any other answer.
  int version = 10 * gpu().major + gpu().minor;
  out->binaryVersion = out->ptxVersion = version == 89 ? 86 : version;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int,
                                                                 size_t) {
  *blocks = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *,
                                                                          int, size_t, unsigned) {
  *blocks = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveClusters(int *clusters, const void *,
                                                  const cudaLaunchConfig_t *) {
  *clusters = gpu().processors / 4;
  return cudaSuccess;
}

// Kernels that are loaded at run time, as Triton's are. A function's handle is its module's.

EXPORT CUresult cuModuleLoadData(CUmodule *module, const void *) {
  *module = reinterpret_cast<CUmodule>(new Module);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoad(CUmodule *module, const char *) {
  return cuModuleLoadData(module, nullptr);
}

EXPORT CUresult cuModuleUnload(CUmodule module) {
  Lock held = lock();
  reinterpret_cast<Module *>(module)->loaded = false;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLibraryGetKernelCount(unsigned *count, CUlibrary) {
  *count = 1;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuKernelGetFunction(CUfunction *function, CUkernel) {
  *function = reinterpret_cast<CUfunction>(new Module);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = MOST_THREADS;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = REGISTERS;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned,
                               unsigned, unsigned, unsigned, CUstream stream, void **, void **) {
  return CUresult(launch(stream, reinterpret_cast<Module *>(function)));
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **,
                                 void **) {
  return CUresult(launch(config->hStream, reinterpret_cast<Module *>(function)));
}

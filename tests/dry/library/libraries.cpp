// The few calls of cuBLAS and NCCL that must give an answer. All their other calls do nothing,
// so ranks exchange no data on the device, and none waits for another there.
#include "device.h"

EXPORT int cublasCreate_v2(void **handle) {
  *handle = new char;
  return 0;
}

EXPORT int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

EXPORT int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *,
                                          int, void *, int *algorithm_count) {
  *algorithm_count = 1;
  return 0;
}

EXPORT int ncclGetVersion(int *version) {
  *version = 23'007;
  return 0;
}

EXPORT const char *ncclGetErrorString(int) { return "an error of the dry device's NCCL"; }

EXPORT int ncclCommInitRank(void **communicator) { return cublasCreate_v2(communicator); }

EXPORT int ncclCommInitRankConfig(void **communicator) { return ncclCommInitRank(communicator); }

EXPORT int ncclCommSplit(void *, int, int, void **communicator) {
  return ncclCommInitRank(communicator);
}

EXPORT int ncclCommGetAsyncError(void *, int *error) { return *error = 0; }

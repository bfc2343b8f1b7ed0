// Error codes, and the record of the rules that a process has broken.
#include <cstdio>
#include <map>
#include <utility>

#include "device.h"

namespace {
struct Errors {
  std::recursive_mutex mutex;
  std::string broken_rules;
  std::map<int, std::string> names;
};
thread_local cudaError_t last_error = cudaSuccess;
}  // namespace

namespace dry {

Lock lock() { return Lock(state<Errors>().mutex); }

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t break_rule(cudaError_t error, const std::string &rule) {
  Lock held = lock();
  fprintf(stderr, "dry device: %s\n", rule.c_str());
  state<Errors>().broken_rules += rule + "\n";
  return fail(error);
}

const char *as_result(std::string text) {
  thread_local std::string result;
  result = std::move(text);
  return result.c_str();
}

}  // namespace dry

using namespace dry;

EXPORT const char *dry_take_broken_rules() {
  Lock held = lock();
  return as_result(std::exchange(state<Errors>().broken_rules, ""));
}

EXPORT cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT const char *cudaGetErrorString(cudaError_t error) {
  Lock held = lock();
  std::string name = "error " + std::to_string(error) + " of the dry device";
  return state<Errors>().names.emplace(error, name).first->second.c_str();
}

EXPORT const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

EXPORT CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGetErrorName(CUresult error, const char **text) {
  return cuGetErrorString(error, text);
}

// What the parts of the dry device share. docs/contributing.md says what the device is for.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <mutex>
#include <string>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace dry {

// One lock guards all of the device's state. It is never held while a call sleeps.
using Lock = std::unique_lock<std::recursive_mutex>;
Lock lock();

// State that outlives static destructors, because torch still calls CUDA while they run.
template <typename State>
State &state() {
  static State *instance = new State;
  return *instance;
}

// errors.cpp
cudaError_t fail(cudaError_t error);
// As `fail`, for a call that a correct program never makes. Tests can read these.
cudaError_t break_rule(cudaError_t error, const std::string &rule);
// Hands text to a test. It stays valid until this thread's next call.
const char *as_result(std::string text);

// properties.cpp
struct Gpu {
  const char *key, *name;
  int major, minor, processors, shared_bytes, l2_mib, memory_gib;
};
constexpr int CLOCK_KHZ = 1'980'000;
const Gpu &gpu();
int installed_gpus();

// memory.cpp
size_t bytes_in_use();

// timeline.cpp
struct Module {
  bool loaded = true;
};
// A launch, a copy or a fill.
struct Work {
  double ms;
  const Module *module = nullptr;
  std::string label = "";
};
constexpr double USUAL_MS = 0.002;
// Puts the work on the device, or into the graph that the stream is capturing.
cudaError_t submit(cudaStream_t stream, Work work);
cudaError_t run(const Work &work, double slowdown, bool replayed);
void wait_until_idle();

// graphs.cpp
struct Capture;
Capture *capture_of(cudaStream_t stream);
cudaError_t add_to(Capture *capture, Work work);
void join(cudaStream_t stream, Capture *capture);
cudaError_t invalidate(Capture *capture, const std::string &call);
// Fails if a capture is under way during which CUDA forbids this thread to make the call.
cudaError_t check_not_capturing(const std::string &call);

}  // namespace dry

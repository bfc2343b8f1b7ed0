// Streams and events. The device does one piece of work at a time, and keeps to the host's clock.
// So it runs behind a host that has queued work, and stands idle while a host pauses. As on a GPU,
// such a pause lengthens the time between two events unless the device was kept busy during it.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <map>
#include <thread>
#include <utility>

#include "device.h"

using namespace dry;

namespace {

struct Timeline {
  double busy_until_ms = 0;
  // How often each piece of labelled work has run, by its label and whether a graph replayed it.
  std::map<std::pair<std::string, bool>, size_t> runs;
};

struct Event {
  double at_ms = 0;
  Capture *capture = nullptr;  // If it was recorded in a capture, it has no time.
};

Event &event_of(cudaEvent_t handle) { return *reinterpret_cast<Event *>(handle); }

double now_ms() {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count();
}

double next_free_ms() {
  Lock held = lock();
  return std::max(now_ms(), state<Timeline>().busy_until_ms);
}

void sleep_until(double at_ms) {
  std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(at_ms - now_ms()));
}

cudaError_t check_readable(cudaEvent_t handle, const std::string &call) {
  if (event_of(handle).capture)
    return break_rule(cudaErrorCapturedEvent, call + " of an event that a capture recorded");
  return check_not_capturing(call);
}

}  // namespace

namespace dry {

cudaError_t submit(cudaStream_t stream, Work work) {
  Lock held = lock();
  Capture *capture = capture_of(stream);
  return capture ? add_to(capture, std::move(work)) : run(work, 1, false);
}

cudaError_t run(const Work &work, double slowdown, bool replayed) {
  Lock held = lock();
  if (work.module && !work.module->loaded)
    return break_rule(cudaErrorInvalidDeviceFunction, "a kernel ran after it was unloaded");
  Timeline &timeline = state<Timeline>();
  timeline.busy_until_ms = replayed ? timeline.busy_until_ms : next_free_ms();
  timeline.busy_until_ms += work.ms * slowdown;
  if (!work.label.empty()) timeline.runs[{work.label, replayed}]++;
  return cudaSuccess;
}

void wait_until_idle() { sleep_until(next_free_ms()); }

}  // namespace dry

// A line for each label: the number of runs, 1 if they were replays or else 0, and the label.
EXPORT const char *dry_take_runs() {
  Lock held = lock();
  std::string lines;
  for (auto &[key, count] : std::exchange(state<Timeline>().runs, {}))
    lines += std::to_string(count) + (key.second ? " 1 " : " 0 ") + key.first + "\n";
  return as_result(lines);
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  if (cudaError_t error = check_not_capturing("cudaDeviceSynchronize")) return error;
  wait_until_idle();
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  // torch tells its own streams from others by the low bits of their addresses.
  *stream = static_cast<cudaStream_t>(aligned_alloc(64, 64));
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
  return cudaStreamCreate(stream);
}

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (Capture *capture = capture_of(stream)) return invalidate(capture, "cudaStreamQuery");
  return next_free_ms() > now_ms() ? cudaErrorNotReady : cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (Capture *capture = capture_of(stream)) return invalidate(capture, "cudaStreamSynchronize");
  wait_until_idle();
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  if (Capture *capture = event_of(handle).capture) join(stream, capture);
  return cudaSuccess;
}

EXPORT cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void *argument) {
  function(argument);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t *handle) {
  *handle = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned) {
  return cudaEventCreate(handle);
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete &event_of(handle);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream,
                                            unsigned flags) {
  bool is_external = flags & cudaEventRecordExternal;
  event_of(handle) = {next_free_ms(), is_external ? nullptr : capture_of(stream)};
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  return cudaEventRecordWithFlags(handle, stream, 0);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t handle) {
  if (cudaError_t error = check_readable(handle, "cudaEventQuery")) return error;
  return event_of(handle).at_ms > now_ms() ? cudaErrorNotReady : cudaSuccess;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  if (cudaError_t error = check_readable(handle, "cudaEventSynchronize")) return error;
  sleep_until(event_of(handle).at_ms);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  if (cudaError_t error = cudaEventQuery(end)) return fail(error);
  *ms = event_of(end).at_ms - event_of(start).at_ms;
  return cudaSuccess;
}

// Stream capture, with the rules that CUDA enforces during it, and the replay of graphs.
#include <map>
#include <random>
#include <thread>
#include <utility>

#include "device.h"

// A finished capture serves as its own graph. None is ever freed, so that old events stay valid.
struct dry::Capture {
  unsigned long long id;
  cudaStream_t origin;
  std::thread::id thread;
  cudaStreamCaptureMode mode;
  bool invalidated = false;
  std::vector<Work> nodes = {};
};

using namespace dry;

namespace {

constexpr double MOST_SLOWDOWN = 1.01;  // Replays vary a little, as they do on a GPU.

struct Captures {
  std::map<cudaStream_t, Capture *> by_stream;
  unsigned long long begun = 0;
  std::mt19937 random;
};

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool restricts_this_thread(const Capture &capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id())
    return capture.mode != cudaStreamCaptureModeRelaxed;
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

}  // namespace

namespace dry {

Capture *capture_of(cudaStream_t stream) {
  Lock held = lock();
  auto &by_stream = state<Captures>().by_stream;
  return by_stream.contains(stream) ? by_stream.at(stream) : nullptr;
}

cudaError_t add_to(Capture *capture, Work work) {
  if (capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  capture->nodes.push_back(std::move(work));
  return cudaSuccess;
}

void join(cudaStream_t stream, Capture *capture) {
  Lock held = lock();
  if (capture_of(capture->origin) == capture) state<Captures>().by_stream[stream] = capture;
}

cudaError_t invalidate(Capture *capture, const std::string &call) {
  capture->invalidated = true;
  return break_rule(cudaErrorStreamCaptureUnsupported, call + " during a capture");
}

cudaError_t check_not_capturing(const std::string &call) {
  Lock held = lock();
  for (auto &[stream, capture] : state<Captures>().by_stream)
    if (restricts_this_thread(*capture)) return invalidate(capture, call);
  return cudaSuccess;
}

}  // namespace dry

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock held = lock();
  if (!stream)
    return break_rule(cudaErrorStreamCaptureUnsupported, "a capture of the default stream");
  if (capture_of(stream)) return break_rule(cudaErrorIllegalState, "a capture inside a capture");
  Captures &captures = state<Captures>();
  captures.by_stream[stream] =
      new Capture{++captures.begun, stream, std::this_thread::get_id(), mode};
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  Lock held = lock();
  Capture *capture = capture_of(stream);
  if (!capture || capture->origin != stream)
    return break_rule(cudaErrorStreamCaptureUnmatched, "the end of a capture that was not begun");
  std::erase_if(state<Captures>().by_stream, [&](auto &entry) { return entry.second == capture; });
  *graph = capture->invalidated ? nullptr : reinterpret_cast<cudaGraph_t>(capture);
  return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  Capture *capture = capture_of(stream);
  if (!capture)
    *status = cudaStreamCaptureStatusNone;
  else if (capture->invalidated)
    *status = cudaStreamCaptureStatusInvalidated;
  else
    *status = cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                            unsigned long long *id, cudaGraph_t *graph,
                                            const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                            size_t *dependency_count) {
  Capture *capture = capture_of(stream);
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

// A caller can count the nodes, but is given none to inspect.
EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = nodes ? 0 : reinterpret_cast<Capture *>(graph)->nodes.size();
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                                 unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Lock held = lock();
  if (Capture *capture = capture_of(stream)) return invalidate(capture, "cudaGraphLaunch");
  double slowdown = std::uniform_real_distribution(1.0, MOST_SLOWDOWN)(state<Captures>().random);
  run({USUAL_MS}, 1, false);  // The launch itself, after which the nodes follow with no gaps.
  for (const Work &node : reinterpret_cast<Capture *>(executable)->nodes)
    if (cudaError_t error = run(node, slowdown, true)) return error;
  return cudaSuccess;
}

"""Ways to time a piece of work: graph replay on CUDA and HIP, events on XPU, else the clock."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_autotune.deadline import Deadline
from moe_autotune.errors import CaptureError, DeviceLostError, describe

Work = Callable[[], object]
Stopwatch = Callable[[], float]
"""A function that does the work once more, and returns the milliseconds that it took."""

HANG_S = 60.0
_SPIN_S = 0.002
_HOLD_CYCLES = (2_000_000, 8_000_000, 32_000_000)
"""Holds of about 1, 4 and 16 ms. The last outlasts the 5 ms that a thread may keep the GIL."""


class Timer:
    """Times work on the CPU, such as a kernel under Triton's interpreter. A GPU has a subclass."""

    def prepare(self, work: Work) -> Stopwatch:
        """Returns a stopwatch for work that has run before, and so loads and keeps nothing new."""

        def stopwatch() -> float:
            # The interpreter runs in this thread, whose CPU time leaves out other processes.
            start = time.thread_time()
            work()
            return (time.thread_time() - start) * 1000

        return stopwatch

    def synchronize(self) -> None:
        """Wait for the device. Raises DeviceLostError if it has faulted or hangs."""

    def close(self) -> None:
        """Give all scratch memory back to the driver. Every stopwatch must be gone by then."""


def make_timer(device: torch.device, *, interpreted: bool) -> Timer:
    if interpreted or device.type not in ("cuda", "xpu"):
        return Timer()
    return GraphTimer() if device.type == "cuda" else EventTimer(torch.xpu)


class EventTimer(Timer):
    """Times eager launches between two device events."""

    def __init__(self, device_module: Any) -> None:
        self._module = device_module

    def prepare(self, work: Work) -> Stopwatch:
        def stopwatch() -> float:
            start, end = (self._module.Event(enable_timing=True) for _ in range(2))
            start.record()
            work()
            self._record_and_wait(end)
            return float(start.elapsed_time(end))

        return stopwatch

    def synchronize(self) -> None:
        self._record_and_wait(self._module.Event())

    def close(self) -> None:
        self.synchronize()
        self._module.empty_cache()

    def _record_and_wait(self, event: Any) -> None:
        with _watching_for_faults():
            event.record()
            _wait_for(event)


class GraphTimer(EventTimer):
    """Times the replay of a graph, as serving runs it, so that launch overhead is left out."""

    def __init__(self) -> None:
        cuda: Any = torch.cuda
        super().__init__(cuda)
        self._stream: Any = None
        self._pool: Any = None
        self._anchor: Any = None

    def prepare(self, work: Work) -> Stopwatch:
        if self._anchor is None:
            self._stream, self._pool = self._module.Stream(), self._module.graph_pool_handle()
            # The work runs once on this stream first, because memory that a kernel keeps per
            # stream, such as Marlin's locks, must not be allocated inside a graph.
            self.synchronize()
            with self._module.stream(self._stream):
                work()
                self.synchronize()
            # Capturing into a pool whose last graph has been dropped trips an assertion in torch,
            # so one trivial graph is kept.
            self._anchor = self._capture(_trivial_work, self._pool)
        try:
            graph = self._capture(work, self._pool)
        except (torch.OutOfMemoryError, DeviceLostError):
            raise
        except Exception as error:
            self._leave_capture_mode()
            raise CaptureError(f"capturing a graph failed: {describe(error)}") from error
        # The first replay uploads the graph, and must not be timed.
        graph.replay()
        self.synchronize()
        return functools.partial(self._time_replay, graph)

    def close(self) -> None:
        self.synchronize()
        self._anchor = self._pool = self._stream = None
        self._module.empty_cache()

    def _time_replay(self, graph: Any) -> float:
        """Hold the device in a spinning kernel while the host queues both events and the graph.

        Otherwise the device would wait between the events for a host that pauses, and that wait
        would be timed. If the hold ends too early, the timing is taken again behind a longer one.
        """
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))
        for cycles in _HOLD_CYCLES:
            self._module._sleep(cycles)
            start.record()
            graph.replay()
            end.record()
            with _watching_for_faults():
                queued_in_time = not start.query()
                _wait_for(end)
            if queued_in_time:
                break
        return float(start.elapsed_time(end))

    def _capture(self, work: Work, pool: Any) -> Any:
        # We avoid `torch.cuda.graph`, because it empties the allocator's cache at every capture,
        # and leaves its side stream current if a capture fails.
        self.synchronize()
        graph = self._module.CUDAGraph()
        with self._module.stream(self._stream):
            # The mode is thread-local, because the engine's other threads go on calling CUDA.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def _leave_capture_mode(self) -> None:
        """Reset torch's allocator and generator, which a failed capture can leave capturing."""
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._module.current_device(), self._pool)
        with contextlib.suppress(RuntimeError):
            self._capture(_trivial_work, self._module.graph_pool_handle())


@contextlib.contextmanager
def _watching_for_faults() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceLostError(f"the device faulted: {describe(error)}") from error


def _wait_for(event: Any) -> None:
    """Poll the event, because a blocking wait on a kernel that never ends would hang the start."""
    spin, hang = Deadline.after(_SPIN_S), Deadline.after(HANG_S)
    while not event.query():
        if hang.passed:
            raise DeviceLostError(f"a kernel has not ended after {HANG_S:.0f} s")
        if spin.passed:
            time.sleep(_SPIN_S / 10)


def _trivial_work() -> None:
    torch.zeros(1, device="cuda")

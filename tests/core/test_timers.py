"""The graph timer on a stand-in for the device, which enforces what CUDA and torch enforce."""

import contextlib
import weakref

import pytest
import torch

from moe_autotune.errors import CaptureError, DeviceLostError
from moe_autotune.measure import timers


class Device:
    def __init__(self):
        self.clock_ms, self.emptied = 0.0, False
        self.current_stream, self.capturing, self.state = "default", None, "idle"
        self.pools = {}

    def launch(self, ms=0.0):
        if self.capturing:
            self.capturing.ms += ms
        else:
            self.clock_ms += ms

    @contextlib.contextmanager
    def stream(self, stream):
        self.current_stream = stream
        try:
            yield
        finally:
            self.current_stream = "default"

    def empty_cache(self):
        self.emptied = not any(self.pools.values())


class Graph:
    def __init__(self, device):
        self.device, self.ms = device, 0.0

    def capture_begin(self, pool, capture_error_mode):
        assert self.device.current_stream != "default"
        assert capture_error_mode == "thread_local"
        assert self.device.pools.get(pool, True), "this pool's last graph was dropped"
        self.device.pools.setdefault(pool, weakref.WeakSet()).add(self)
        self.device.capturing = self

    def capture_end(self):
        self.device.capturing = None

    def replay(self):
        self.device.launch(self.ms)


class Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.at_ms = self.device.clock_ms

    def query(self):
        if self.device.state == "faulted":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return self.device.state == "idle"

    def elapsed_time(self, end):
        return end.at_ms - self.at_ms


@pytest.fixture
def device(monkeypatch):
    device = Device()
    for name, standin in {
        "Stream": object,
        "_sleep": lambda cycles: None,
        "graph_pool_handle": object,
        "CUDAGraph": lambda: Graph(device),
        "Event": lambda enable_timing=False: Event(device),
        "stream": device.stream,
        "empty_cache": device.empty_cache,
        "current_device": lambda: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, standin)  # fails if torch has no such name
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda device, pool: None)
    monkeypatch.setattr(timers, "_trivial_work", device.launch)
    return device


@pytest.fixture
def timer(device):
    return timers.make_timer(torch.device("cuda"), interpreted=False)


def test_it_times_replays_and_not_python(timer, device):
    calls = []
    stopwatch = timer.prepare(lambda: calls.append(device.launch(2.5)))
    assert [stopwatch(), stopwatch()] == [2.5, 2.5]
    assert len(calls) == 2, "once on the capture's stream, and once captured"


def test_the_pool_outlives_each_candidate_and_is_freed_at_the_end(timer, device):
    for ms in (1, 2):
        assert timer.prepare(lambda ms=ms: device.launch(ms))() == ms
    assert len(device.pools) == 1
    timer.close()
    assert device.emptied


@pytest.mark.parametrize(
    ("error", "raised"),
    [(RuntimeError, CaptureError), (torch.OutOfMemoryError, torch.OutOfMemoryError)],
)
def test_a_failed_capture_restores_the_stream(timer, device, error, raised):
    def work():
        if device.capturing:
            raise error

    with pytest.raises(raised):
        timer.prepare(work)
    assert (device.current_stream, device.capturing) == ("default", None)


@pytest.mark.parametrize(("state", "cause"), [("faulted", "illegal memory"), ("busy", "not ended")])
def test_a_fault_or_a_hang_loses_the_device(timer, device, monkeypatch, state, cause):
    monkeypatch.setattr(timers, "HANG_S", 0.01)
    stopwatch = timer.prepare(device.launch)
    device.state = state
    with pytest.raises(DeviceLostError, match=cause):
        stopwatch()


def test_a_hang_before_a_capture_is_not_taken_for_a_failed_capture(timer, device, monkeypatch):
    monkeypatch.setattr(timers, "HANG_S", 0.01)
    timer.prepare(device.launch)
    device.state = "busy"
    # The kernel ends while the timer cleans up, so that the cleaning raises nothing itself.
    monkeypatch.setattr(timer, "_leave_capture_mode", lambda: None)
    with pytest.raises(DeviceLostError):
        timer.prepare(device.launch)

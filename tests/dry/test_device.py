"""The dry device enforces what the other tests rely on, and our timer runs on it through torch."""

import ctypes
import threading
import time

import pytest
import torch

from moe_autotune.errors import CaptureError
from moe_autotune.measure.timers import GraphTimer
from tests.dry import device


@pytest.fixture
def values():
    device.take_runs(), device.take_broken_rules()
    return torch.zeros(4, device="cuda")


@pytest.fixture
def timer():
    timer = GraphTimer()
    yield timer
    timer.close()


def launch(values, ms, label=None):
    with device.launches_take(ms, label):
        values.add_(1)


def pause_before_replays(monkeypatch, pauses_s):
    replay = torch.cuda.CUDAGraph.replay

    def paused(graph):
        time.sleep(pauses_s.pop(0) if pauses_s else 0)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", paused)


def test_a_pause_of_the_host_between_two_events_is_timed_as_it_is_on_a_gpu(values):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    time.sleep(0.02)
    launch(values, 1)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 21


@pytest.mark.parametrize("pauses_s", [[], [0.05], [0.05, 0.05]])
def test_the_timer_leaves_out_a_pause_of_the_host(values, timer, monkeypatch, pauses_s):
    # The holds are lengthened, so that a busy machine's own pauses cannot outlast the last one.
    monkeypatch.setattr("moe_autotune.measure.timers._HOLD_CYCLES", (2**21, 2**23, 2**30))
    stopwatch = timer.prepare(lambda: launch(values, 2))
    pause_before_replays(monkeypatch, list(pauses_s))
    assert stopwatch() == pytest.approx(2, rel=0.02)


def test_a_graph_runs_its_kernels_only_when_it_is_replayed(values):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(values, 1, "captured")
    launch(values, 1, "eager")
    assert device.take_runs() == [("eager", 1, False)]
    graph.replay(), graph.replay()
    assert device.take_runs() == [("captured", 2, True)]


def test_waiting_in_a_capture_breaks_a_rule_and_the_timer_recovers(values, timer):
    with pytest.raises(CaptureError):
        timer.prepare(lambda: (launch(values, 1), torch.cuda.synchronize()))
    assert device.take_broken_rules() == ["cudaDeviceSynchronize during a capture"]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # as the engine goes on to do
        values.normal_()
    assert device.take_broken_rules() == []


def test_another_thread_may_call_cuda_while_the_timer_captures(values, timer):
    event = torch.cuda.Event()
    event.record()

    def work():
        launch(values, 1)
        thread = threading.Thread(target=ctypes.CDLL(None).cudaDeviceSynchronize)
        thread.start()
        thread.join()

    timer.prepare(work)
    assert device.take_broken_rules() == []
    with pytest.raises(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        work()
    torch.cuda.set_stream(torch.cuda.default_stream())  # torch leaves the capture's stream current
    assert device.take_broken_rules() == ["cudaDeviceSynchronize during a capture"]


def test_memory_is_accounted_for_and_runs_out():
    free = torch.cuda.mem_get_info()[0]
    block = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    assert free - torch.cuda.mem_get_info()[0] == block.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(free, dtype=torch.uint8, device="cuda")

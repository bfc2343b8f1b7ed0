"""A pause of the host must not end up in a graph's timing."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from moe_autotune.measure import timers

GRAPH_MS = 2.5
CYCLES_PER_MS = 2_000_000


class Stream:
    """The device runs what is queued in order, and runs nothing before the host has queued it."""

    def __init__(self):
        self.host_ms = self.busy_until_ms = self.pause_ms = 0.0
        self.replays = 0

    def queue(self, ms):
        self.busy_until_ms = max(self.busy_until_ms, self.host_ms) + ms

    def replay(self):
        self.replays += 1
        self.host_ms += self.pause_ms
        self.queue(GRAPH_MS)


class Event:
    def __init__(self, stream):
        self.stream = stream

    def record(self):
        self.stream.queue(0)
        self.at_ms = self.stream.busy_until_ms

    def query(self):
        """An event that is not done yet is done by the time that the host asks again."""
        was_done = self.at_ms <= self.stream.host_ms
        self.stream.host_ms = max(self.stream.host_ms, self.at_ms)
        return was_done

    def elapsed_time(self, end):
        return end.at_ms - self.at_ms


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    graph = SimpleNamespace(
        capture_begin=lambda **options: None, capture_end=lambda: None, replay=stream.replay
    )
    for name, stand_in in {
        "Stream": object,
        "stream": contextlib.nullcontext,
        "graph_pool_handle": object,
        "CUDAGraph": lambda: graph,
        "Event": lambda enable_timing=False: Event(stream),
        "_sleep": lambda cycles: stream.queue(cycles / CYCLES_PER_MS),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(timers, "_trivial_work", lambda: None)
    return stream


@pytest.mark.parametrize(("pause_ms", "replays"), [(0.5, 1), (3, 2), (5, 3)])
def test_the_device_is_held_until_the_host_has_queued_the_graph(stream, pause_ms, replays):
    """A pause that outlasts the hold makes the timer try again behind a longer one."""
    stopwatch = timers.GraphTimer().prepare(lambda: None)
    stream.pause_ms, stream.replays = pause_ms, 0
    assert stopwatch() == GRAPH_MS
    assert stream.replays == replays

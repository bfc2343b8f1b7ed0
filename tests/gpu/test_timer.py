"""The timer against a kernel that watches the GPU's own nanosecond clock."""

import statistics
import time

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from moe_autotune.measure.timers import GraphTimer


@triton.jit
def spin(spun_pointer, nanoseconds):
    began = globaltimer()
    now = began
    while now - began < nanoseconds:
        now = globaltimer()
    tl.store(spun_pointer, now - began)


@pytest.mark.parametrize("pause_s", [0, 0.003])
@pytest.mark.parametrize("ms", [0.2, 2])
def test_a_kernel_of_known_length_is_timed_right_even_if_the_host_pauses(
    monkeypatch, end_of_rehearsal, ms, pause_s
):
    spun, timer = torch.zeros(1, dtype=torch.int64, device="cuda"), GraphTimer()

    def work():
        spin[(1,)](spun, int(ms * 1e6), num_warps=1)

    work()
    stopwatch, replay = timer.prepare(work), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (time.sleep(pause_s), replay(graph))
    )
    timings = sorted(stopwatch() for _ in range(20))
    end_of_rehearsal()
    # Launching a graph and recording two events take the device a few microseconds.
    assert statistics.median(timings) == pytest.approx(ms, rel=0.02, abs=0.015)
    assert timings[-2] < ms + 0.1

"""The GPU benchmark's stages and its float32 reference, on real outputs under the interpreter."""

import dataclasses

import pytest

import gpu_layers
import gpu_sweep
from gpu_results import OtherResultsError, Results
from gpu_visit import Visit
from moe_autotune.deadline import Deadline
from sweep import read_sweep
from tests.engine.engine import NAME
from tests.engine.forks import forked
from tests.samples import candidate

FIRST, SECOND = NAMES = ["mixtral-tp1", "qwen3-30b-a3b"]


@forked
def test_the_reference_agrees_with_the_engine_under_ep_and_padding():
    """The GPU tests rest on it, and cannot check it on the dry device."""
    shape = dataclasses.replace(gpu_layers.SHAPES[FIRST], ep_size=4)
    group = gpu_layers.build(NAME, shape, 12)
    assert group.shape.local_experts == 2
    error = gpu_layers.error_against_float32(group, candidate(n=128), 12, padding=3)
    assert 0 < error < gpu_layers.MAX_ERROR[""]


def compared(folder):
    """Returns a visit whose shapes are ready to be swept, as if stock had won their races."""
    results = Results(folder)
    for name in NAMES:
        group = gpu_layers.build(NAME, gpu_layers.SHAPES[name], 1)
        stock = group.stock(1)
        pick = {"family": stock.family, "up": stock.up.to_dict(), "down": stock.down.to_dict()}
        rows = [{"tokens": 1, **pick}]
        environment = dataclasses.asdict(group.environment)
        results.save(name, {"ran_on": "", "environment": environment, "rows": rows})
    return Visit(NAME, NAMES, [1], results)


@forked
def test_one_shapes_sweep_is_finished_before_the_next_begins(tmp_path, monkeypatch):
    visit = compared(tmp_path)
    paths = [visit.results.path(name, "jsonl") for name in NAMES]

    def timings():
        return [len(gpu_sweep.recorded(path)) for path in paths]

    def sweep_for(count):
        """The clock advances by 100 s with each timing, so that this many fit."""
        monkeypatch.setattr("moe_autotune.deadline.time", Clock)
        visit.sweep(Deadline.after(100 * count))

    class Clock:
        monotonic = staticmethod(lambda: 100 * sum(timings()))

    sweep_for(3)
    assert timings() == [3, 0]
    assert visit.results.report(FIRST)["sweep"] == {"timed": 2, "failed": 0, "left": 1}
    with paths[0].open("a") as file:
        file.write('{"num_tokens": 1, "half a li')
    sweep_for(2)
    assert timings() == [4, 1] and gpu_sweep.is_complete(visit.results.report(FIRST))
    assert len(read_sweep(paths[0]).microseconds[1]) == 4

    report = visit.results.report(SECOND)
    report["environment"]["triton_version"] = "3.0.0"
    visit.results.save(SECOND, report)
    with pytest.raises(OtherResultsError, match=r"has triton_version 3\.0\.0"):
        sweep_for(2)
    assert timings() == [4, 1]

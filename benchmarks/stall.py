"""How long a server's steps take while it saves its traffic, against the same steps with no plugin.

A step is 1 ms of Python and 1 ms of waiting, as for a GPU. The real counter, metrics and writer
run beside it, and save again as soon as a save has ended. Only steps that overlap a save count.
Spells with and without the plugin alternate, so that both meet the same load on the machine.

The time for which the operating system kept the serving thread from a core is taken out, because
other programs cause it. The figures with that time left in are printed too.
"""

import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from cache_size import write
from moe_autotune.families import marlin
from moe_autotune.monitor import counter
from moe_autotune.monitor.reporter import Reporter
from moe_autotune.monitor.summary import Summary
from moe_autotune.policy.buckets import TOKEN_GRID, token_ladder, token_range
from moe_autotune.policy.forecast import Forecast
from moe_autotune.records import Decision, Environment, LayerShape, Measurement, Traffic
from moe_autotune.settings import Mode
from moe_autotune.store.file import read_cache
from moe_autotune.store.writer import CacheWriter

STEPS, SPELL, MOST_TOKENS = 6000, 500, 4096
TARGET_MS = 1.0
ENVIRONMENT = Environment("vllm", "0.35.0", "0123456789abcdef", "3.8.0", "NVIDIA H100")
SHAPE = LayerShape(8, 2, 4096, 14336, "bfloat16")

Times = list[tuple[float, float]]
"""Each step's milliseconds, without and with its wait for a core."""


def run_steps(count_step: Callable[[int, int], None]) -> Times:
    times = []
    with Path("/proc/thread-self/schedstat").open("rb", buffering=0) as statistics:

        def clocks() -> tuple[float, float]:
            while True:
                statistics.seek(0)
                before, now = statistics.read().split()[1], time.perf_counter()
                statistics.seek(0)
                if statistics.read().split()[1] == before:
                    return 1000 * now - int(before) / 1e6, 1000 * now

        last = clocks()
        for _ in range(SPELL):
            busy_until = time.thread_time() + 0.001
            while time.thread_time() < busy_until:
                pass
            count_step(tokens := random.randint(1, MOST_TOKENS), tokens)
            time.sleep(0.001)
            now = clocks()
            times.append((now[0] - last[0], now[1] - last[1]))
            last = now
    return times


def serve(path: Path, *, just_tuned: bool) -> tuple[counter.StepCounter, CacheWriter]:
    """Returns the counter and the writer of a server that has seen every token count."""
    stock, winner, now = marlin.of_size(64), marlin.of_size(16), time.time()
    decisions = {
        t: Decision(ENVIRONMENT, SHAPE, t, t, *token_range(t), stock, winner, 2, 1, "", True, now)
        for t in token_ladder(MOST_TOKENS)
    }
    winners = {t: d for d in decisions.values() for t in range(d.low, d.high + 1)}
    writer = CacheWriter(path)
    if just_tuned:
        writer.add(decisions.values())
        writer.add(
            Measurement(ENVIRONMENT, SHAPE, True, t, "", winner, "", 1, now) for t in TOKEN_GRID
        )
    reporter = Reporter("default", writer)
    group: Any = SimpleNamespace(shape=SHAPE, kernel_source="vllm_marlin_moe")
    summary = Summary(
        ENVIRONMENT, SHAPE, Mode.TUNE, "", MOST_TOKENS, decisions, Forecast(), winners=winners
    )
    reporter.add(summary, group, sample_routing=False)
    counter.TICK_S = 86_400  # `measure` does the ticking.
    steps = reporter.start()
    for tokens in range(1, MOST_TOKENS + 1):
        steps.count(tokens, tokens)
    return steps, writer


def measure(path: Path, *, just_tuned: bool) -> tuple[Times, Times]:
    """Returns the steps without the plugin, and those that overlap a save."""
    steps, writer = serve(path, just_tuned=just_tuned)
    without, during, now = Times(), Times(), time.time()

    def keep_saving(done: threading.Event) -> None:
        nonlocal now
        while not done.is_set():
            now += counter.PERIOD_S
            steps.tick(now)
            steps.every_tick(now)
            writer.flush(60)

    while len(during) < STEPS:
        saving = threading.Thread(target=keep_saving, args=(done := threading.Event(),))
        saving.start()
        during += run_steps(steps.count)
        done.set()
        saving.join()
        without += run_steps(lambda real, padded: None)
    if not read_cache(path).read(Traffic):
        sys.exit("nothing was saved")
    return without, during


def main() -> None:
    worst_ms = 0.0
    print("99.9th percentile of a step, in ms (with its wait for a core)")
    print("latency rows  server        plugin off     while saving")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (1000, 100_000):
            for just_tuned in (False, True):
                write(path := Path(folder, f"{rows}-{just_tuned}.msgpack"), rows)
                off, on = (
                    np.percentile(t, 99.9, axis=0) for t in measure(path, just_tuned=just_tuned)
                )
                worst_ms = max(worst_ms, on[0] - off[0])
                cells = (f"{own:5.2f} ({whole:5.2f})" for own, whole in (off, on))
                print(
                    f"{rows:>12,}  {'just tuned' if just_tuned else 'cached':<12}", *cells, sep="  "
                )
    sys.exit(0 if worst_ms <= TARGET_MS else "the target was missed")


if __name__ == "__main__":
    main()

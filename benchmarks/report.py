"""How long a fleet's cache takes to become a report, and the report to answer a filter.

The cache is made up: 400 pairs of a layer and an environment, with decisions, latency rows, a
week's traffic and routing, and a backend race for each of the 40 layers. Each figure is a median,
in wall-clock time and in CPU time. The targets are judged by CPU time, which a busy machine
changes less.
"""

import argparse
import itertools
import math
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from moe_autotune import records
from moe_autotune.measure.routing import POWER_LAWS, RACE_ROUTING
from moe_autotune.policy.buckets import TOKEN_GRID, token_ladder, token_range
from moe_autotune.policy.observed import band_of
from moe_autotune.policy.traffic import step_cost
from moe_autotune.records import DAY_S, Candidate, Config, Environment, LayerShape, Record
from moe_autotune.reporting.models import KNOWN_MODELS
from moe_autotune.store.cache import Cache

MOST_SECONDS, MOST_FILTER_MS = 5, 200
_BUCKETS = (*token_ladder(8192), 24, 48, 96)
_MODELS = list(KNOWN_MODELS.items())[:20]
_GPUS = {"NVIDIA H100 80GB HBM3": 3350, "NVIDIA H200": 4800, "NVIDIA A100-SXM4-80GB": 2039}
_GPUS |= {"NVIDIA L40S": 864, "NVIDIA B200": 7700}
"""The memory's gigabytes per second, from which the made-up times follow."""
_ENVIRONMENTS = [
    Environment(engine, version, "0123456789abcdef", "3.8.0", device)
    for engine, version in (("vllm", "0.35.0"), ("sglang", "0.5.23"))
    for device in _GPUS
]
_FILTERS = {
    "overview": "#find",
    "layer": "#layer-filters-model",
    "compare": "#compare-filters-model",
}
_CHANGE_AND_PAINT = """async ([selector, turn]) => {
  const control = document.querySelector(selector), started = performance.now();
  if (control.options) control.selectedIndex = turn;
  else control.value = ["qwen", "h100", "e"][turn % 3];
  control.dispatchEvent(new Event(control.options ? "change" : "input"));
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  return performance.now() - started;
}"""


def fleet(now: float) -> Iterator[Record]:
    rng = random.Random(0)
    for (sizes, model), tp in itertools.product(_MODELS, (1, 2)):
        shape = LayerShape(*sizes, "bfloat16", tp_size=tp)
        yield records.ModelName(shape, model.name, now)
        yield from _traffic(shape, now, rng)
        yield from _backend_race(_ENVIRONMENTS[0], shape, now, rng)
        for environment in _ENVIRONMENTS:
            yield from _timings(environment, shape, now - rng.uniform(0, 20) * DAY_S, rng)


def _candidate(columns: int) -> Candidate:
    tile = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": columns, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    config = Config(tile | {"num_warps": 4, "num_stages": 3})
    return Candidate("triton", config, config)


def _ms(where: Environment, shape: LayerShape, tokens: int, rng: random.Random) -> float:
    read_ms = step_cost(shape, tokens) * shape.expert_bytes / _GPUS[where.device] / 1e6
    return 0.02 + read_ms * rng.uniform(1.5, 1.6)


def _timings(
    where: Environment, shape: LayerShape, at: float, rng: random.Random
) -> Iterator[Record]:
    stock = _candidate(64)
    yield records.StockRange(where, shape, "stock.json", 1, 16384, stock, at)
    for tokens in _BUCKETS:
        winner, winner_ms = (
            _candidate(rng.choice((32, 64, 128, 256))),
            _ms(where, shape, tokens, rng),
        )
        stock_ms = winner_ms * (1 if winner == stock else rng.uniform(1.02, 1.3))
        race = stock, winner, stock_ms, winner_ms, RACE_ROUTING, True, at
        low, high = token_range(tokens)
        yield records.Decision(where, shape, tokens, tokens, low, high, *race)
    for tokens, law in itertools.product(TOKEN_GRID, POWER_LAWS):
        row = tokens, law, stock, f"{where.engine}_fused_moe", _ms(where, shape, tokens, rng)
        yield records.Measurement(where, shape, True, *row, at)


def _backend_race(
    where: Environment, shape: LayerShape, at: float, rng: random.Random
) -> Iterator[Record]:
    for backend, factor in ((records.DEFAULT_BACKEND, 1), ("triton", rng.uniform(0.8, 1.2))):
        times = tuple(round(1e6 * factor * _ms(where, shape, tokens, rng)) for tokens in TOKEN_GRID)
        curve = records.BackendCurve(where, shape, str(shape), "", backend, at)
        yield replace(curve, kernel=f"{backend}_moe", tokens=TOKEN_GRID, nanoseconds=times)


def _traffic(shape: LayerShape, now: float, rng: random.Random) -> Iterator[Record]:
    for writer, days_ago in itertools.product(("a", "b"), range(7)):
        at = now - days_ago * DAY_S
        steps = {t: round(9000 * math.exp(-(math.log(t / 24) ** 2))) + 1 for t in range(8, 257, 8)}
        steps |= dict.fromkeys((1, 2, 4), 300)
        steps |= {rng.randrange(300, 8192): rng.randrange(1, 9) for _ in range(200)}
        counts = tuple(records.StepCount(t, t, count) for t, count in sorted(steps.items()))
        origin = shape, "default", writer, int(at // DAY_S)
        yield records.Traffic(*origin, counts, at)
        for tokens in (16, 24, 32, 48):
            active, pairs = shape.active_experts(tokens), tokens * shape.topk
            loads = (max(1, pairs / active * skew) for skew in (3, 2.6, 2.2, 1.8, 1.3, 0.9, 0.5, 0))
            sums = tuple(round(10 * each) for each in (1, tokens, active, pairs, *loads))
            yield records.Routing(*origin, band_of(tokens), sums, at)


def time_report(cache: Path, page: Path) -> tuple[float, float]:
    """Returns the command's seconds and CPU seconds, from the start of its process."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "moe_autotune", "report", str(cache), "-o", str(page)]
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return time.perf_counter() - started, cpu_s


def time_filters(path: Path) -> Iterator[tuple[str, list[float], list[float]]]:
    """Yields, for each view, the milliseconds and CPU milliseconds until a change is painted."""
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = driver.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(offline=True, viewport={"width": 1440, "height": 900})
        page.set_default_timeout(300_000)
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy_ms() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return 1000 * float(next(m["value"] for m in metrics if m["name"] == "TaskDuration"))

        for view, selector in _FILTERS.items():
            page.goto(f"{path.as_uri()}#view={view}")
            page.wait_for_selector(selector)
            wall, cpu = [], []
            for turn in range(1, 16):
                before = busy_ms()
                wall.append(page.evaluate(_CHANGE_AND_PAINT, [selector, turn]))
                cpu.append(busy_ms() - before)
            yield view, wall, cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the cache and page")
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        cache, page = folder / "fleet.msgpack", folder / "fleet.html"
        contents = Cache(fleet(time.time()))
        cache.write_bytes(contents.to_bytes())
        runs = [time_report(cache, page) for _ in range(3)]
        seconds, cpu_s = (statistics.median(each) for each in zip(*runs, strict=True))
        size = f"{contents.size():,} records make {page.stat().st_size / 1e6:.1f} MB"
        print(f"report: {seconds:.1f} s, {cpu_s:.1f} s of CPU; {size}")
        met = cpu_s < MOST_SECONDS
        for view, wall, cpu in time_filters(page):
            ms, cpu_ms = statistics.median(wall), statistics.median(cpu)
            print(f"{view} filter: {ms:.0f} ms, {cpu_ms:.0f} ms of CPU, at most {max(cpu):.0f}")
            met &= cpu_ms < MOST_FILTER_MS
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()

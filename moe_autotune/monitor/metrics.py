"""Prometheus metrics on the engine's own /metrics.

With `PROMETHEUS_MULTIPROC_DIR`, the engine gathers a worker's gauges itself. Without it, vLLM shows
only what its API process holds, so that process reads a file which the worker keeps up to date.
"""

import atexit
import contextlib
import functools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Sample = tuple[str, Mapping[str, str], float]
"""A metric's name in `HELP`, its labels and its value."""

PREFIX = "moe_autotune_"
HELP = {
    "table_info": "The digest of the installed table, for `moe-autotune show --digest`.",
    "buckets_tuned": "Token buckets that serve a config other than stock.",
    "ranks_differing": "Ranks that failed or were late, and so do not serve that table.",
    "tuned_step_ratio": "The share of steps that a tuned config has served.",
    "layer_gain_ratio": "Stock's MoE time over ours, as raced, weighted by the steps served.",
    "tuning_seconds": "Time that this start spent on tuning.",
    "layer_info": "A layer group's verdict and its reason, its backend, and the server's mode.",
    "set_aside": "Candidates or tactics that the crash journal kept from this start.",
    "restored_tactics": "1 if FlashInfer's tactics were restored from the cache.",
    "steps_total": "Steps, by whether a winner or stock has served them.",
    "failed_saves_total": "Saves to the cache that have failed.",
}
FOLDER = "_MOE_AUTOTUNE_METRICS"
"""The variable that names the folder of the workers' files."""
_counted: dict[str, float] = {}


@functools.cache
def collect_from_workers() -> None:
    """Add the workers' gauges to this process's /metrics. Call this before the workers start.

    It does nothing in any process of a server but the first.
    """
    if FOLDER not in os.environ:
        from prometheus_client import REGISTRY

        folder = Path(tempfile.gettempdir(), f"moe-autotune-metrics-{uuid.uuid4().hex}")
        os.environ[FOLDER] = str(folder)
        REGISTRY.register(_Collector(folder))
        atexit.register(_remove, folder, os.getpid())


def publish(samples: Sequence[Sample]) -> None:
    if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        for name, labels, value in sorted(samples, key=lambda each: each[0].endswith("_total")):
            metric = _metric(name, tuple(labels))
            metric = metric.labels(**labels) if labels else metric
            if name.endswith("_total"):
                metric.inc(value - _counted.get(key := f"{name} {labels}", 0))
                _counted[key] = value
            else:
                metric.set(value)
    if folder := os.environ.get(FOLDER):
        path = Path(folder, f"{os.getpid()}.json")
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.with_suffix(".tmp").write_text(json.dumps(samples))
        path.with_suffix(".tmp").replace(path)


def published(folder: Path) -> list[Sample]:
    """Returns what the workers have written there. Counters are summed over the workers."""
    merged: dict[str, Sample] = {}
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, ValueError):
            for name, labels, value in json.loads(path.read_bytes()):
                earlier = merged.get(key := f"{name} {labels}")
                total = value + earlier[2] if earlier and name.endswith("_total") else value
                merged[key] = name, labels, total
    return list(merged.values())


@functools.cache
def _metric(name: str, labels: tuple[str, ...]) -> Any:
    # The import is late, because importing the library fixes whether it is in multiprocess mode.
    import prometheus_client

    if name.endswith("_total"):
        return prometheus_client.Counter(PREFIX + name, HELP[name], labels, registry=None)
    return prometheus_client.Gauge(
        PREFIX + name, HELP[name], labels, multiprocess_mode="mostrecent", registry=None
    )


class _Collector:
    """A Prometheus collector that reads the gauges from the workers' files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        families: dict[str, Any] = {}
        for name, labels, value in published(self._folder):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = families.setdefault(name, kind(PREFIX + name, HELP[name]))
            family.add_sample(PREFIX + name, dict(labels), value)
        yield from families.values()


def _remove(folder: Path, owner: int) -> None:
    # A forked worker inherits exit handlers, and must not remove its parent's folder.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)

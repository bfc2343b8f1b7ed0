"""Prometheus gauges on the engine's own /metrics.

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
"""A gauge's name in `HELP`, its labels and its value."""

PREFIX = "moe_autotune_"
HELP = {
    "table_info": "The digest of the installed table, for `moe-autotune show --digest`.",
    "buckets_tuned": "Token buckets that serve a config other than stock.",
    "ranks_differing": "Ranks that failed or were late, and so do not serve that table.",
    "tuned_step_ratio": "The share of steps that a tuned config has served.",
    "layer_gain_ratio": "Stock's MoE time over ours, as raced, weighted by the steps served.",
    "tuning_seconds": "Time that this start spent on tuning.",
}
_FOLDER = "_MOE_AUTOTUNE_METRICS"


@functools.cache
def collect_from_workers() -> None:
    """Add the workers' gauges to this process's /metrics. Call this before the workers start.

    It does nothing in any process of a server but the first.
    """
    if _FOLDER not in os.environ:
        from prometheus_client import REGISTRY

        folder = Path(tempfile.gettempdir(), f"moe-autotune-metrics-{uuid.uuid4().hex}")
        os.environ[_FOLDER] = str(folder)
        REGISTRY.register(_Collector(folder))
        atexit.register(_remove, folder, os.getpid())


def publish(samples: Sequence[Sample]) -> None:
    if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        for name, labels, value in samples:
            gauge = _gauge(name, tuple(labels))
            (gauge.labels(**labels) if labels else gauge).set(value)
    elif folder := os.environ.get(_FOLDER):
        path = Path(folder, f"{os.getpid()}.json")
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.with_suffix(".tmp").write_text(json.dumps(samples))
        path.with_suffix(".tmp").replace(path)


@functools.cache
def _gauge(name: str, labels: tuple[str, ...]) -> Any:
    # The import is late, because importing the library fixes whether it is in multiprocess mode.
    from prometheus_client import Gauge

    return Gauge(PREFIX + name, HELP[name], labels, multiprocess_mode="mostrecent", registry=None)


class _Collector:
    """A Prometheus collector that reads the gauges from the workers' files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily

        latest: dict[str, dict[str, Sample]] = {}
        for path in sorted(self._folder.glob("*.json")):
            with contextlib.suppress(OSError, ValueError):
                for name, labels, value in json.loads(path.read_bytes()):
                    latest.setdefault(name, {})[repr(labels)] = name, labels, value
        for name, samples in latest.items():
            family = GaugeMetricFamily(PREFIX + name, HELP[name])
            for _, labels, value in samples.values():
                family.add_sample(PREFIX + name, dict(labels), value)
            yield family


def _remove(folder: Path, owner: int) -> None:
    # A forked worker inherits exit handlers, and must not remove its parent's folder.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)

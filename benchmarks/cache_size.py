"""How long a large cache takes to load, and how quickly one past the size limit is refused.

Each figure is the median of three loads, each in a fresh process.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from moe_autotune.errors import CacheError
from moe_autotune.families import marlin
from moe_autotune.records import Environment, LayerShape, Measurement
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import MAX_BYTES, read_cache

ROWS = 100_000
_ROWS_PER_LAYER = 100


def write(path: Path, rows: int) -> None:
    environment = Environment("vllm", "0.35.0", "0123456789abcdef", "3.8.0", "NVIDIA H100")
    layers = range(1, rows // _ROWS_PER_LAYER + 1)
    shapes = (LayerShape(8, 2, 4096, 16 * layer, "bfloat16") for layer in layers)
    served = "power_law_1.2", marlin.of_size(16), "vllm_marlin_moe"
    records = (
        Measurement(environment, shape, True, tokens, *served, tokens / 7, time.time())
        for shape in shapes
        for tokens in range(1, _ROWS_PER_LAYER + 1)
    )
    path.write_bytes(Cache(records).to_bytes())


def load(path: Path) -> tuple[int, float, float]:
    """Rows, seconds and MiB: the file is read, its checksum checked and every row decoded."""
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    rows = len(read_cache(path).read(Measurement))
    seconds = time.perf_counter() - started
    return rows, seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    results = []
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        path = Path(folder, "cache.msgpack")
        for rows in (ROWS, 10 * ROWS):
            fresh.submit(write, path, rows).result()
            results.append(sorted(fresh.submit(load, path).result() for _ in range(3))[1])
            size = f"{path.stat().st_size >> 20} MiB on disk"
            print("{:,} rows: {:.2f} s, {:.0f} MiB of memory,".format(*results[-1]), size)
        with path.open("wb") as file:
            file.truncate(MAX_BYTES + 1)
        started = time.perf_counter()
        try:
            read_cache(path)
        except CacheError as error:
            print(f"{1000 * (time.perf_counter() - started):.1f} ms to say: {error}")
    (_, seconds, memory), (_, more_seconds, more_memory) = results
    met = seconds < 1 and more_seconds < 12 * seconds and more_memory < 12 * memory
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()

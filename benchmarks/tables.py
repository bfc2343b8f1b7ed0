"""Time and peak memory of `convert` and `compare`, on a table and on ten times its rows."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from moe_autotune.formats.documents import read_document
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.records import LatencyRow

ROWS = 8940
_REPEATS = 3


def synthetic_rows() -> list[LatencyRow]:
    rng, source = random.Random(0), ("VLLM", "1.0", "A device", "moe", "a_kernel", "float16")
    return [
        LatencyRow(*source, 1 + i % 30, 64 + i // 30, 1024, 2, 8, 1, 1, "balanced", rng.random())
        for i in range(ROWS)
    ]


def cost(*arguments: object) -> tuple[float, float]:
    """Seconds and MiB of the whole command, the best of a few runs."""
    runs = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        command = [sys.executable, "-m", "moe_autotune", *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed")
        runs.append((time.perf_counter() - started, usage.ru_maxrss / 1024))
    return min(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", type=Path, help=f"Default: {ROWS} synthetic rows.")
    path = parser.parse_args().table
    table = read_document(path) if path else LatencyTable(synthetic_rows())
    if not isinstance(table, LatencyTable):
        parser.error(f"{path} is no latency table")
    costs = {}
    with tempfile.TemporaryDirectory() as folder:
        text, parquet = Path(folder, "t.csv"), Path(folder, "t.parquet")
        for times in (1, 10):
            # Each copy is of other layers, so that no row repeats.
            rows = [
                row._replace(inter_size=row.inter_size + copy, latency=row.latency * (1 + copy))
                for copy in range(times)
                for row in table.rows
            ]
            text.write_bytes(csv_bytes(LatencyTable(rows)))
            for command in ("convert", "compare"):
                seconds, mib = costs[command, times] = cost(command, text, parquet)
                print(f"{command} {len(rows):6} rows: {seconds:.2f} s, {mib:.0f} MiB")
    for command in ("convert", "compare"):
        if any(b > 10 * a for a, b in zip(costs[command, 1], costs[command, 10], strict=True)):
            sys.exit(f"{command} grows faster than its rows")


if __name__ == "__main__":
    main()

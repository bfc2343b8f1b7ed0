"""Runs the production search against a recorded sweep. Needs no engine and no GPU.

The last line is JSON: `picks`, and the `compiled` configs and `timings` that the bench counted.
"""

import argparse
import json
import math
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # also runs from a bare checkout

from moe_autotune.errors import describe
from moe_autotune.formats.bundled import read_folder
from sweep import ReplayBench, read_sweep, replayer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--prior", type=Path, help="a flat folder of engine JSON files")
    parser.add_argument("--noise", type=float, default=0.02, help="sigma of the lognormal noise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=1, help="summarize this many seeds")
    arguments = parser.parse_args()
    if arguments.prior and not arguments.prior.is_dir():
        parser.error(f"--prior: {arguments.prior} is not a folder")
    if not 0 <= arguments.noise < math.inf or arguments.runs < 1:
        parser.error("--noise must be 0 or more, and --runs 1 or more")
    try:
        sweep = read_sweep(arguments.sweep)
    except (OSError, ValueError) as error:
        sys.exit(describe(error))

    started = time.perf_counter()
    replay = replayer(sweep, read_folder(arguments.prior) if arguments.prior else [])
    prior_s = time.perf_counter() - started
    benches = [
        ReplayBench(sweep, arguments.noise, arguments.seed + i) for i in range(arguments.runs)
    ]
    runs = [replay(bench) for bench in benches]
    search_s = (time.perf_counter() - started - prior_s) / len(runs)

    times = sweep.microseconds
    to_best = [
        statistics.geometric_mean(times[t][c] / min(times[t].values()) for t, c in picks.items())
        for picks in (sweep.stock, *runs)
    ]
    to_stock = max(
        times[t][c] / times[t][sweep.stock[t]] for picks in runs for t, c in picks.items()
    )
    print(
        f"of the sweep's best: picks {statistics.geometric_mean(to_best[1:]):.4f} "
        f"(worst run {max(to_best[1:]):.4f}), stock {to_best[0]:.4f}\n"
        f"worst pick: {to_stock:.4f} of stock\n"
        f"at most {max(len(b.compiled) for b in benches)} configs compiled and "
        f"{max(b.timings for b in benches)} timings\n"
        f"bookkeeping: {prior_s:.2f} s for the prior, {search_s:.2f} s for the search"
    )
    picks = {tokens: config.to_dict() for tokens, config in runs[-1].items()}
    last = benches[-1]
    print(json.dumps({"picks": picks, "compiled": len(last.compiled), "timings": last.timings}))


if __name__ == "__main__":
    main()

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
from moe_autotune.search.examples import read_folder
from sweep import COMPILE_S, Host, ReplayBench, read_sweep, replayer

MOST_TIMINGS = 600
"""A replay ends after this many, unless `--seconds` ends it or `--stalls` spoils some."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--prior", type=Path, help="a flat folder of engine JSON files")
    parser.add_argument("--noise", type=float, default=0.02, help="sigma of the lognormal noise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=1, help="summarize this many seeds")
    parser.add_argument(
        "--stalls",
        type=float,
        default=0.0,
        help="the probability that a timing is 2 to 10 times too long",
    )
    parser.add_argument(
        "--cores", type=int, help=f"compile on this many cores, for {COMPILE_S:.0f} s per config"
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop the search then")
    arguments = parser.parse_args()
    timings = math.inf if arguments.seconds < math.inf or arguments.stalls else MOST_TIMINGS
    host = Host(arguments.stalls, arguments.cores, arguments.seconds, timings)
    if not 0 <= host.stalls <= 1:
        parser.error("--stalls must be from 0 to 1")
    if not host.seconds > 0 or (host.cores is not None and host.cores < 1):
        parser.error("--seconds must be above 0, and --cores 1 or more")
    if host.seconds < math.inf and host.cores is None:
        parser.error("--seconds needs --cores, since it is compiling that takes the time")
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
    seeds = range(arguments.seed, arguments.seed + arguments.runs)
    benches = [ReplayBench(sweep, arguments.noise, seed, host) for seed in seeds]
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
    took = f" in {max(b.clock_s for b in benches):.0f} s" if host.seconds < math.inf else ""
    print(
        f"of the sweep's best: picks {statistics.geometric_mean(to_best[1:]):.4f} "
        f"(worst run {max(to_best[1:]):.4f}), stock {to_best[0]:.4f}\n"
        f"worst pick: {to_stock:.4f} of stock\n"
        f"at most {max(len(b.compiled) for b in benches)} configs compiled and "
        f"{max(b.timings for b in benches)} timings{took}\n"
        f"bookkeeping: {prior_s:.2f} s for the prior, {search_s:.2f} s for the search"
    )
    picks = {tokens: config.to_dict() for tokens, config in runs[-1].items()}
    last = benches[-1]
    print(json.dumps({"picks": picks, "compiled": len(last.compiled), "timings": last.timings}))


if __name__ == "__main__":
    main()

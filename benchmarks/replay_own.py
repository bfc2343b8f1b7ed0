"""Runs the search of our own kernels against a GPU's recorded timings. Needs no engine and no GPU.

The last line is JSON. `over_best` is the picks' time over that of the best that the file has, stock
included, as a geometric mean. `compiled` is the most configs that any layer's search compiled.
"""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # also runs from a bare checkout

from fit_own import fit
from moe_autotune.errors import describe
from moe_autotune.families.base import GEMMS
from moe_autotune.families.fitted import COEFFICIENTS
from moe_autotune.families.untuned import AS_IT_IS
from moe_autotune.records import Bucket
from moe_autotune.search.schedule import Search
from own_timings import Layer, ReplayBench, read_layers


def replay(layer: Layer, bench: ReplayBench, compilers: int) -> list[float]:
    """Returns, for each token count, the pick's time over the best's."""
    family, rows = layer.family, layer.rows
    # The search would spend its allowance on configs that the file cannot answer for.
    timed = {
        gemm: {config for row in rows.values() for config in row.times[gemm]} for gemm in GEMMS
    }
    family.spaces = {
        g: [config for config in family.spaces[g] if config in timed[g]] for g in GEMMS
    }
    stocks = {Bucket(tokens, tokens, 1 / len(rows)): AS_IT_IS for tokens in rows}
    search = Search(bench, [family], family.shape, stocks, {}, compilers=compilers)
    picks = dict.fromkeys(rows, AS_IT_IS) | {r.bucket.tokens: r.winner for r in search.finish()}
    return [
        bench.microseconds(tokens, pick) / min(rows[tokens].stock_us, rows[tokens].ours_us)
        for tokens, pick in picks.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--noise", type=float, default=0.01, help="sigma of the lognormal noise")
    parser.add_argument("--runs", type=int, default=3, help="the number of seeds")
    parser.add_argument("--cores", type=int, default=2, help="the number of compilers")
    parser.add_argument(
        "--leave-out", action="store_true", help="fit each layer's cost model to the other layers"
    )
    arguments = parser.parse_args()
    if not 0 <= arguments.noise < math.inf or min(arguments.runs, arguments.cores) < 1:
        parser.error("--noise must be 0 or more, and --runs and --cores 1 or more")
    try:
        layers = read_layers(arguments.file)
    except (OSError, ValueError) as error:
        sys.exit(describe(error))
    if arguments.leave_out and len(layers) < 2:
        parser.error("--leave-out needs a file with two layers or more")

    ratios, benches = [], []
    for name, layer in layers.items():
        if arguments.leave_out:
            others = (other for other in layers.values() if other is not layer)
            COEFFICIENTS[layer.family.name] = fit(others)
        own = [ReplayBench(layer, arguments.noise, seed) for seed in range(arguments.runs)]
        found = [ratio for bench in own for ratio in replay(layer, bench, arguments.cores)]
        print(f"{name}: {statistics.geometric_mean(found):.4f}, at worst {max(found):.4f}")
        ratios += found
        benches += own
    summary = {
        "over_best": round(statistics.geometric_mean(ratios), 4),
        "worst": round(max(ratios), 4),
        "compiled": max(len(bench.compiled) for bench in benches),
        "timings": max(bench.timings for bench in benches),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()

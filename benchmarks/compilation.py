"""Builds, with the real compiler, every kernel that the search asks for on a sweep's shape.

usage: compilation.py SWEEP [--prior DIR]. Needs vLLM and no GPU. Timings come from the sweep, so
the search takes its real course. It runs in a daemonic process, as it does in a vLLM worker, first
on one core and then on two, each time with an empty Triton cache.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import offline
from moe_autotune.deadline import Deadline
from moe_autotune.policy.buckets import token_range
from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import HEATS, State
from moe_autotune.search.examples import read_folder
from sweep import ReplayBench, Sweep, prior_of, read_sweep, search

if TYPE_CHECKING:
    from moe_autotune.measure.live import LiveBench

MAX_KERNELS, MIN_SPEEDUP = 300, 1.6
_MAX_TOKENS = 8192


class CompilingBench(ReplayBench):
    """Compiles as the live bench does. A pair takes the mean of its two configs' recorded times."""

    def __init__(self, sweep: Sweep, live: "LiveBench") -> None:
        super().__init__(sweep, noise=0.02, seed=0)
        self._live = live

    def prepare(self, bucket: Bucket, candidate: Candidate) -> bool:
        recorded = all(ReplayBench.prepare(self, bucket, half) for half in _halves(candidate))
        return recorded and self._live.prepare(bucket, candidate)

    def state(self, bucket: Bucket, candidate: Candidate) -> State:
        return self._live.state(bucket, candidate)

    def wait(self) -> None:
        self._live.wait()

    def sample(self, bucket: Bucket, candidate: Candidate, routing: int = HEATS) -> float | None:
        return sum(ReplayBench.sample(self, bucket, h) or 0 for h in _halves(candidate)) / 2


def _halves(candidate: Candidate) -> list[Candidate]:
    return [Candidate(candidate.family, c, c) for c in (candidate.up, candidate.down)]


def build(sweep: Sweep, prior_folder: Path | None, cores: int, report: Connection) -> None:
    offline.begin()
    import torch
    import triton

    from lone_layers.in_vllm import standalone_adapter
    from moe_autotune.measure.live import LiveBench
    from moe_autotune.measure.pool import CompilerPool
    from moe_autotune.measure.resources import compiler_count
    from moe_autotune.measure.runner import Runner
    from moe_autotune.warmup.install import request_variants, wait_until_built

    offline.aim_at(90)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    group = standalone_adapter(sweep.shape, torch.device("meta"), _MAX_TOKENS)
    examples = read_folder(prior_folder) if prior_folder else []
    prior = prior_of(sweep, group.family, examples)
    # The sweep's stock, because vLLM itself may bundle the winners for this shape.
    stocks = {
        Bucket(tokens, tokens, 1 / len(sweep.stock)): Candidate(group.family.name, c, c)
        for tokens, c in sweep.stock.items()
    }
    parent_hits: list[bool] = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: parent_hits.append(cache_hit)

    started, never = time.perf_counter(), Deadline.after(3600)
    pool = CompilerPool(compiler_count(1))
    runner = Runner(group, pool, None, lambda records: None)
    bench = CompilingBench(sweep, LiveBench(runner, never))
    winners = {r.bucket.tokens: r.winner for r in search(bench, group.family, prior, stocks)}
    for_the_race = len(pool.builds)
    assert for_the_race >= len(bench.compiled) > len(stocks), "the search did not take its course"
    served = [(winners[t], range(low, high + 1)) for t in winners for low, high in [token_range(t)]]
    served += [(group.stock(t), range(t, t + 1)) for t in range(1, _MAX_TOKENS + 1, 7)]
    reached = [(c, request_variants(runner, c, counts, never) or {}) for c, counts in served]
    for candidate, counts in reached:
        for variants, tokens in counts.items():
            assert wait_until_built(runner, candidate, tokens, never)
            runner.builder.load(variants)
    seconds = time.perf_counter() - started
    pool.close()
    report.send(
        {
            "cores": cores,
            "seconds": round(seconds, 1),
            "kernels": sum(build.compiled for build in pool.builds.values()),
            "configs": len(bench.compiled),
            "for_the_race": for_the_race,
            "loaded_by_parent": len(parent_hits),
            "compiled_by_parent": parent_hits.count(False),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--prior", type=Path, help="a flat folder of engine JSON files")
    arguments = parser.parse_args()
    sweep, context, rows = read_sweep(arguments.sweep), multiprocessing.get_context("spawn"), []
    for cores in (1, 2):
        with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
            receiver, sender = context.Pipe(duplex=False)
            task = (sweep, arguments.prior, cores, sender)
            process = context.Process(target=build, args=task, daemon=True)
            process.start()
            sender.close()
            rows.append(receiver.recv())
            process.join()
        print(json.dumps(rows[-1]), flush=True)
    one, two = (row["seconds"] / row["kernels"] for row in rows)
    print(f"two cores are {one / two:.2f}x as fast as one, per kernel")
    within = all(row["kernels"] <= MAX_KERNELS and not row["compiled_by_parent"] for row in rows)
    sys.exit(0 if within and one / two >= MIN_SPEEDUP else "a target was missed")


if __name__ == "__main__":
    main()

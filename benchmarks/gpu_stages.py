"""The stages of `gpu.py`. Each leaves a file, and is passed over once that file is complete."""

import contextlib
import dataclasses
import gc
import inspect
import itertools
import json
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import gpu_references
from moe_autotune.deadline import Deadline
from moe_autotune.families import triton, triton_knobs
from moe_autotune.hosting.group import LayerGroup
from moe_autotune.measure.inputs import Inputs
from moe_autotune.measure.live import LiveBench
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.resources import compiler_count
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Bucket, Candidate, Config, Decision
from moe_autotune.settings import Settings
from moe_autotune.store.file import read_cache
from moe_autotune.store.journal import Journal
from moe_autotune.warmup.install import wait_until_built
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.steps import warm_up
from moe_autotune.workload.routing import RACE_ROUTING
from moe_autotune_vllm import symbols
from sweep import read_sweep

STOCK_TUNER_SPACE: dict[str, tuple[int, ...]] = {
    triton_knobs.BLOCK_M: (16, 32, 64, 128, 256),
    triton_knobs.BLOCK_N: (32, 64, 128, 256),
    triton_knobs.BLOCK_K: (64, 128, 256),
    triton_knobs.GROUP_M: (1, 16, 32, 64),
    triton_knobs.WARPS: (4, 8),
    triton_knobs.STAGES: (2, 3, 4, 5),
}
_REHEARSAL_STRIDE = 211
_MAX_KEPT_MIB = 64
_FINALISTS, _FINAL_ROUNDS = 8, 9
_COMPARISON_S = 120


def smoke(adapter: LayerGroup, tokens: Sequence[int], budget_s: float, folder: Path) -> str | None:
    """What went wrong, if anything."""
    _profile_run(adapter)
    before = _free_mib(adapter)
    tune(adapter, tokens, budget_s, folder / "cache.msgpack")
    after = _free_mib(adapter)
    if before is None or after is None:
        print("free device memory: not measured, as there is no driver")
    else:
        print(f"free device memory: {before} MiB before, {after} MiB after")
        if before - after > _MAX_KEPT_MIB:
            return f"tuning kept {before - after} MiB of device memory"
    return None if read_cache(folder / "cache.msgpack").read(Decision) else "nothing was decided"


def advance(
    adapter: LayerGroup, tokens: Sequence[int], budget_s: float, stem: Path, piece: Deadline
) -> bool:
    """Go on with one shape until the piece ends. True once it is complete."""
    cache, sweep, picks, result = (
        stem.with_suffix(suffix) for suffix in (".msgpack", ".jsonl", ".picks.json", ".json")
    )
    _profile_run(adapter)
    if not picks.exists():
        if piece.left_s < budget_s:
            return False
        cache.unlink(missing_ok=True)  # what an interrupted run left would be a head start
        tune(adapter, tokens, budget_s, cache)
        installed = adapter.layers[0].slot.winners
        chosen = {t: dataclasses.asdict(installed.get(t) or adapter.stock(t)) for t in tokens}
        picks.write_text(json.dumps(chosen, default=Config.to_dict, indent=1))
    ours = {
        int(t): Candidate(c["family"], Config(c["up"]), Config(c["down"]))
        for t, c in json.loads(picks.read_text()).items()
    }
    if list(ours) != list(tokens):
        raise SystemExit(f"{picks} is for other token counts; choose another --out")
    if not result.exists():
        for count in tokens:
            with _bench(adapter, cache, piece) as (runner, bench):
                if not _brute_force(runner, bench, count, sweep, piece):
                    return False
        if piece.left_s < _COMPARISON_S and not adapter.environment.interpreted:
            return False
        with _bench(adapter, cache, Deadline.after(_COMPARISON_S)) as (runner, bench):
            rows = _compare(runner, bench, ours, sweep)
        report = gpu_references.add_references(adapter, rows)
        result.write_text(json.dumps(report, indent=1))
    gpu_references.print_report(stem.name, json.loads(result.read_text()))
    return True


def tune(adapter: LayerGroup, tokens: Sequence[int], budget_s: float, cache: Path) -> None:
    """A first start: the production warmup, with an empty Triton cache."""
    configs = Path(inspect.getfile(symbols.stock_config)).parent / "configs"
    server = Server(config_folders=[configs], token_counts=tokens)
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty),
    ):
        warm_up(lambda: [adapter], server, Settings(cache, budget_s), Ranks())


def _brute_force(
    runner: Runner, bench: LiveBench, tokens: int, path: Path, piece: Deadline
) -> bool:
    """One timing of every config, appended to the sweep. One that cannot run gets null."""
    adapter, bucket = runner.adapter, Bucket(tokens, tokens)
    assert isinstance(adapter.family, triton.TritonFamily)
    stock = adapter.stock(tokens)
    grid = itertools.product(*STOCK_TUNER_SPACE.values())
    adapted = (
        adapter.family.adapt(Config(dict(zip(STOCK_TUNER_SPACE, v, strict=True)))) for v in grid
    )
    space = [config for config in dict.fromkeys(adapted) if config]
    space = [c for c, over in zip(space, adapter.family.overflows(space), strict=True) if not over]
    space = space[:: _REHEARSAL_STRIDE if adapter.environment.interpreted else 1]
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    done = {Config(row["config"]) for row in rows if row["num_tokens"] == tokens}
    todo = [
        Candidate(triton.NAME, c, c) for c in dict.fromkeys([stock.up, *space]) if c not in done
    ]
    for candidate in todo:
        bench.prepare(bucket, candidate)
    with path.open("a", buffering=1) as file:
        for candidate in todo:
            ready = wait_until_built(runner, candidate, tokens, piece)
            if piece.passed:
                return False
            latency_ms = bench.sample(bucket, candidate) if ready else None
            bench.forget(candidate)
            print(json.dumps(_sweep_row(runner, tokens, candidate, latency_ms)), file=file)
    return True


def _sweep_row(
    runner: Runner, tokens: int, candidate: Candidate, latency_ms: float | None
) -> dict[str, Any]:
    adapter, shape = runner.adapter, runner.adapter.shape
    return {
        "num_tokens": tokens,
        "num_experts": shape.num_experts,
        "shard_intermediate_size": shape.up_columns,
        "hidden_size": shape.hidden_size,
        "topk": shape.topk,
        "dtype": "fp8_w8a8" if shape.quantization else None,
        "quant_block": shape.quant_block,
        "kernel_time": latency_ms and round(latency_ms * 1000, 2),
        "config": candidate.up.to_dict(),
        "stock": runner.is_stock(candidate, tokens),
        "device": adapter.environment.device,
        "limits": dataclasses.asdict(adapter.limits),
    }


def _compare(
    runner: Runner, bench: LiveBench, ours: dict[int, Candidate], path: Path
) -> list[dict[str, Any]]:
    """Times all three again, interleaved: the least of many single timings is partly luck."""
    recorded, adapter = read_sweep(path).microseconds, runner.adapter
    rounds = 1 if adapter.environment.interpreted else _FINAL_ROUNDS
    fields = {}
    for tokens, pick in ours.items():
        best = sorted(recorded[tokens], key=recorded[tokens].__getitem__)[:_FINALISTS]
        fields[tokens] = [
            adapter.stock(tokens),
            pick,
            *(Candidate(triton.NAME, c, c) for c in best),
        ]
        for candidate in fields[tokens]:
            bench.prepare(Bucket(tokens, tokens), candidate)
    rows = []
    for tokens, (stock, pick, *finalists) in fields.items():
        samples: dict[Candidate, list[float]] = {candidate: [] for candidate in fields[tokens]}
        for _, candidate in itertools.product(range(rounds), samples):
            wait_until_built(runner, candidate, tokens, Deadline.after(_COMPARISON_S))
            latency_ms = bench.sample(Bucket(tokens, tokens), candidate)
            if latency_ms is None:
                raise SystemExit(
                    f"{triton_knobs.label(candidate)} no longer runs at {tokens} tokens"
                )
            samples[candidate].append(latency_ms)
        ms = {candidate: statistics.median(values) for candidate, values in samples.items()}
        brute = min(finalists, key=ms.__getitem__)
        rows.append(
            {
                "tokens": tokens,
                "calls": bench.calls(Bucket(tokens, tokens)),
                "stock_ms": ms[stock],
                "ours_ms": ms[pick],
                "brute_force_ms": ms[brute],
                "ours": triton_knobs.label(pick),
                "brute_force": triton_knobs.label(brute),
            }
        )
    return rows


@contextlib.contextmanager
def _bench(adapter: LayerGroup, cache: Path, end: Deadline) -> Iterator[tuple[Runner, LiveBench]]:
    """With the crash journal, so that a config which kills one piece does not kill the next."""
    journal = Journal(cache, adapter.environment, adapter.shape)
    with contextlib.closing(CompilerPool(compiler_count(1))) as pool, torch.inference_mode():
        runner = Runner(adapter, pool, journal, lambda records: None, journal.suspects(0).barred)
        bench = LiveBench(runner, end)
        yield runner, bench
        bench.release()
        runner.close(serving=())


def _profile_run(adapter: LayerGroup) -> None:
    """As the engine does before we tune: it sizes the workspace and loads the other ops."""
    inputs, tokens = Inputs(adapter), adapter.max_tokens
    with torch.inference_mode():
        hidden = inputs.hidden(tokens)
        routing = inputs.routing(hidden, RACE_ROUTING, tokens)
        adapter.run(adapter.stock(tokens), 0, hidden, routing.weights, routing.ids)


def _free_mib(adapter: LayerGroup) -> int | None:
    if adapter.device.type != "cuda":
        return None
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] >> 20

"""Replays NVIDIA's tables of MoE latencies through the rule by which a server chooses its backend.

Each table times a layer on one backend. A layer's default is the backend in an engine's newest
table, and its rivals are the other backends that any table has for the same layer and GPU.
"""

import argparse
import importlib
import json
import math
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet

from moe_autotune.backends.rule import Steps, choose, latency_ms
from moe_autotune.backends.swaps import why_other_arithmetic
from moe_autotune.engine.description import known_engines
from moe_autotune.records import DEFAULT_BACKEND, BackendCurve, Environment, LayerShape

INSTALLED = "lib/*/site-packages/aiconfigurator_core/systems/data"
GPUS = {"h100_sxm": 90, "b200_sxm": 100}
"""The systems to replay, each with its compute capability."""
_BACKENDS = {
    "nongated|situ": "",
    "marlin": "marlin",
    "deepgemm": "deep_gemm",
    "cutlass": "flashinfer_cutlass",
    "flashinfer_trtllm|min_latency": "flashinfer_trtllm",
    "triton|vllm_fused_moe": "triton",
}
"""The backend, by the first pattern that a `kernel_source` matches. Other rows are left out.

FlashInfer wraps TensorRT-LLM's kernels, so that engine's rows stand in for FlashInfer's. The first
pattern marks layers with another activation function, which their sizes do not tell apart.
"""
_DECODE = {1: 5, 3: 5, 7: 10, 12: 15, 24: 25, 40: 20, 72: 12, 120: 6, 200: 2}
_PREFILL = {600: 20, 1300: 30, 2500: 25, 5000: 15, 8192: 10}
_PREFILL_SHARES = {"decode-heavy": 0.002, "mixed": 0.05, "prefill-heavy": 0.6}
"""The share of prefill steps. `_DECODE` and `_PREFILL` spread the steps over token counts."""
_LOSS = 1.02

Times = Mapping[str, Mapping[int, float]]
"""Milliseconds, by routing distribution and token count."""


class Table(NamedTuple):
    """One engine version's rows for one GPU."""

    engine: str
    layers: Mapping[LayerShape, Mapping[str, Times]]


class Case(NamedTuple):
    """The outcome for one layer, engine and kind of traffic, as ratios of time."""

    over_best: float
    over_default: float


def read_tables(system: Path) -> list[Table]:
    """Returns the tables, with each engine's newest first."""
    files = system.glob("moe/*/*/moe_perf.parquet")
    newest_first = sorted(files, key=lambda f: [-int(n) for n in re.findall(r"\d+", f.parent.name)])
    return [Table(file.parents[1].name, _read_layers(file)) for file in newest_first]


def _read_layers(file: Path) -> dict[LayerShape, dict[str, dict[str, dict[int, float]]]]:
    layers: dict[LayerShape, dict[str, dict[str, dict[int, float]]]] = defaultdict(dict)
    for row in pyarrow.parquet.read_table(file).to_pylist():
        names = (name for part, name in _BACKENDS.items() if re.search(part, row["kernel_source"]))
        if backend := next(names, ""):
            shape = LayerShape(
                **{
                    size: row[size] for size in ("num_experts", "topk", "hidden_size", "inter_size")
                },
                dtype="bfloat16",
                quantization=row["moe_dtype"].replace("bfloat16", ""),
                tp_size=row["moe_tp_size"],
                ep_size=row["moe_ep_size"],
            )
            times = layers[shape].setdefault(backend, defaultdict(dict))
            times[row["distribution"]][row["num_tokens"]] = row["latency"]
    return layers


def races(tables: list[Table], engine: str) -> Iterator[tuple[LayerShape, dict[str, Times]]]:
    """Yields each layer that has rivals, with the default backend's times first."""
    own_first = sorted(tables, key=lambda table: table.engine != engine)
    for shape in own_first[0].layers:
        backends: dict[str, Times] = {}
        for table in own_first:
            for backend, times in table.layers.get(shape, {}).items():
                backends.setdefault(backend, times)
        if len(backends) > 1:
            yield shape, backends


def traffic(prefill_share: float) -> Steps:
    decode = {tokens: steps * (1 - prefill_share) for tokens, steps in _DECODE.items()}
    return decode | {tokens: steps * prefill_share for tokens, steps in _PREFILL.items()}


def replay(
    engine: str,
    capability: int,
    shape: LayerShape,
    backends: Mapping[str, Times],
    options: argparse.Namespace,
    rng: random.Random,
) -> dict[str, Case]:
    """Returns a case for each kind of traffic, or none if the tables leave nothing to choose."""
    routings = options.choose_on, options.score_on
    counts = sorted(
        set.intersection(*({*t.get(r, ())} for t in backends.values() for r in routings))
    )
    if not counts or counts[0] > 1 or counts[-1] < max(_PREFILL):
        return {}

    kernels = importlib.import_module(f"moe_autotune_{engine}.alike").KERNELS

    def curves(routing: str, noise: float) -> list[BackendCurve]:
        race = Environment(engine, "", "", "", ""), shape, "", ""
        return [
            BackendCurve(
                *race,
                backend=name if place else DEFAULT_BACKEND,
                at=0,
                kernel=kernels.get(name, [name])[0],
                tokens=tuple(counts),
                nanoseconds=tuple(
                    math.ceil(1e6 * times[routing][t] * rng.lognormvariate(0, noise))
                    for t in counts
                ),
                capability=capability,
                # The tables give no memory, so every backend is taken to need the same.
                memory_tokens=(1, counts[-1]),
                memory_kib=(0, 0),
            )
            for place, (name, times) in enumerate(backends.items())
        ]

    why_never, true = known_engines()[engine].why_never, curves(options.score_on, 0)
    default, *rivals = true
    permitted = [
        r for r in rivals if not (why_other_arithmetic(default, r) or why_never(default, r))
    ]
    cases = {}
    for name, share in _PREFILL_SHARES.items() if permitted else ():
        steps = traffic(share)
        chosen = choose(curves(options.choose_on, options.noise), steps, why_never).chosen.curve
        total = {c.backend: sum(n * latency_ms(c, t) for t, n in steps.items()) for c in true}
        best = min(total[curve.backend] for curve in (default, *permitted))
        cases[name] = Case(
            *(total[chosen.backend] / other for other in (best, total[DEFAULT_BACKEND]))
        )
    return cases


def summarize(cases: list[Case]) -> dict[str, float]:
    return {
        "cases": len(cases),
        "over_best": round(statistics.geometric_mean(case.over_best for case in cases), 4),
        "slower_than_default": round(statistics.fmean(c.over_default > _LOSS for c in cases), 4),
        "gain": round(1 / statistics.geometric_mean(case.over_default for case in cases), 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    installed = (Path(__file__).resolve().parents[1] / ".venv-aiconfigurator").glob(INSTALLED)
    parser.add_argument("data", nargs="?", type=Path, default=next(installed, None))
    parser.add_argument("--choose-on", default="power_law_1.01")
    parser.add_argument("--score-on", default="power_law_1.2")
    parser.add_argument("--noise", type=float, default=0.02)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.data is None:
        parser.error("NVIDIA's tables are not installed; run `make .venv-aiconfigurator`")
    rng, groups = random.Random(options.seed), defaultdict(list)
    for gpu, capability in GPUS.items():
        tables = read_tables(options.data / gpu)
        for engine in known_engines():
            for shape, backends in races(tables, engine):
                for name, case in replay(engine, capability, shape, backends, options, rng).items():
                    groups[gpu, engine, name].append(case)
    if not groups:
        parser.error("the tables have no layer on two backends with those distributions")
    print("The timings are NVIDIA's.")
    for group, cases in groups.items():
        print(*group, *(f"{name} {value}" for name, value in summarize(cases).items()), sep=", ")
    print(json.dumps(summarize([case for cases in groups.values() for case in cases])))


if __name__ == "__main__":
    main()

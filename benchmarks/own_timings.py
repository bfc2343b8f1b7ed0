"""A GPU's timings of our own kernels' configs, as a bench on which the search can be replayed.

A file has a JSON object on each line, for one layer at one token count (docs/benchmarks.md).
"""

import json
import math
import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.families.base import DOWN, GEMMS, H100, UP
from moe_autotune.families.decode import DecodeFamily
from moe_autotune.families.grouped import GroupedFamily
from moe_autotune.families.split import SplitFamily
from moe_autotune.families.untuned import AS_IT_IS
from moe_autotune.records import Bucket, Candidate, Config, LayerShape
from moe_autotune.search.bench import HEATS, State


@dataclass(frozen=True)
class Row:
    """One layer at one token count. Times are in microseconds."""

    times: Mapping[str, Mapping[Config, float]]
    """For each GEMM, the time of each config by itself."""
    stock_us: float
    ours_us: float
    """The whole layer, with the best pair of configs."""


@dataclass(frozen=True)
class Layer:
    """One layer's rows by token count, with the family whose configs they have."""

    family: SplitFamily
    rows: dict[int, Row]

    def best_sum(self, tokens: int) -> float:
        ups, downs = (self.rows[tokens].times[gemm] for gemm in GEMMS)
        shared = self.family.shared_knobs
        return min(ups[u] + downs[d] for u in ups for d in downs if shared(u) == shared(d))


def read_layers(path: Path) -> dict[str, Layer]:
    """Raises ValueError, naming the line."""
    rows: dict[str, dict[int, Row]] = defaultdict(dict)
    families: dict[str, SplitFamily] = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            times = {g: {Config(knobs): float(us) for us, knobs in row[g]} for g in GEMMS}
            whole = row["layer_us"]["power"]
            rows[row["layer"]][int(row["tokens"])] = Row(times, whole["stock"], whole["ours"])
            kind = GroupedFamily if "BM" in row[UP][0][1] else DecodeFamily
            families[row["layer"]] = kind(_shape_of(row), H100)
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(f"{path}:{number}: not a row of timings ({error!r})") from None
    if not rows:
        raise ValueError(f"{path} has no timings")
    return {name: Layer(families[name], dict(sorted(rows[name].items()))) for name in rows}


def _shape_of(row: dict[str, Any]) -> LayerShape:
    is_fp8, shared = row["weights"] == "fp8_block", int("shared" in row["layer"])
    return LayerShape(
        *(row["num_experts"] - shared, row["topk"] - shared, row["hidden_size"], row["inter_size"]),
        dtype="bfloat16",
        quantization="fp8_block" if is_fp8 else "",
        quant_block=128 * is_fp8,
        tp_size=row["tp"],
        ep_size=row["ep"],
        fused_shared=shared,
    )


class ReplayBench:
    """Counts what the search spends. A pair with a config that was not timed cannot be tried."""

    def __init__(self, layer: Layer, noise: float, seed: int) -> None:
        self.compiled: set[Config] = set()
        self.timings = 0
        self._layer, self._noise, self._random = layer, noise, random.Random(seed)
        self._best_sums = {tokens: layer.best_sum(tokens) for tokens in layer.rows}

    def microseconds(self, tokens: int, candidate: Candidate) -> float:
        """Returns the best pair's layer, made longer in the ratio of the two GEMMs' times."""
        row = self._layer.rows[tokens]
        if candidate == AS_IT_IS:
            return row.stock_us
        both = row.times[UP][candidate.up] + row.times[DOWN][candidate.down]
        return row.ours_us * both / self._best_sums[tokens]

    def prepare(self, bucket: Bucket, candidate: Candidate) -> bool:
        is_known = self.state(bucket, candidate) is State.READY
        if is_known and candidate != AS_IT_IS:
            self.compiled |= {candidate.up, candidate.down}
        return is_known

    def state(self, bucket: Bucket, candidate: Candidate) -> State:
        times = self._layer.rows[bucket.tokens].times
        is_timed = candidate.up in times[UP] and candidate.down in times[DOWN]
        return State.READY if is_timed or candidate == AS_IT_IS else State.REJECTED

    def wait(self) -> None:
        raise ValueError("nothing is compiling, so a live search would be stuck")

    def sample(self, bucket: Bucket, candidate: Candidate, routing: int = HEATS) -> float:
        self.timings += 1
        error = self._random.lognormvariate(0, self._noise)
        return error * self.microseconds(bucket.tokens, candidate) / 1000

    def check(self, bucket: Bucket, candidate: Candidate) -> bool:
        return True  # The files record no outputs.

    def time_left_s(self) -> float:
        return math.inf

"""The config space of our decode kernel. `kernels/decode.py` says what the knobs mean."""

import itertools
import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from moe_autotune.families.base import DOWN, UP
from moe_autotune.families.own_names import DECODE, MOST_DECODE_TOKENS
from moe_autotune.families.split import WARPS, SplitFamily, numbers
from moe_autotune.records import Candidate, Config

_DEPTH_PER_WARP = 256
"""A warp has 32 threads, each of which reads 8 weights of a row at a step."""
_WARP_COUNTS = (1, 2, 4, 8)
_MOST_UNROLLED_ROWS = 32
_MOST_LOADS = 64
"""With more loads of 16-bit weights unrolled, a thread spills its registers."""
_WARPS_PER_PROCESSOR = 64
_LARGE_EXPERT_BYTES = 150e6
_TILE = {
    "BN": tuple(1 << power for power in range(9)),
    "BK": tuple(1 << power for power in range(6, 12)),
    "ORDER": (0, 1),
    WARPS: _WARP_COUNTS,
}


class DecodeFamily(SplitFamily):
    """In the configs that are searched, each thread has exactly one lane of weights."""

    name, counts, most_configs = DECODE, range(1, MOST_DECODE_TOKENS + 1), 24
    values = MappingProxyType(
        {
            UP: {**_TILE, "UNROLL": range(1, _MOST_UNROLLED_ROWS + 1)},
            DOWN: {**_TILE, "SLOTS": (1, 2, 4, 8, 16)},
        }
    )

    def features(self, gemm: str, config: Config, tokens: int) -> list[float]:
        shape, knobs = self.shape, numbers(config)
        rows, tile, warps, topk = knobs["BN"], knobs["BK"], knobs[WARPS], self._topk
        outputs, depth = self._sizes(gemm)
        steps: float = math.ceil(depth / tile)
        waste, programs = steps * tile / depth, tokens * outputs / rows
        if gemm == UP:
            unrolled = min(knobs["UNROLL"], steps)
            programs *= topk / shape.ep_size
            waits: float = math.ceil(steps / unrolled)
            own = [float(unrolled == 1 < steps), float(unrolled == steps)]
        else:
            slots, unrolled = knobs["SLOTS"], 2 if steps > 8 else steps
            waste *= math.ceil(topk / slots) * slots / topk
            # One slot at a time, the kernel skips the experts of other ranks.
            passes = math.ceil(topk / slots) / (shape.ep_size if slots == 1 else 1)
            waits, steps = passes * math.ceil(steps / unrolled), passes * steps
            own = [float(slots == 1), (slots > 1) * math.log(shape.ep_size)]
        filled = programs * warps / (self.limits.processors * _WARPS_PER_PROCESSOR)
        idle, brief = max(0.0, -math.log2(filled)), 1 / (1 + filled)
        loads = math.log2(rows * unrolled * (2 if gemm == UP else 1))
        terms = [
            *(1 / rows, rows / 8, (rows / 8) ** 2, math.log2(warps), float(warps == 8)),
            *(math.log(waste), 1 / steps, math.log2(warps) / steps, 1 / (steps * rows)),
            *(idle, idle**2 / 4, brief, brief * math.log2(waits), loads, max(0.0, loads - 3), *own),
        ]
        # An expert that is larger than L2 is read again for each token that shares it.
        rereads = knobs["ORDER"] * math.log(max(1.0, shape.rows_per_expert(tokens)))
        size = min(1.0, shape.expert_bytes / _LARGE_EXPERT_BYTES)
        return [*terms, *(term * self._is_fp8 for term in terms), rereads * size]

    def _point(self, knobs: dict[str, int]) -> list[float]:
        inner = knobs["SLOTS"] if "SLOTS" in knobs else math.sqrt(knobs["UNROLL"])
        return [*map(math.log2, (knobs["BN"], knobs[WARPS], inner)), 0.15 * knobs["ORDER"]]

    def widest(self) -> list[Candidate]:
        slots = min(16, _power_of_two_above(self._topk))

        def config(gemm: str, order: int, own: dict[str, int]) -> Config:
            outputs, depth = self._sizes(gemm)
            rows, tile = math.gcd(outputs, 256), min(max(_power_of_two_above(depth), 64), 1024)
            # Triton takes no tensor of over a million elements.
            tile = min(tile, (1 << 20) // (rows * own.get("SLOTS", 1)))
            return Config({"BN": rows, "BK": tile, "ORDER": order, WARPS: 8, **own})

        return [
            Candidate(DECODE, config(UP, o, {"UNROLL": 1}), config(DOWN, o, {"SLOTS": slots}))
            for o in (0, 1)
        ]

    @property
    def _topk(self) -> int:
        return self.shape.topk + self.shape.fused_shared

    def _grid(self, gemm: str) -> Iterator[dict[str, int]]:
        widest = max(_power_of_two_above(self._sizes(gemm)[1]), 64)
        for warps, order in itertools.product(_WARP_COUNTS, (0, 1)):
            launch, depth = {WARPS: warps, "ORDER": order}, warps * _DEPTH_PER_WARP
            if gemm == UP and (depth <= widest or warps == 1):
                steps = math.ceil(self.shape.hidden_size / depth)
                for rows in (1, 2, 4, 8):
                    most = steps if rows * steps <= _MOST_UNROLLED_ROWS else 4
                    for unroll in (1, min(2, steps), most):
                        yield {"BN": rows, "BK": depth, "UNROLL": unroll, **launch}
            elif gemm == DOWN:
                for slots in {1, 4, min(16, _power_of_two_above(self._topk))}:
                    fits = depth // slots <= widest and slots < 2 * self._topk
                    for rows in (2, 4, 8, 16) if fits or warps == slots == 1 else ():
                        steps = math.ceil(self.shape.sharded_intermediate / (depth // slots))
                        loads = rows * (2 if steps > 8 else steps)
                        if loads * self.shape.weight_bytes <= 2 * _MOST_LOADS:
                            yield {"BN": rows, "BK": depth // slots, "SLOTS": slots, **launch}

    def _fits(self, gemm: str, knobs: Mapping[str, int]) -> bool:
        return self._sizes(gemm)[0] % knobs["BN"] == 0


def _power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()

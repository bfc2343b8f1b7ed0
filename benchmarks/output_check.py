"""How often the output check bars a correct fp8 config, and how often it catches a faulty one.

usage: output_check.py [--checks 200] [--tokens 512] [--seed 0]. Needs an engine's environment and
no GPU. It downloads a trained model of 2.6 GB, unless Hugging Face's cache has it.
"""

import argparse
import functools
import json
import random
import sys
from collections import Counter
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from fp8_faults import FAULTS, SMALL_TILE, Call, Tile
from fp8_layer import BLOCK, Arithmetic, Fp8Layer
from moe_autotune.measure.check import Match, compare_outputs, row_errors
from moe_autotune.quantization import scheme_of

MODEL, LAYERS, TOPK = "ibm-granite/granite-3.1-1b-a400m-instruct", 24, 8
_ELEMENT_LIMITS = (0.08, 0.10, 0.12, 0.16)
"""The limits on a row's largest element that are compared. The limit on its norm is the check's."""
_TILES = (SMALL_TILE, Tile("down", 64, 128), Tile("up", 16, 32), Tile("up", 64, 128))
_TILES_PER_CHECK = 5
_WHOLE_DEPTH = 1 << 20


class Pair(NamedTuple):
    """Two correct configs for one kind of scales."""

    blocks: bool
    ours: Arithmetic
    stock: Arithmetic


# Tiles of under 64 rows do not use `wgmma`. Where there are blocks, a tile's depth ends each sum.
_PAIRS = (
    Pair(False, Arithmetic(), Arithmetic(_WHOLE_DEPTH)),
    Pair(True, Arithmetic(), Arithmetic(BLOCK)),
    Pair(True, Arithmetic(BLOCK // 2), Arithmetic(BLOCK)),
)


@functools.lru_cache(maxsize=3)
def trained_layer(number: int, blocks: bool) -> Fp8Layer:
    with safe_open(_checkpoint(), "pt") as file:
        up, down = (
            file.get_tensor(f"model.layers.{number}.block_sparse_moe.{name}_linear.weight")
            for name in ("input", "output")
        )
    return Fp8Layer(up, down, TOPK, blocks=blocks)


@functools.cache
def _checkpoint() -> str:
    return hf_hub_download(MODEL, "model.safetensors")


def both_outputs(number: int, pair: Pair, tokens: int, seed: int) -> tuple[Call, torch.Tensor]:
    layer = trained_layer(number % LAYERS, pair.blocks)
    batch = layer.batch(tokens, seed)
    return Call(layer, batch, pair.ours, seed), layer.parts(batch, pair.stock).sum(1)


def differs(ours: torch.Tensor, stock: torch.Tensor) -> bool:
    return compare_outputs(ours, stock, "fp8") is Match.DIFFERENT


def limits_exceeded(ours: torch.Tensor, stock: torch.Tensor) -> list[float]:
    """Returns the limits on an element under which the check would find a difference."""
    norm, element = (float(errors.max()) for errors in row_errors(ours, stock))
    too_far = norm > scheme_of("fp8").relative
    return [limit for limit in _ELEMENT_LIMITS if too_far or element > limit]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, barred, rejected = random.Random(options.seed), 0, 0
    missed = Counter({fault.__name__: 0 for fault in FAULTS})
    differing, caught = Counter[float](), {tile: Counter[float]() for tile in _TILES}
    for check in range(options.checks):
        number, pair = check * LAYERS // options.checks, _PAIRS[check % len(_PAIRS)]
        first_seed, second_seed = rng.getrandbits(32), rng.getrandbits(32)
        call, stock = both_outputs(number, pair, options.tokens, first_seed)
        if exceeded := limits_exceeded(call.output, stock):
            differing.update(exceeded)
            norm, element = (float(errors.max()) for errors in row_errors(call.output, stock))
            print(f"layer {number}, {pair}: norm {norm:.1%}, element {element:.1%}", flush=True)
        if differs(call.output, stock):
            # As in a start, the second comparison has fresh inputs and the next layer.
            again, its_stock = both_outputs(number + 1, pair, options.tokens, second_seed)
            barred, rejected = barred + 1, rejected + differs(again.output, its_stock)
        missed.update(fault.__name__ for fault in FAULTS if not differs(fault(call), stock))
        for tile in _TILES * _TILES_PER_CHECK:
            caught[tile].update(limits_exceeded(call.one_tile_skipped(tile), stock))

    for limit in _ELEMENT_LIMITS:
        shares = {
            f"{tile.gemm} {tile.rows}x{tile.columns}": round(
                caught[tile][limit] / (options.checks * _TILES_PER_CHECK), 3
            )
            for tile in _TILES
        }
        print(json.dumps({"element_limit": limit, "barred": differing[limit], "caught": shares}))
    outcome = {"checks": options.checks, "barred": barred, "rejected": rejected, "missed": missed}
    print(json.dumps(outcome))
    sys.exit("a correct config was rejected, or a fault missed" if rejected or +missed else 0)


if __name__ == "__main__":
    main()

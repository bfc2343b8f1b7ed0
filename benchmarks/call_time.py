"""The time in Python of one eager call of a layer, on our kernels and on the engine's own.

`overhead.py` runs this on the dry device, where a launch returns at once and no kernel runs. The
one line that it prints is JSON.
"""

import functools
import json
import sys
import timeit
from pathlib import Path

import torch

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import gpu_layers
from moe_autotune.offline.installed import choose_engine

_CALLS, _REPEATS = 100, 20
_TOKENS = {"decode": 4, "grouped": 1001}


def call_us(engine: str, name: str) -> dict[str, float]:
    from moe_autotune.engine.own_group import OwnGroup
    from moe_autotune.measure.inputs import Inputs
    from moe_autotune.search.belief import Grid

    group = gpu_layers.build(engine, gpu_layers.SHAPES[name], 2048)
    own, layer, times = gpu_layers.with_our_kernels(group)[0], group.layers[0], dict[str, float]()
    assert isinstance(own, OwnGroup), group.declined
    for family in own.family.members:
        tokens, grid = _TOKENS[family.name], Grid(family, family.candidates())
        likely = grid.candidates[grid.estimate(tokens).argmin()]
        blank = Inputs(group).blank(tokens)
        call = functools.partial(layer.run, *blank, as_served=True)
        sides = {family.name: {tokens: likely}, f"engine beside {family.name}": {}}
        with gpu_layers.as_served(group):
            for _ in range(_REPEATS):
                for side, winners in sides.items():
                    own.install(winners)
                    seconds = timeit.timeit(call, number=_CALLS)
                    times[side] = min(times.get(side, torch.inf), 1e6 * seconds / _CALLS)
                    torch.cuda.synchronize()
    return times


def main() -> None:
    engine = choose_engine("").name
    gpu_layers.enter(engine)
    json.dump({name: call_us(engine, name) for name in sys.argv[1:]}, sys.stdout)


if __name__ == "__main__":
    main()

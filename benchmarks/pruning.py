"""Checks the pruning rules against the real compiler and against vLLM's bundled winners.

usage: pruning.py [--configs 200] [--seed 0]. Needs vLLM and no GPU.
"""

import argparse
import dataclasses
import inspect
import json
import random
import re
import sys
from pathlib import Path

import numpy as np

import offline
from moe_autotune.families.base import DeviceLimits
from moe_autotune.families.triton import NAME, TritonFamily
from moe_autotune.records import Candidate, LayerShape
from moe_autotune.search.examples import read_folder

TOKENS = 512
_PLAIN = LayerShape(8, 2, 4096, 3584, "bfloat16")
_FP8 = dataclasses.replace(_PLAIN, quantization="fp8_block", quant_block=128)
_DEVICE_NAMES = {80: r"A[18]00", 89: r"_L(4|40S?|20)$|4090", 90: r"H[128]00|H20"}


def against_compiler(capability: int, count: int, rng: random.Random) -> dict[str, int]:
    import torch

    from lone_layers.in_vllm import standalone_adapter
    from moe_autotune.measure.builder import Priority
    from moe_autotune.measure.pool import CompilerPool
    from moe_autotune.measure.resources import compiler_count
    from moe_autotune.measure.runner import Runner

    offline.aim_at(capability)
    shapes = [_PLAIN, _FP8] if capability >= 89 else [_PLAIN]  # sm_80 has no fp8
    tally = dict.fromkeys(("configs", "kept", "kept_fit", "kept_spill", "overflows", "wrong"), 0)
    for shape in shapes:
        group = standalone_adapter(shape, torch.device("meta"), TOKENS)
        family, limits = TritonFamily(shape, group.limits), group.limits
        configs = rng.sample(family.space([]), count // len(shapes))
        pool = CompilerPool(compiler_count(1))
        runner = Runner(group, pool, None, lambda records: None)
        needs = [runner.prepare(Candidate(NAME, c, c), TOKENS, Priority.RACE) for c in configs]
        verdicts = zip(
            family.worth_compiling(configs, TOKENS), family.overflows(configs), strict=True
        )
        for config, variants, (kept, overflows) in zip(configs, needs, verdicts, strict=True):
            assert variants, f"no launch of {config} was found"
            while not runner.builder.is_built(variants):
                pool.wait(1)
            builds = [pool.builds[key] for key in variants]
            fits = all(not b.error and b.shared_bytes <= limits.shared_bytes for b in builds)
            if fits == overflows and (fits or kept):
                print(f"sm_{capability} {shape.quantization} misjudged {config}: {builds}")
            tally["configs"] += 1
            tally["kept"] += int(kept)
            tally["kept_fit"] += int(kept and fits)
            tally["kept_spill"] += int(
                kept and any(b.stack_bytes > limits.stack_bytes for b in builds)
            )
            tally["overflows"] += int(overflows)
            tally["wrong"] += int(overflows and fits)
        pool.close()
    return tally


def against_winners(capability: int) -> dict[str, int]:
    from moe_autotune_vllm import symbols

    _, processors, shared_bytes = offline.DEVICES[capability]
    limits = DeviceLimits("cuda", capability, processors, shared_bytes, 40 << 20)
    kept = []
    for example in read_folder(Path(inspect.getfile(symbols.stock_config)).parent / "configs"):
        ours = example.quantization in ("", "fp8", "fp8_block")
        if ours and re.search(_DEVICE_NAMES[capability], example.device):
            shape = dataclasses.replace(
                _FP8 if example.quantization == "fp8_block" else _PLAIN,
                num_experts=example.local_experts,
                inter_size=example.sharded_intermediate,
                quantization=example.quantization,
            )
            family = TritonFamily(shape, limits)
            config = family.adapt(example.candidate.up)
            kept.append(bool(config and family.worth_compiling([config], example.tokens)[0]))
    return {"winners": len(kept), "winners_kept": int(np.sum(kept))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=int, default=200, help="per device")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    offline.begin()
    met = True
    for capability in offline.DEVICES:
        rng = random.Random(f"{arguments.seed}/{capability}")
        row = against_compiler(capability, arguments.configs, rng) | against_winners(capability)
        print(json.dumps({"sm": capability, **row}), flush=True)
        met &= not row["wrong"] and row["kept_fit"] >= 0.95 * row["kept"]
        met &= row["winners_kept"] >= 0.99 * row["winners"]
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()

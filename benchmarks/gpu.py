"""On one layer: stock, ours at 60 s, brute force, the roofline and the engine's default backend.

    gpu.py --smoke            tune one Mixtral-sized layer, and report the driver's free memory
    gpu.py [--shapes ...]     the comparison, in pieces: run it again until it exits with 0

Without a GPU it rehearses on tiny layers under Triton's interpreter, and reports no speed-up.
"""

import argparse
import dataclasses
import logging
import os
import sys
import tempfile
from pathlib import Path

import torch

from moe_autotune.deadline import Deadline
from moe_autotune.records import LayerShape
from moe_autotune_vllm import emulation

SHAPES = {
    "mixtral-tp1": LayerShape(8, 2, 4096, 14336, "bfloat16"),
    "mixtral-tp2": LayerShape(8, 2, 4096, 14336, "bfloat16", tp_size=2),
    "deepseek-v3-tp8": LayerShape(
        256, 8, 7168, 2048, "bfloat16", quantization="fp8_block", quant_block=128, tp_size=8
    ),
    "qwen3-30b-a3b": LayerShape(128, 8, 2048, 768, "bfloat16"),
}
TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
"""The stock tuner's."""
UNFINISHED = 75


def shrink(shape: LayerShape) -> LayerShape:
    return dataclasses.replace(
        shape, num_experts=8, topk=2, hidden_size=128, inter_size=128 * shape.tp_size
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--budget", type=float, help="seconds for our tuning (60; smoke 20)")
    parser.add_argument("--seconds", type=float, default=500, help="the length of this piece")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/<device>")
    arguments = parser.parse_args()
    if min(arguments.tokens or [1]) < 1 or min(arguments.budget or 1, arguments.seconds) <= 0:
        parser.error("--tokens, --budget and --seconds must be above 0")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    piece = Deadline.after(arguments.seconds)
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        os.environ.update(emulation.LOOPBACK)
    else:
        print("No GPU: rehearsing on tiny layers under the interpreter. No timing means anything.")
        emulation.enter()
    import gpu_stages
    from moe_autotune_vllm.standalone import standalone_adapter

    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("moe_autotune").setLevel(logging.INFO)
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    usual = ((1, 64, 1024) if arguments.smoke else TOKENS) if on_gpu else (1, 8)
    tokens = sorted(set(arguments.tokens or usual))
    budget_s = arguments.budget or (20 if arguments.smoke else 60)

    for name in arguments.shapes[:1] if arguments.smoke else arguments.shapes:
        shape = SHAPES[name] if on_gpu else shrink(SHAPES[name])
        adapter = standalone_adapter(shape, device, max(tokens))
        if arguments.smoke:
            with tempfile.TemporaryDirectory() as scratch:
                sys.exit(gpu_stages.smoke(adapter, tokens, budget_s, Path(scratch)))
        folder = "".join(c if c.isalnum() else "-" for c in adapter.environment.device.lower())
        results = Path(__file__).parent / "results" / (folder if on_gpu else "rehearsal")
        out = arguments.out or results
        out.mkdir(parents=True, exist_ok=True)
        if not gpu_stages.advance(adapter, tokens, budget_s, out / name, piece):
            print(f"{name} is unfinished; run the same command again")
            sys.exit(UNFINISHED)
        del adapter


if __name__ == "__main__":
    main()

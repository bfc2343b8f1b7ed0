"""What `gpu.py --server` times: a whole server by batch size, without the plugin and with it."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import gpu_layers
import start
from gpu_layers import Device
from gpu_results import Report, Results

NAME = "server"
BATCHES = (1, 2, 4, 8, 32, 128)
_MODEL, _LAYERS = Path(__file__).parent / "models/qwen3-30b-a3b", 48
_SIDES = {"stock": "0", "ours": "1"}
_WEIGHTS_SHARE = 0.7
"""The experts take at most this share of the GPU's memory, so a small GPU gets fewer layers."""


def time_server(engine: str, options: Mapping[str, Any], results: Results) -> Report:
    """Makes each start that the results lack. `options` are the engine's own."""
    is_dry, shape = gpu_layers.find_device() is Device.DRY, gpu_layers.SHAPES[_MODEL.name]
    room = _WEIGHTS_SHARE * torch.cuda.get_device_properties(0).total_memory
    layers = 2 if is_dry else min(_LAYERS, int(room / shape.expert_bytes / shape.num_experts))
    about = {"ran_on": gpu_layers.find_device().value, "layers": layers, "options": options}
    report = results.report(NAME)
    report = report if about.items() <= report.items() else about
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((_MODEL / "config.json").read_text()) | {"num_hidden_layers": layers}
        Path(folder, "config.json").write_text(json.dumps(config))
        for side in (side for side in _SIDES if side not in report):
            ours = {"MOE_AUTOTUNE": _SIDES[side], "MOE_AUTOTUNE_CACHE": f"{folder}/cache.msgpack"}
            notes = start.start(
                engine,
                Path(folder),
                os.environ | ours,
                dry=is_dry,
                options=options,
                batches=BATCHES,
            )
            times = [note["ms"] for note in notes.of("timed")]
            report[side] = start.summarize(notes) | {"ms_per_token": times}
            results.save(NAME, report)
    return report


def lines_of(report: Report) -> Iterator[str]:
    stock, ours = (report[side] for side in _SIDES)
    yield f"{_MODEL.name} with {report['layers']} layers of random weights, one start for each side"
    yield f"KV cache: {stock['kv_tokens']} tokens on stock, and {ours['kv_tokens']} with the plugin"
    yield " batch  stock ms   ours ms  (for each token)"
    for batch, *times in zip(BATCHES, stock["ms_per_token"], ours["ms_per_token"], strict=True):
        yield f"{batch:>6} {times[0]:>9.3f} {times[1]:>9.3f}"
    if report["ran_on"] != Device.GPU:
        yield "This is a rehearsal. Its timings say nothing about a GPU."

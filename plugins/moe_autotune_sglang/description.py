"""What the commands know about SGLang. This module does not import it."""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path

from moe_autotune.engine.description import ConfigFiles, EngineDescription
from moe_autotune.families import Features
from moe_autotune.formats.engine_config import ConfigFile
from moe_autotune.records import Candidate, LayerShape
from moe_autotune_sglang.alike import flags_beside, why_never

_FP8_BLOCK = 128


def _as_launched(shape: LayerShape) -> LayerShape:
    """Returns the shape with the block size that limits the K tile.

    Where a TP shard would split an fp8 block, SGLang uses narrower blocks, and the shape records
    their width. The up GEMM's blocks keep their depth, and SGLang caps the down GEMM's tile itself.
    """
    narrowed = math.gcd(_FP8_BLOCK, shape.sharded_intermediate)
    is_narrowed = shape.quant_block == narrowed and shape.inter_size % _FP8_BLOCK == 0
    if shape.quantization == "fp8_block" and is_narrowed:
        return dataclasses.replace(shape, quant_block=_FP8_BLOCK)
    return shape


def _write(name: str, triton_version: str, rows: Mapping[int, Candidate]) -> dict[Path, bytes]:
    up = Path("configs", "triton_" + "_".join(re.findall(r"\d+", triton_version)[:3]), name)
    return {
        path: ConfigFile({t: getattr(row, gemm).to_dict() for t, row in rows.items()}).to_bytes()
        for gemm, path in (("up", up), ("down", up.with_stem(f"{up.stem}_down")))
    }


DESCRIPTION = EngineDescription(
    name="sglang",
    title="SGLang",
    launchers=("sglang serve", "sglang.launch_server"),
    entry_point_group="sglang.srt.plugins",
    plugins_variable="SGLANG_PLUGINS",
    empty_list_hides_plugins=False,
    deterministic_variable="SGLANG_ENABLE_DETERMINISTIC_INFERENCE",
    backend_flag="--moe-runner-backend",
    offline_variables={"SGLANG_HOST_IP": "127.0.0.1"},
    # TMA leaves unwritten rows between the GEMMs, which would spoil a scale for the whole tensor.
    features=Features(tma_weights=("", "fp8_block")),
    files=ConfigFiles(
        bundled="srt/layers/moe/moe_runner/triton_utils/configs/triton_*",
        variable="SGLANG_MOE_CONFIG_DIR",
        write=_write,
        has_down_config=True,
        hides_bundled=True,
    ),
    # For fp4 weights, `triton` fails or unpacks them to bf16, and `marlin` fails on some GPUs.
    tunable_backends={**dict.fromkeys(("", "fp8", "fp8_block"), "triton"), "int4_wo": "marlin"},
    why_never=why_never,
    flags_beside=flags_beside,
    as_launched=_as_launched,
)

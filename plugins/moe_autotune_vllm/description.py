"""What the commands know about vLLM. This module does not import it."""

from collections.abc import Mapping
from pathlib import Path

from moe_autotune.engine.description import ConfigFiles, EngineDescription
from moe_autotune.families import Features
from moe_autotune.families.triton_knobs import USE_TMA
from moe_autotune.formats.engine_config import ConfigFile
from moe_autotune.records import Candidate, Knob
from moe_autotune_vllm.alike import why_never

_WITH_DOWN_FILE = "dtype=fp8_w8a8,block_shape=[128,128].json"


def _write(name: str, triton_version: str, rows: Mapping[int, Candidate]) -> dict[Path, bytes]:
    files = {name: {tokens: _one_config(candidate) for tokens, candidate in rows.items()}}
    # This file is written even if it turns nothing on, or vLLM would use the one that it bundles.
    if name.endswith(_WITH_DOWN_FILE):
        files[f"{name.removesuffix('.json')}_down.json"] = {
            tokens: row.down.to_dict() if _has_down_tma(row) else {USE_TMA: False}
            for tokens, row in rows.items()
        }
    return {Path(file): ConfigFile(held, triton_version).to_bytes() for file, held in files.items()}


def _has_down_tma(candidate: Candidate) -> bool:
    """Whether the down GEMM takes its TMA path, the only one with a config file of its own."""
    return candidate.down.get(USE_TMA) is True


def _one_config(candidate: Candidate) -> dict[str, Knob]:
    """Returns the knobs that both GEMMs share.

    Stock's two configs can differ only in a tile that vLLM chooses itself if the file has none.
    """
    if _has_down_tma(candidate):
        return candidate.up.to_dict() | {"SPLIT_K": 1}
    shared = {knob: value for knob, value in candidate.up.items() if candidate.down[knob] == value}
    return shared | {"SPLIT_K": 1}


DESCRIPTION = EngineDescription(
    name="vllm",
    title="vLLM",
    launchers=(
        "vllm serve",
        "vllm.entrypoints.cli.main serve",
        "vllm.entrypoints.openai.api_server",
    ),
    serving_image="vllm-openai",
    entry_point_group="vllm.general_plugins",
    plugins_variable="VLLM_PLUGINS",
    empty_list_hides_plugins=True,
    deterministic_variable="VLLM_BATCH_INVARIANT",
    backend_flag="--moe-backend",
    offline_variables={
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    },
    features=Features(tma_weights=("fp8_block",), tma_by_default=True, marlin_tiles=True),
    files=ConfigFiles(
        bundled="model_executor/layers/fused_moe/configs",
        variable="VLLM_TUNED_CONFIG_FOLDER",
        write=_write,
        has_down_config=False,
        holds_anyway=_has_down_tma,
    ),
    # For 4-bit weights, vLLM refuses `triton` or takes it to mean OpenAI's kernels.
    tunable_backends={
        **dict.fromkeys(("", "fp8", "fp8_block", "int8"), "triton"),
        **dict.fromkeys(("fp8_wo", "int4_wo", "w4a16_mxfp4", "w4a16_nvfp4"), "marlin"),
        **dict.fromkeys(("w4a8_mxfp4_fp8", "w4a8_mxfp4_mxfp8"), "marlin"),
    },
    why_never=why_never,
    is_default=True,
)

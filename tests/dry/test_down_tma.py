"""vLLM's TMA path for the down GEMM, which only a Hopper GPU takes."""

import json
import os

import pytest
import torch

from moe_autotune.families.triton_knobs import USE_TMA
from moe_autotune.measure.inputs import Inputs
from moe_autotune.records import Candidate, LayerShape
from tests.samples import config

pytestmark = [pytest.mark.full, pytest.mark.only("vllm")]
SHAPE = LayerShape(8, 2, 4096, 256, "bfloat16", quantization="fp8_block", quant_block=128)
UP, DOWN = config(m=64), config(m=64, n=128, USE_TMA=True)


def test_the_search_stock_and_an_exported_folder_all_reach_the_path(tmp_path, monkeypatch):
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

    from lone_layers.in_vllm import standalone_adapter
    from moe_autotune_vllm import symbols
    from moe_autotune_vllm.description import DESCRIPTION

    # vLLM takes the path only where DeepGEMM can be built, and the dry device has no nvcc.
    monkeypatch.setattr(symbols.triton_moe, "is_deep_gemm_e8m0_used", lambda: True)
    monkeypatch.setattr(symbols, "scales_are_powers_of_two", lambda: True)

    def launched(group, candidate, tokens):
        """Returns each GEMM's N tile, and whether it read its input through TMA."""
        launches, inputs = [], Inputs(group)
        monkeypatch.setattr(symbols.kernel, "run", lambda *args, **named: launches.append(named))
        blank = inputs.blank(tokens)
        group.run(candidate, 0, *blank)
        return [(launch["BLOCK_SIZE_N"], launch["USE_TMA_A"]) for launch in launches]

    group, winner = (
        standalone_adapter(SHAPE, torch.device("cuda"), 1024),
        Candidate("triton", UP, DOWN),
    )
    assert DOWN in group.family.neighbours(config(m=64, n=128))
    assert launched(group, winner, 1024) == [(64, False), (128, True)]
    assert USE_TMA not in group.stock(1024).down

    rows = {512: Candidate("triton", UP, UP), 1024: winner}
    for name, data in DESCRIPTION.files.write(group.config_file(), "3.8.0", rows).items():
        (tmp_path / name).write_bytes(data)
    (down_file,) = tmp_path.glob("*_down.json")
    assert json.loads(down_file.read_text())["512"] == {USE_TMA: False}
    monkeypatch.setitem(os.environ, DESCRIPTION.files.variable, str(tmp_path))
    get_moe_configs.cache_clear()
    group = standalone_adapter(SHAPE, torch.device("cuda"), 1024)
    assert {tokens: group.stock(tokens) for tokens in rows} == rows
    assert launched(group, group.stock(1024), 1024) == [(64, False), (128, True)]
    assert launched(group, group.stock(512), 512) == [(64, False), (64, False)]
    get_moe_configs.cache_clear()

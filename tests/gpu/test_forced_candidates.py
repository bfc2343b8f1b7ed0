"""Kernel paths that a short race may never pick, each forced and held against float32."""

import dataclasses

import pytest
import torch

import gpu_layers
from moe_autotune.families import label, marlin
from moe_autotune.records import Candidate, LayerShape
from tests import ENGINE_NAME
from tests.samples import candidate, config

MAX_TOKENS = 512
BF16 = LayerShape(16, 4, 4096, 512, "bfloat16")
"""vLLM takes the down GEMM's TMA path only from this hidden size on."""
FP8 = dataclasses.replace(BF16, quantization="fp8_block", quant_block=128)
INT4 = dataclasses.replace(BF16, hidden_size=1024, quantization="int4_wo", quant_block=128)
TRITON = candidate(m=32, n=128, stages=3)
TILE = {marlin.BLOCK_M: 32, "thread_k": 64, "thread_n": 128, "blocks_per_sm": 2}
MARLIN = Candidate(marlin.NAME, *[marlin.of_size(32).up.replace(TILE)] * 2)
TMA = Candidate("triton", *[config(m=64, n=128, stages=3, USE_TMA=True)] * 2)

on_each_kernel = pytest.mark.parametrize(
    ("shape", "forced"),
    [
        pytest.param(BF16, TRITON, id="bf16"),
        pytest.param(FP8, TRITON, id="fp8"),
        pytest.param(INT4, MARLIN, id="marlin", marks=pytest.mark.only("vllm")),
    ],
)


def errors_of(group, candidates, sizes):
    """`sizes` holds pairs of a token count and how many of those tokens are padding."""
    assert all(map(group.family.is_valid, candidates)), "a race could not launch these"
    return {
        (label(each), *size): gpu_layers.error_against_float32(group, each, *size)
        for each in candidates
        for size in sizes
    }


def assert_small(errors, group):
    limit = gpu_layers.MAX_ERROR[group.shape.quantization]
    assert {case: error for case, error in errors.items() if error > limit} == {}


def record_calls(monkeypatch, owner, name, describe):
    """Returns a list that receives what `describe` says of each call. The call is still made."""
    calls, function = [], getattr(owner, name)

    def recorded(*arguments, **named):
        calls.append(describe(arguments, named))
        return function(*arguments, **named)

    monkeypatch.setattr(owner, name, recorded)
    return calls


def build_with_tma(shape):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("both engines' TMA paths are only known to be taken on Hopper")
    return gpu_layers.build(ENGINE_NAME, shape, MAX_TOKENS)


def takes_input_by_tma(arguments, named):
    """vLLM's kernel has a switch for it. SGLang's takes a descriptor as its second argument."""
    return named["USE_TMA_A"] if ENGINE_NAME == "vllm" else arguments[1] is not None


def marlin_tile(arguments, named):
    return arguments[-len(marlin.TILE_KNOBS) :]


@pytest.mark.only("vllm")
def test_every_marlin_tile_computes_what_float32_does(monkeypatch, end_of_rehearsal):
    """SGLang's Marlin op takes no tile."""
    group = gpu_layers.build(ENGINE_NAME, INT4, MAX_TOKENS)
    tiled = [each for each in group.family.space([]) if "thread_k" in each]
    candidates = [Candidate(marlin.NAME, each, each) for each in tiled]
    tiles = record_calls(monkeypatch, torch.ops._moe_C, "moe_wna16_marlin_gemm", marlin_tile)
    errors = errors_of(group, candidates, [(1, 0), (37, 0), (MAX_TOKENS, 0)])
    assert MARLIN in candidates
    assert set(tiles) == {tuple(each[knob] for knob in marlin.TILE_KNOBS) for each in tiled}
    end_of_rehearsal()
    assert_small(errors, group)


@pytest.mark.parametrize(
    "shape",
    [pytest.param(FP8, id="fp8"), pytest.param(BF16, id="bf16", marks=pytest.mark.only("sglang"))],
)
def test_a_tma_config_computes_what_float32_does(shape, monkeypatch, end_of_rehearsal):
    """With padding too, since this path leaves rows between the GEMMs unwritten."""
    group = build_with_tma(shape)
    by_tma = record_calls(monkeypatch, group.backend.kernel, "run", takes_input_by_tma)
    errors = errors_of(group, [TMA], [(48, 0), (MAX_TOKENS, 0), (MAX_TOKENS, 100)])
    assert by_tma == [False, True] * len(errors), "only the down GEMM reads its input that way"
    end_of_rehearsal()
    assert_small(errors, group)


@on_each_kernel
def test_a_rank_under_ep_computes_its_own_experts_share(shape, forced, end_of_rehearsal):
    """Some tokens have no expert on this rank, and their rows must come out as zeros."""
    group = gpu_layers.build(ENGINE_NAME, dataclasses.replace(shape, ep_size=4), MAX_TOKENS)
    assert (group.shape.num_experts, group.shape.local_experts) == (16, 4)
    errors = errors_of(group, [forced], [(1, 0), (48, 0), (MAX_TOKENS, 0), (48, 7)])
    end_of_rehearsal()
    assert_small(errors, group)


@on_each_kernel
def test_masked_padding_leaves_the_real_rows_right(shape, forced, end_of_rehearsal):
    group = gpu_layers.build(ENGINE_NAME, shape, MAX_TOKENS)
    errors = errors_of(group, [forced], [(2, 1), (48, 7), (MAX_TOKENS, MAX_TOKENS - 1)])
    end_of_rehearsal()
    assert_small(errors, group)

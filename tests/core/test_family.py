"""The Triton family's validity and pruning. `benchmarks/pruning.py` asks the real compiler."""

import dataclasses

import pytest

from moe_autotune.families.base import H100, DeviceLimits
from moe_autotune.families.triton import TritonFamily
from moe_autotune.records import Candidate, Config
from tests.samples import MIXTRAL, STOCK, candidate, config

FAMILY = TritonFamily(MIXTRAL, H100)
FP8_BLOCKS = dataclasses.replace(MIXTRAL, quantization="fp8_block", quant_block=128)
ROCM_KNOBS = {"waves_per_eu": 2, "matrix_instr_nonkdim": 16, "kpack": 2}


@pytest.mark.parametrize(
    "nonsense",
    [
        candidate(n=48),
        candidate(m=0),
        candidate(stages=True),
        candidate(warps="4"),
        candidate(SPLIT_K=2),
        candidate(USE_TMA=False),
        candidate(waves_per_eu=2),
        Candidate("triton", Config({}), config()),
        Candidate("triton", config(m=16), config(m=32)),
        Candidate("marlin", config(), config()),
    ],
)
def test_nonsense_is_not_valid(nonsense):
    assert FAMILY.is_valid(STOCK)
    assert not FAMILY.is_valid(nonsense)


def test_a_k_tile_never_spans_two_quantization_blocks():
    family = TritonFamily(FP8_BLOCKS, H100)
    assert not family.is_valid(candidate(k=256))
    assert family.adapt(config(k=256)) == config(k=128)
    proposed = family.space([]) + family.neighbours(config(k=128))
    assert max(c["BLOCK_SIZE_K"] for c in proposed) == 128


def test_tma_is_a_move_only_where_the_engine_has_it():
    with_tma = TritonFamily(FP8_BLOCKS, H100, tma=True)
    assert config(USE_TMA=False) in with_tma.neighbours(config())
    assert config() in with_tma.neighbours(config(USE_TMA=False))
    assert not any("USE_TMA" in c for c in FAMILY.neighbours(config()))


@pytest.mark.parametrize(("backend", "knobs"), [("hip", ROCM_KNOBS), ("xpu", {"grf_mode": "256"})])
def test_a_backends_own_knobs_carry_over_there_and_nowhere_else(backend, knobs):
    family = TritonFamily(MIXTRAL, DeviceLimits(backend, 0, 304, 65_536, 4 << 20, 64))
    space = family.space([family.adapt(config(**knobs))])
    assert len(space) > 1000
    assert all(knobs.items() <= c.items() for c in space)
    assert FAMILY.adapt(config(**knobs)) == config()


def test_shared_memory_is_judged_by_the_devices_own_limit():
    tile = [config(128, 128, 128, warps=8, stages=3)]  # 196,608 bytes on Hopper
    for shared_bytes, overflows in ((196_608, False), (196_607, True)):
        family = TritonFamily(MIXTRAL, dataclasses.replace(H100, shared_bytes=shared_bytes))
        assert family.overflows(tile).tolist() == [overflows]
        assert family.worth_compiling(tile, 4096).tolist() == [not overflows]


def test_tiles_that_must_spill_or_stay_half_empty_are_not_compiled():
    tiles = [config(256, 256, 64, stages=2), config(128, 128, 64, warps=8)]
    assert FAMILY.worth_compiling(tiles, 4096).tolist() == [False, True]
    assert FAMILY.worth_compiling(tiles, 8).tolist() == [False, False]


def test_a_k_tile_of_grouped_weights_divides_both_gemms():
    shape = dataclasses.replace(MIXTRAL, quantization="int4_wo", quant_block=32, inter_size=1408)
    family = TritonFamily(shape, H100)
    assert {c["BLOCK_SIZE_K"] for c in family.space([])} == {32, 64, 128}
    assert family.adapt(config(k=256)) == config(k=128)

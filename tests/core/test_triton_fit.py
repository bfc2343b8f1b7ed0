"""The substitute for a config that overflows shared memory."""

import dataclasses

import pytest

from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.families.triton_fit import shrunk, surely_fits
from moe_autotune.records import Candidate
from tests.samples import MIXTRAL, candidate, config

L40S = dataclasses.replace(H100, capability=89, shared_bytes=101_376)
TURING = dataclasses.replace(H100, capability=75, shared_bytes=65_536)
FP8 = dataclasses.replace(MIXTRAL, quantization="fp8_block", quant_block=128)
INT4 = dataclasses.replace(MIXTRAL, quantization="int4_wo", quant_block=32)


@pytest.mark.parametrize("limits", [H100, L40S, TURING], ids=["h100", "l40s", "turing"])
@pytest.mark.parametrize("shape", [MIXTRAL, FP8, INT4], ids=["bf16", "fp8", "int4"])
def test_every_config_is_shrunk_to_a_valid_one_that_fits(shape, limits):
    family = TritonFamily(shape, limits)
    large = [Candidate("triton", each, each) for each in family.space([])[::7]]
    small = [shrunk(each, shape, limits) for each in large]
    assert small != large
    assert all(family.is_valid(each) and surely_fits(each, shape, limits) for each in small)
    assert not family.overflows([each.up for each in small]).any()


def test_a_config_that_fits_is_left_as_it_is():
    usual = candidate(m=128, n=128, k=64, warps=8, stages=3)
    assert shrunk(usual, MIXTRAL, L40S) == usual
    assert surely_fits(candidate(m=64, n=128, k=256, stages=4), FP8, L40S), "K is cut to a block"


def test_both_gemms_keep_the_knobs_that_they_shared():
    split = Candidate("triton", config(m=64, n=256, stages=5), config(m=64, n=32, stages=5))
    assert shrunk(split, MIXTRAL, L40S) == Candidate(
        "triton", config(m=64, n=256, k=64, stages=2), config(m=64, n=32, k=64, stages=2)
    )

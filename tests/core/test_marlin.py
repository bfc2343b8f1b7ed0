import dataclasses

import pytest

from moe_autotune.families import label, marlin
from moe_autotune.families.base import H100
from moe_autotune.families.marlin import MarlinFamily
from moe_autotune.records import Candidate, Config, LayerShape
from tests.samples import STOCK

SHAPE = LayerShape(256, 6, 4096, 256, "bfloat16", quantization="int4_wo", quant_block=128)


def tiled(m, k, n, blocks):
    return Config({"block_size_m": m, "thread_k": k, "thread_n": n, "blocks_per_sm": blocks})


def valid(up, down=None, shape=SHAPE, limits=H100, has_tiles=True):
    return MarlinFamily(shape, limits, has_tiles=has_tiles).is_valid(
        Candidate("marlin", up, down or up)
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (tiled(16, 128, 128, 1), True),
        (tiled(32, 128, 128, 1), False),  # built only for blocks of up to 16 rows
        (tiled(32, 64, 256, 1), True),
        (tiled(16, 64, 256, 1), False),
        (tiled(64, 64, 128, 2), True),
        (tiled(64, 64, 256, 2), False),  # 512 threads on one SM may not have the registers
        (tiled(8, 64, 128, 3), False),
        (tiled(24, 64, 128, 1), False),
        (tiled(16, 64, 128, True), False),
        (Config({"block_size_m": 16, "thread_k": 64}), False),
        (STOCK.up, False),
    ],
)
def test_only_what_the_op_is_built_for_is_valid(config, expected):
    assert valid(config) is expected


def test_both_gemms_share_the_block_size():
    assert valid(tiled(16, 128, 128, 1), tiled(16, 64, 128, 2))
    assert not valid(tiled(16, 128, 128, 1), tiled(8, 128, 128, 1))


def test_a_tile_must_divide_its_own_gemm():
    shape = dataclasses.replace(SHAPE, inter_size=192)
    deep, shallow = tiled(16, 128, 128, 1), tiled(16, 64, 128, 1)
    assert valid(deep, shallow, shape)
    assert not valid(shallow, deep, shape)


def test_two_blocks_need_room_in_shared_memory():
    small = dataclasses.replace(H100, shared_bytes=101_376)
    assert valid(tiled(64, 128, 64, 2)) and valid(tiled(64, 128, 64, 1), limits=small)
    assert not valid(tiled(64, 128, 64, 2), limits=small)


def test_an_engine_without_tiles_has_only_the_block_sizes():
    family = MarlinFamily(SHAPE, H100, has_tiles=False)
    assert family.space([]) == [marlin.of_size(m).up for m in (8, 16, 32, 48, 64)]
    assert family.neighbours(marlin.of_size(8).up) == [marlin.of_size(16).up]


def test_labels():
    both = Candidate("marlin", tiled(16, 64, 128, 2), marlin.of_size(16).up)
    assert label(both) == "m16 k64 n128 b2 / m16"
    assert label(STOCK) == "16x64x128 g1 w4 s4"

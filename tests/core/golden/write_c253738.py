"""How `c253738.msgpack` was written. All of its data is made up.

This runs only in a checkout of commit c253738, whose modules it imports:

    PYTHONPATH=.:plugins python write_c253738.py c253738.msgpack
"""

import itertools
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import moe_autotune
from moe_autotune import records as r
from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.settings import Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.upkeep import bans
from moe_autotune.workload.observed import band_of, step_sums
from tests.core.simulated import SHAPE, Simulated, use_clock
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, STOCK, candidate, config, decision, measurement

FILE = "E=8,N=14336,device_name=NVIDIA_H100_80GB_HBM3.json"
LOG = (
    "ops.fused_moe, [shape info]: [24, 8, 4096, 14336, 2]"
    "(num_tokens, num_experts, hidden_size, intermediate_size, topk), [count]: 64\n"
)
DAY = int(NOW // 86_400)


class Mixtral(Simulated):
    environment, shape, local_expert_ids = ENVIRONMENT, MIXTRAL, range(8)
    family = TritonFamily(MIXTRAL, H100)

    def stock(self, tokens):
        return STOCK if tokens <= 40 else candidate(m=64)

    def config_file(self):
        return FILE


def seen(shape, name, loads):
    counts = r.StepCount(1, 1, 300), r.StepCount(15, 16, 100)
    sums = tuple((100 * step_sums(16, np.array(loads))).tolist())
    yield r.Workload(shape, name, "replica", DAY, counts, NOW)
    yield r.Routing(shape, name, "replica", DAY, band_of(16), sums, NOW)


def triton_records():
    split = r.Candidate("triton", config(m=64, n=256), config(m=64, n=32))
    large = {"stock": candidate(m=64), "winner": split, "unsplit": candidate(m=64, n=128)}
    yield decision(1, winner=STOCK, winner_ms=1.5)
    yield decision(16, real_tokens=15, routing="observed", active_experts=6, busiest_load=12)
    yield decision(16, winner=candidate(k=64), workload="decode")
    yield decision(64, final=False, **large)
    yield r.Rejection(ENVIRONMENT, MIXTRAL, candidate(n=256, stages=8), "its output differs", NOW)
    yield r.ModelName(MIXTRAL, "example/mixtral", NOW)
    yield from (*seen(MIXTRAL, "default", [12, 8, 4, 4, 2, 2]), *seen(MIXTRAL, "decode", [4] * 8))
    for tokens, ms in ((1, 0.5), (16, 1.0), (64, 2.0)):
        yield measurement(tokens, latency_ms=ms)
        yield measurement(tokens, latency_ms=2 * ms, tuned=False, candidate=STOCK)
    yield measurement(32, latency_ms=None)
    older = replace(ENVIRONMENT, engine_version="0.34.0")
    yield measurement(environment=older, at=NOW - 86_400)

    sglang = r.Environment("sglang", "0.5.14", "fedcba9876543210", "3.8.0", "NVIDIA H200")
    shape = r.LayerShape(
        64, 6, 2048, 1024, "float16", "gelu", False, True, "fp8_block", 128, 2, 4, "channels", 1
    )
    name = "E=17,N=512,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128, 128].json"
    winner = r.Candidate("triton", config(n=128), config(n=32, USE_TMA=True))
    yield decision(8, environment=sglang, shape=shape, winner=winner)
    yield measurement(8, environment=sglang, shape=shape, kernel_source="sglang_fused_moe_triton")
    yield r.StockRange(sglang, shape, name, 1, 512, STOCK, NOW)
    yield r.ModelName(shape, "example/shared-expert", NOW)


def write(folder):
    cache = folder / "cache"
    update_cache(cache, Cache([*triton_records(), *seen(SHAPE, "default", [16, 12, 4])]))
    (folder / "shapes.txt").write_text(LOG)
    moe_autotune.export(folder / "configs", format="sglang", cache=cache)
    moe_autotune.import_files([folder / "shapes.txt", folder / "configs"], cache=cache)

    banned = short_id(Simulated(16).start(cache).winners[16])
    update_cache(cache, Cache(bans(read_cache(cache), banned)))
    for _ in range(3):
        last = Simulated(16).start(cache)
    assert not last.timed
    for layer in (last, Mixtral(128).start(cache, mode=Mode.USE)):
        table = layer.led[0].table()
        print(table.digest, table.text, sep="\n")
    return cache.read_bytes()


with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
    use_clock(patch)
    patch.setattr(time, "time", itertools.count(NOW, 0.001).__next__)
    Path(sys.argv[1]).write_bytes(write(Path(folder)))

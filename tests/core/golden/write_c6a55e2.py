"""How `c6a55e2.msgpack` was written. All of its data is made up.

This runs only in a checkout of commit c6a55e2, whose modules it imports:

    PYTHONPATH=.:plugins python write_c6a55e2.py c6a55e2.msgpack
"""

import itertools
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from moe_autotune import records as r
from moe_autotune.families import marlin
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache
from tests.core.simulated import SHAPE, Simulated, use_clock
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, candidate, curve


class Chat(Simulated):
    environment = r.Environment("vllm", "0.35.1", "0123456789abcdef", "3.8.0", r.INTERPRETER_DEVICE)


def write(cache):
    # The release before has a record of every other kind.
    shutil.copy("tests/core/golden/c253738.msgpack", cache)
    races = [
        curve(kernel="vllm_flash_infer_cute_dslsm90_experts"),
        curve("triton", 0.8, kernel="vllm_fused_moe"),
        curve("flashinfer_cutlass", tokens=(), nanoseconds=(), problem="it crashed"),
    ]
    others = [
        r.TunedTactic(ENVIRONMENT, MIXTRAL, '{"gpu": "H100"}', "('moe', 16)", '["Runner", 3]', NOW),
        r.LiftedBan(MIXTRAL, candidate(n=32), NOW),
        r.Rejection(Chat.environment, SHAPE, marlin.of_size(48), r.BANNED, NOW),
    ]
    update_cache(cache, Cache([*races, *others]))
    for _ in range(3):
        last = Chat(16).start(cache)
    print(last.led[0].digest, {t: dict(winner.up) for t, winner in last.winners.items()})
    return cache.read_bytes()


with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
    use_clock(patch)
    patch.setattr(time, "time", itertools.count(NOW + 60, 0.001).__next__)
    Path(sys.argv[1]).write_bytes(write(Path(folder, "cache")))

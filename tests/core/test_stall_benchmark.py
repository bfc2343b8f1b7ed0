"""`benchmarks/stall.py` still drives the real counter and writer. Its times are not judged here."""

import subprocess
import sys
from pathlib import Path

from moe_autotune.records import Traffic
from moe_autotune.store.file import read_cache

# It changes the counter's period and leaves threads behind, so it gets a process of its own.
SHORT_RUN = """
import pathlib, sys, stall
stall.STEPS = stall.SPELL = 100
stall.measure(pathlib.Path(sys.argv[1]), just_tuned=True)
"""


def test_a_short_run_saves_its_traffic(tmp_path):
    path, benchmarks = tmp_path / "cache.msgpack", Path(__file__).parents[2] / "benchmarks"
    subprocess.run([sys.executable, "-c", SHORT_RUN, path], cwd=benchmarks, check=True)
    assert read_cache(path).read(Traffic)

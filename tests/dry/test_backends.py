"""A backend race and the starts after it, on vLLM's CUDA path. `make test-full` runs this."""

import os
import subprocess
import sys

import pytest

import start as benchmark
from moe_autotune.records import BackendCurve
from moe_autotune.store.file import read_cache
from tests.dry.stand_ins import SLOW_FAMILY
from tests.dry.starts import MAX_TOKENS, quantized, start
from tests.engine.checkpoints import int4_experts

pytestmark = [pytest.mark.full, pytest.mark.only("vllm")]
A100 = {"DRY_GPU": "a100"}
"""There vLLM's default for int4 is Marlin, and it also accepts Triton and Humming."""


def race(folder, model, slow):
    cache, sizes = folder / "cache.msgpack", f"--tokens 1,128 --max-tokens {MAX_TOKENS}".split()
    command = [
        sys.executable,
        "-m",
        "tests.dry",
        "moe-autotune",
        "tune",
        model,
        "--cache",
        cache,
        *sizes,
    ]
    ended = subprocess.run(
        [*command, "--moe-backend", "best", "--budget", "40"],
        env=os.environ | benchmark.compile_caches_in(folder) | A100 | {SLOW_FAMILY: slow},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "the choice is" in ended.stdout, ended.stderr
    return {curve.backend: curve for curve in read_cache(cache).read(BackendCurve)}


def test_a_server_starts_on_the_winner_with_a_compiled_graph_of_its_own(tmp_path, monkeypatch):
    monkeypatch.delenv("TEST_COMPILE_CACHES", raising=False)
    model = quantized(tmp_path, int4_experts(128))

    def serve(policy, flag="auto"):
        """Returns the log, the kernel families that served, and the compile cache's graphs."""
        variables = A100 | {"MOE_AUTOTUNE_BACKEND": policy, "MOE_AUTOTUNE_MODE": "use"}
        started = start(tmp_path, variables, model, (8,), moe_backend=flag)
        assert started.notes.of("broke_rule") == []
        configs = [run["config"] for run in started.gemms_served()]
        families = {"marlin" if "block_size_m" in config else "triton" for config in configs}
        return started.log, families, {*tmp_path.glob("vllm_cache_root/**/rank_0_0")}

    curves = race(tmp_path, model, slow="triton")
    assert [curves[name].kernel for name in ("auto", "triton")] == [
        "vllm_marlin_moe",
        "vllm_fused_moe",
    ]
    for name in ("auto", "triton"):
        least, most = curves[name].memory_kib
        assert curves[name].memory_tokens == (1, MAX_TOKENS) and 0 < least < most
    assert curves["humming"].problem.endswith("does not build this backend's kernels")
    log, families, on_marlin = serve("best")
    assert families == {"marlin"} and "which is the best for this workload" in log and on_marlin

    race(tmp_path, model, slow="marlin")
    log, families, graphs = serve("keep")
    assert families == {"marlin"} and "best would take the backend triton" in log
    assert graphs == on_marlin, "a start on the same backend reuses the compiled graph"
    log, families, graphs = serve("best")
    assert families == {"triton"} and "taking the backend triton" in log
    assert graphs > on_marlin
    log, families, _ = serve("best", flag="marlin")
    assert families == {"marlin"} and "because --moe-backend names marlin" in log

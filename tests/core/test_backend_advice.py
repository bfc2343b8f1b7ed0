"""What a server and the commands say of a faster backend. None of them takes it."""

import json
import logging
import time
from dataclasses import replace

import pytest

import moe_autotune
from moe_autotune.backends.forecast import installed_libraries
from moe_autotune.commands.doctor import Diagnosis
from moe_autotune.commands.doctor.winners import Versions, race_finding
from moe_autotune.offline.server_command import read_command
from moe_autotune.records import StepCount, Traffic
from moe_autotune.server import Deployment, Server
from moe_autotune.settings import Kernels, Mode, Settings, load_settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.tuner import Tuner
from moe_autotune.warmup.next_start import NextStart
from tests import ROOT
from tests.core.simulated import SHAPE, Simulated, use_clock
from tests.samples import ENVIRONMENT, KERNELS, MIXTRAL, NOW, curve

MODEL = ROOT / "benchmarks/models/mixtral-8x7b"
VLLM, SGLANG = f"vllm serve {MODEL}", f"sglang serve --model-path {MODEL}"
SERVED = {"environment": Simulated.environment, "shape": SHAPE}
ON_SGLANG = {"environment": replace(ENVIRONMENT, engine="sglang"), "implementation": "triton"}


def race(cache, ms=0.8, prefill_ms=None, kernels=(KERNELS["auto"], KERNELS["triton"]), **changes):
    """Saves a race whose rival is `triton`, and takes 200 MiB more."""
    changes = {"libraries": installed_libraries()} | changes
    rival = curve("triton", ms, prefill_ms, memory_mib=1200, kernel=kernels[1], **changes)
    update_cache(cache, Cache([curve(kernel=kernels[0], **changes), rival]))


@pytest.fixture
def logged(cache, caplog, monkeypatch):
    """A function that starts a server, and returns its lines of advice."""
    use_clock(monkeypatch)
    caplog.set_level(logging.INFO)

    def start(kernel="auto", settings=(), **deployment):
        caplog.clear()
        layer, server = Simulated(1), Server(deployment=Deployment(**deployment))
        layer.kernel_source = KERNELS[kernel]
        tuner = Tuner(Settings(cache, mode=Mode.USE, **dict(settings)))
        for is_draft in (False, True):
            model = replace(layer.as_model(), server=server, is_draft=is_draft)
            tuner.before_capture(model)
            tuner.after_capture(model)
        tuner.stop_counting()
        return [line for line in caplog.messages if "faster backend" in line]

    return start


@pytest.fixture
def raced(cache, monkeypatch):
    """The layers of `logged` have raced. Their weights are such that vLLM allows the swap."""
    monkeypatch.setattr(Simulated, "shape", shape := replace(SHAPE, quantization=""))
    return lambda *times, **changes: race(cache, *times, **SERVED | {"shape": shape} | changes)


def test_a_server_logs_the_flag_once_with_what_it_costs(raced, logged):
    raced()
    (line,) = logged()
    assert "pass --moe-backend triton for" in line and "200 MiB more per GPU" in line
    assert logged("triton", backend="triton") == []


@pytest.mark.parametrize(
    "other",
    [
        {"libraries": "deep_gemm 0.1"},
        {"environment": replace(Simulated.environment, engine_version="0.36.0")},
        {"environment": ENVIRONMENT},
        {"shape": MIXTRAL},
        {"own_kernels": False},
    ],
)
def test_a_race_of_another_kind_of_server_gives_no_advice(raced, logged, other):
    raced(**other)
    assert logged() == []


def test_a_server_without_our_kernels_goes_by_a_race_without_them(raced, logged):
    raced(own_kernels=False)
    assert logged(settings={"kernels": Kernels.ENGINE})


def test_a_server_whose_backend_is_fixed_gets_no_advice(raced, logged):
    raced()
    assert logged(why_fixed="its weights come from elsewhere") == []


def test_a_chat_pool_is_told_to_go_back_once_its_traffic_shows_prefill(cache, raced, logged):
    raced(0.8, 2)
    assert logged() == [] and "at 1 to 16 requests" in logged(requests=16)[0]
    assert logged("triton", backend="triton", requests=16) == []
    steps = (StepCount(4096, 4096, 100),)
    update_cache(cache, Cache([Traffic(Simulated.shape, "default", "w", 1, steps, time.time())]))
    assert "leave out --moe-backend" in logged("triton", backend="triton", requests=16)[0]


def advice_in_plan(cache, command):
    return moe_autotune.plan(command.split(), cache=cache).advice


def finding_of(cache, version="0.35.0", kernel="", **server):
    start = NextStart(read_cache(cache), Settings(cache))
    here = Versions.of(ENVIRONMENT)._replace(engine_version=version)
    return race_finding(start, here, Deployment(**server), MIXTRAL, kernel)


def test_plan_show_and_doctor_give_the_same_flag(cache, run):
    race(cache, 0.8, 2, requests=16)
    (planned,) = advice_in_plan(cache, f"{VLLM} --max-num-seqs 16")
    finding = finding_of(cache, requests=16)
    assert finding.fix.startswith("pass --moe-backend triton for MoE layers that are 1.25 times")
    assert planned.endswith(finding.fix) and Diagnosis([finding], strict=True).ok
    assert f"Faster    {planned}" in run("plan", "--", *VLLM.split(), "--max-num-seqs=16").out
    assert "chosen; pass --moe-backend triton" in run("show").out
    (shown,) = json.loads(run("show", "--json").out)["backend_races"]
    assert shown["flags"] == ["--moe-backend", "triton"]
    assert advice_in_plan(cache, VLLM) == [], "without the flag, its prefill counts"


def test_sglangs_flags_keep_the_shared_experts_and_the_draft_as_they_were_raced(cache):
    race(cache, kernels=("sglang_deep_gemm", "sglang_fused_moe_triton"), **ON_SGLANG)
    flags = "--moe-runner-backend triton --disable-shared-experts-fusion"
    assert f"pass {flags} for" in advice_in_plan(cache, SGLANG)[0]
    (with_draft,) = advice_in_plan(cache, f"{SGLANG} --speculative-algorithm EAGLE")
    assert f"pass {flags} --speculative-moe-runner-backend triton for" in with_draft


@pytest.mark.parametrize(("version", "fits"), [("0.35.0", True), ("0.36.0", False)])
def test_a_named_backend_without_a_race_for_this_version_fails_a_strict_check(cache, version, fits):
    race(cache)
    finding = finding_of(cache, version, backend="triton")
    assert Diagnosis([finding]).ok and Diagnosis([finding], strict=True).ok == fits
    assert fits or (str(cache) in finding.fix and finding_of(cache, version) is None)
    assert not Diagnosis([finding_of(cache, version, backend="marlin")], strict=True).ok
    assert finding_of(cache, version, backend="marlin", why_fixed="it cannot race") is None


def test_a_named_backend_that_was_wrong_in_its_race_fails_a_strict_check(cache):
    race(cache)
    wrong = curve("triton", 0.5, libraries=installed_libraries(), problem="its output differs")
    update_cache(
        cache,
        Cache(
            [
                replace(wrong, at=NOW + 1),
                replace(wrong, backend="auto", problem="", kernel=KERNELS["auto"], at=NOW + 1),
            ]
        ),
    )
    finding = finding_of(cache, backend="triton")
    assert "its output differs" in finding.text and not Diagnosis([finding], strict=True).ok


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (f"{VLLM} --load-format SafeTensors", ""),
        (f"{VLLM} --worker-extension-cls rl.Extension", "new weights"),
        (f"{VLLM} --weight-transfer-config.backend nccl", "new weights"),
        (f"{VLLM} --load-format sharded_state", "the load format sharded_state"),
        (f"{VLLM} --model-share-config.peers 127.0.0.1:1", "peers"),
        (f"{VLLM} --monokernel", "--monokernel"),
        (f"{VLLM} -dp 2", "data-parallel"),
        (f"VLLM_HUMMING_USE_F16_ACCUM=1 {VLLM}", "VLLM_HUMMING"),
        (f"{SGLANG} --ep-num-redundant-experts 0 --weight-cache-mode off", ""),
        (f"{SGLANG} --enable-memory-saver", "new weights"),
        (f"{SGLANG} --load-format remote_instance", "the load format remote_instance"),
        (f"{SGLANG} --tp 2 --attn-dp-size 2", "data-parallel"),
    ],
)
def test_a_command_shows_where_no_other_backend_may_be_advised(command, reason):
    why = read_command([command]).flags.deployment.why_fixed
    assert reason in why and bool(why) == bool(reason)


@pytest.mark.parametrize(
    ("command", "requests"),
    [
        (f"{VLLM} --max-num-seqs 16", 16),
        (f"""{VLLM} --max-num-seqs 16 --kv-transfer-config '{{"kv_role": "kv_producer"}}'""", 0),
        (f"{SGLANG} --max-running-requests 16", 16),
        (f"{SGLANG} --max-running-requests 16 --disaggregation-mode prefill", 0),
    ],
)
def test_a_pools_purpose_is_read_from_the_engines_own_flag(command, requests):
    assert read_command([command]).target.deployment.requests == requests


def test_the_former_variable_is_ignored_with_a_warning_and_stops_no_server(caplog):
    former = load_settings(listed=True, environ={"MOE_AUTOTUNE_BACKEND": "best"})
    assert former == load_settings(listed=True, environ={})
    assert "ignoring MOE_AUTOTUNE_BACKEND" in caplog.text

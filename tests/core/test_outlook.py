"""`plan` for one engine and GPU, and the parts of `doctor` that need neither."""

import json
import os
import shlex
import sys

import pytest

import moe_autotune
from moe_autotune.commands.doctor import Diagnosis, Finding
from moe_autotune.records import Ban
from moe_autotune_vllm.description import DESCRIPTION
from tests.core.test_model_configs import COMPRESSED, FP8, GPTQ, QWEN
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, WINNER, decision

STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
DYNAMIC = COMPRESSED["config_groups"]["a"] | {
    "input_activations": {"num_bits": 8, "type": "float", "dynamic": True}
}


@pytest.fixture
def model(tmp_path, cache):
    def model(quantization=None, **changes):
        (tmp_path / "a model").mkdir(exist_ok=True)
        config = QWEN | changes | {"quantization_config": quantization}
        (tmp_path / "a model/config.json").write_text(json.dumps(config))
        return tmp_path / "a model"

    return model


@pytest.mark.parametrize(
    ("engine", "device", "quantization", "options", "backend", "tuned"),
    [
        ("vllm", "h100", None, {}, "flashinfer_cutedsl", False),
        ("vllm", "NVIDIA L40S", None, {}, "triton", True),
        ("vllm", "h200_sxm", FP8, {"tp": 2}, "triton", True),
        ("vllm", "H200", FP8, {"ep": 2}, "flashinfer_cutlass", False),
        ("vllm", "A100", FP8, {}, "marlin", True),
        ("vllm", "H100", STATIC, {}, "flashinfer_cutlass", False),
        ("vllm", "H100", COMPRESSED | {"config_groups": {"a": DYNAMIC}}, {}, "cutlass", False),
        ("vllm", "H100", None, {"quantization": "fp8"}, "triton", True),
        ("vllm", "H100", GPTQ, {"quantization": "gptq_marlin"}, "humming", False),
        ("sglang", "H100", None, {}, "triton", True),
        ("sglang", "B200", FP8, {}, "flashinfer_trtllm", False),
        ("sglang", "H100", {"quant_algo": "NVFP4"}, {}, "marlin", True),
    ],
)
def test_the_default_backend_decides_the_next_command(
    model, engine, device, quantization, options, backend, tuned
):
    outlook = moe_autotune.plan(
        model(quantization), engine=engine, device=device, **options
    ).outlook
    assert (outlook.backend, outlook.tuned) == (backend, tuned)
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    best = [] if tuned else ["--moe-backend", "best"]
    expected = ["moe-autotune", "tune", str(model()), "--engine", engine, *flags, *best]
    assert shlex.split(outlook.next_command) == [
        *expected,
        "--cache",
        os.environ["MOE_AUTOTUNE_CACHE"],
    ]


@pytest.mark.parametrize(
    ("quantization", "flags", "why"),
    [
        (None, "--device MI300X", "covers only A100"),
        ({"quant_method": "mxfp8"}, "--device H100", "has no entry for this layer"),
        (GPTQ, "--device H100 --quantization moe_wna16", "moe_wna16 may change it"),
    ],
)
def test_outside_its_table_the_backend_is_unknown(run, model, quantization, flags, why):
    out = run("plan", model(quantization), "--engine", "vllm", *flags.split()).out
    assert "Backend   unknown: " in out and why in out and "Next      moe-autotune doctor" in out


@pytest.mark.parametrize(
    ("version", "nearest"),
    [("0.35.1", "0.35.0"), ("0.30.0", "0.35.0"), ("0.37.0rc1", "0.36.0"), ("v0.36.0+cu130", "")],
)
def test_an_unchecked_release_gets_the_nearest_answer_as_unconfirmed(run, model, version, nearest):
    asked = "--engine", "vllm", "--device", "L40S", "--engine-version", version
    out = run("plan", model(), *asked).out
    assert f"Backend   triton, by the defaults of vllm {nearest}" in out
    assert (f"this is unconfirmed for {version}" in out) == ("unconfirmed" in out) == bool(nearest)


def test_plan_names_its_table_and_gives_the_roofline(run, model):
    asked = "plan", model(), "-tp", 2, "--engine", "vLLM", "--device", "L40S"
    out = run(*asked, "--engine-version", "0.35").out
    assert "triton, by the defaults of vllm 0.35.0; the plugin tunes it" in out
    assert "Bundled   unknown: vllm 0.35 is not installed here" in out
    least = json.loads(run(*asked, "--json").out)["outlook"]["roofline_ms"]
    # One token reads eight experts' three matrices, at 864 GB/s.
    assert least["1"] == pytest.approx(8 * 3 * 2048 * 384 * 2 / 864e6)


def test_the_buckets_follow_the_engines_limits_and_its_stock(model):
    def buckets(engine, device, **options):
        return moe_autotune.plan(model(), engine=engine, device=device, **options).buckets

    assert [max(buckets("vllm", gpu)) for gpu in ("A100", "H100", "B200")] == [2048, 8192, 16384]
    assert 12 in buckets("sglang", "H100") and 12 not in buckets("vllm", "H100")
    # vLLM's default Triton config changes above 512 tokens, so 600 cannot share that bucket.
    assert 600 in buckets("vllm", "L40S", max_tokens=600)
    assert 600 not in buckets("vllm", "H100", max_tokens=600)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device H100", "add --engine vllm or sglang"),
        ("--engine trt", "'trt' is no engine"),
        ("--engine vllm --quantization awq", "--quantization awq is not known; use fp8"),
        ("--engine vllm --tp 2 --ep 2", "use --tp 4, or --ep 4 alone"),
    ],
)
def test_a_server_that_cannot_be_is_refused(run, model, flags, cause):
    assert cause in run("plan", model(), *flags.split()).error


@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        ("sglang", {"model_type": "dbrx"}),
        ("sglang", {"model_type": "deepseek_vl_v2", "use_mla": False}),
        ("sglang", {"model_type": "mixtral", "quantization": {"quant_algo": "FP8"}}),
        ("vllm", {"model_type": "inkling2"}),
    ],
)
def test_a_model_that_the_plugin_cannot_reach_gets_no_command(run, model, engine, changes):
    out = run("plan", model(**changes), "--engine", engine, "--device", "H100").out
    assert "does not tune it" in out and "Next      nothing" in out


def test_doctor_leads_with_problems_and_counts_the_hook_points(run, monkeypatch):
    findings = [Finding("hook", "ok", f"name{n}") for n in range(43)]
    findings += [Finding("a", "ok", "x"), Finding("b", "note", "y"), Finding("c", "fail", "z")]
    monkeypatch.setattr("moe_autotune.api.doctor", lambda *_, **__: Diagnosis(findings))
    lines = [line.split()[:3] for line in run("doctor").out.splitlines()]
    assert lines == [["fail", "c", "z"], ["warn", "b", "y"], ["ok", "a", "x"], ["ok", "hook", "43"]]


def test_doctor_says_why_mode_use_would_run_on_stock(run, monkeypatch):
    monkeypatch.setenv("MOE_AUTOTUNE_MODE", "use")
    assert "does not exist, and mode `use` never tunes" in run("doctor").out
    assert "holds no winner, and" in run("doctor", records=[]).out
    banned = [decision(), Ban(ENVIRONMENT, MIXTRAL, WINNER, NOW)]
    assert "only winners that are banned" in run("doctor", records=banned).out


def test_the_version_is_printed(run):
    ended = run("--version")
    assert (ended.out, ended.error) == (f"moe-autotune {moe_autotune.__version__}\n", None)


def test_an_engine_without_torch_is_told_what_to_install(run, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(
        "moe_autotune.offline.installed.choose_engine", lambda asked="": DESCRIPTION
    )
    assert run("tune", model()).error.endswith("install moe-autotune[torch]")

"""Command lines as operators write them: `plan` is right, or says that it does not know."""

import dataclasses
import http.server
import json
import shlex
import subprocess
import threading

import pytest

from moe_autotune.commands.plan.gain import expected_gains
from moe_autotune.offline.server_command import read_command
from moe_autotune.records import OWN_KERNELS, LayerShape
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache
from tests import ROOT
from tests.core import test_server_command
from tests.samples import ENVIRONMENT, STOCK, decision

QWEN = json.loads((ROOT / "benchmarks/models/qwen3-30b-a3b/config.json").read_text())
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "bf16": QWEN,
    "fp8": QWEN | {"quantization_config": FP8, "moe_intermediate_size": 1024},
    "gelu": QWEN | {"hidden_act": "gelu_pytorch_tanh"},
    "narrow": QWEN
    | {"model_type": "qwen3_next", "quantization_config": FP8, "moe_intermediate_size": 1024}
    | {"shared_expert_intermediate_size": 512},
}
plan = test_server_command.plan
SGLANG = "python -m sglang.launch_server --model"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in MODELS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    (tmp_path / "lora.yaml").write_text("enable-lora: true\n")


@pytest.mark.parametrize(
    ("command", "backend", "weights"),
    [
        ("VLLM_USE_DEEP_GEMM=1 vllm serve fp8", "deep_gemm", "fp8_block"),
        ("VLLM_MOE_USE_DEEP_GEMM=1 VLLM_USE_DEEP_GEMM=0 vllm serve fp8", "triton", "fp8_block"),
        ("VLLM_USE_DEEP_GEMM=1 vllm serve fp8 --moe-backend triton", "triton", "fp8_block"),
        ("vllm serve bf16 --quantization-config.moe fp8_per_block", "triton", "fp8_block"),
        ("vllm serve gelu", "flashinfer_cutedsl", ""),
        ("vllm serve bf16 --dtype float16", "flashinfer_cutedsl", ""),
        ("vllm serve --port 8000 bf16", "flashinfer_cutedsl", ""),
        ("vllm serve bf16 --enable-lora --disable-lora", "flashinfer_cutedsl", ""),
        ("vllm serve bf16 --config lora.yaml --disable-lora", "flashinfer_cutedsl", ""),
        (
            "env VLLM_BATCH_INVARIANT=1 env -u VLLM_BATCH_INVARIANT vllm serve fp8",
            "triton",
            "fp8_block",
        ),
        ("sglang serve bf16", "triton", ""),
        ("uv run --with x vllm serve fp8", "triton", "fp8_block"),
    ],
)
def test_the_backend_and_the_weights_are_the_engines(plan, command, backend, weights):
    made = plan(command)
    assert (made["outlook"]["backend"], made["quantization"]) == (backend, weights)
    assert not made["left_alone"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm serve bf16 --cpu-offload-gb 35", "offloaded"),
        ("vllm serve bf16 --config lora.yaml", "LoRA"),
        (f"SGLANG_ENABLE_DETERMINISTIC_INFERENCE=True {SGLANG} bf16", "deterministic"),
        ("/usr/bin/env VLLM_BATCH_INVARIANT=1 vllm serve bf16", "INVARIANT"),
        ("nohup env VLLM_BATCH_INVARIANT=1 vllm serve bf16", "INVARIANT"),
        ("env -u FOO VLLM_BATCH_INVARIANT=1 vllm serve bf16", "INVARIANT"),
        ("sudo -E VLLM_BATCH_INVARIANT=1 vllm serve bf16", "INVARIANT"),
        ("bash -lc 'VLLM_BATCH_INVARIANT=1 exec vllm serve bf16'", "INVARIANT"),
        ("docker run -it -e VLLM_BATCH_INVARIANT=1 vllm/vllm-openai:v1 bf16", "INVARIANT"),
    ],
)
def test_a_server_that_is_left_alone_is_known_through_its_wrappers(plan, command, cause):
    assert cause in plan(command)["left_alone"]


def test_the_limits_of_a_batch_decide_the_buckets(plan):
    assert len(plan("vllm serve fp8 --max-num-seqs 8")["buckets"]) == 14
    assert max(plan("vllm serve bf16 --max-num-batched-tokens 25.6k")["buckets"]) == 25600


def test_a_split_that_another_layer_refuses_is_refused(plan):
    assert "shared expert's 64 rows on a rank split a block" in plan("vllm serve narrow -tp 8")
    assert plan("vllm serve narrow -tp 4")["notes"] == []
    assert "may refuse" in plan(f"{SGLANG} narrow --tp 8")["notes"][-1]


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("VLLM_FP8_MOE_REQUANT=1 vllm serve fp8", "VLLM_FP8_MOE_REQUANT"),
        ("vllm serve fp8 --enable-dbo", "--enable-dbo"),
        ("vllm serve fp8 --a-later-flag 3", "--a-later-flag"),
        (f"SGLANG_FORCE_FP8_MARLIN=1 {SGLANG} fp8", "SGLANG_FORCE_FP8_MARLIN"),
        (f"{SGLANG} fp8 --enable-paged-experts", "--enable-paged-experts"),
    ],
)
def test_what_may_change_the_answer_and_is_not_understood_is_named(plan, command, word):
    (note,) = plan(f"{command} --port 1234")["notes"]
    assert word in note and "may not hold" in note and "--port" not in note


def test_a_container_gets_a_plan_and_the_way_to_tune_in_its_image(plan, run, cache):
    command = "docker run --gpus all -p 1:1 --ipc=host vllm/vllm-openai --model bf16 -tp 2"
    made = plan(command)
    assert made["tp_size"] == 2 and shlex.split(made["next_command"]) == [
        *shlex.split("docker run --gpus all -p 1:1 --ipc=host --entrypoint moe-autotune"),
        *("vllm/vllm-openai", "tune", "--cache", str(cache), "--"),
        *shlex.split("vllm serve --model bf16 -tp 2"),
    ]
    for verb in ("tune", "doctor", "ab"):
        assert "docker would not pass our variables" in run(verb, "--", *command.split()).error


def test_no_wrapper_overrides_the_variables_that_we_give():
    server = read_command(["nohup /usr/bin/env -u MOE_AUTOTUNE_PIN MOE_AUTOTUNE=1 vllm serve bf16"])
    assert server.line({"MOE_AUTOTUNE": "0"}) == "MOE_AUTOTUNE=0 nohup vllm serve bf16"


def test_another_programs_words_stay_as_they_are():
    command = "uv run --with vllm==0.36.0 vllm serve bf16"
    assert shlex.split(read_command([command]).line()) == command.split()


def test_a_printed_command_gives_the_same_words_when_it_is_pasted(run):
    words = ["vllm", "serve", "bf16", "--chat-template", "a\n\t'b' \\n \x1b[2J é\n"]
    text = run("plan", "--device", "H100", "--", *words).out
    line = text.partition("Next ")[2].splitlines()[0].partition(" -- ")[2]
    pasted = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True)
    assert pasted.split("\0")[:-1] == words and "\x1b" not in text


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["vllm serve bf16 --served-model-name it's"], "quotation"),
        (["vllm serve bf16 >log &"], "'>' in the server's command is for a shell"),
        (["vllm", "serve", "bf16", "2>&1"], "is for a shell"),
    ],
)
def test_what_is_for_a_shell_is_refused_in_one_line(run, given, cause):
    error = run("plan", "--", *given).error
    assert cause in error and "\n" not in error


@pytest.fixture
def hub():
    """A local Hub with one gated model, whose revision `v2` has fewer experts."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_old = "/v2/" in self.path
            self.body = json.dumps(QWEN | ({"num_experts": 16} if is_old else {})).encode()
            status = 200 if self.path.endswith("/config.json") else 404
            self.send_response(status if "secret-1234" in str(self.headers) else 401)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", str(int(is_old)) * 40)
            self.send_header("ETag", f'"{is_old}"')
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"HF_ENDPOINT=http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_commands_own_hub_settings_are_used(plan, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    start = f"{hub} HF_HOME={tmp_path}/home"
    assert "did not give its config" in plan(f"{start} vllm serve org/gated")
    assert plan(f"{start} HF_TOKEN=secret-1234 vllm serve org/gated")["num_experts"] == 128
    old = plan(f"{start} vllm serve org/gated --hf-token secret-1234 --revision v2")
    assert old["num_experts"] == 16 and "secret-1234" not in json.dumps(old)
    assert (tmp_path / "home/hub/models--org--gated").is_dir()


def test_the_expected_gain_is_near_the_h100s_and_is_given_only_where_it_was_fitted(plan, run):
    deepseek = LayerShape(
        256, 8, 7168, 2048, "bfloat16", quantization="fp8_block", quant_block=128, tp_size=8
    )
    gains = expected_gains("H100", deepseek, ["decode", "grouped"])
    assert [gains[t] for t in (1, 4, 32, 8192)] == pytest.approx([2.14, 1.29, 1.01, 1.24], rel=0.2)
    assert expected_gains("A100", deepseek, ["decode"]) == {}
    assert (
        plan("vllm serve bf16 --moe-backend flashinfer_trtllm")["outlook"]["expected_gains"] == {}
    )
    assert "an estimate" in run("plan", "--device", "H100", "--", "vllm serve bf16").out


def test_tune_is_suggested_until_our_kernels_are_decided_too(plan, cache):
    command, shape = (
        "vllm serve bf16 --moe-backend triton",
        LayerShape(128, 8, 2048, 768, "bfloat16"),
    )
    theirs = dataclasses.replace(ENVIRONMENT, engine_version="0.36.0")
    ours = dataclasses.replace(theirs, kernel_hash=f"{theirs.kernel_hash}+{OWN_KERNELS} 1")
    for environment in (theirs, ours):
        assert plan(command)["next_command"].startswith("moe-autotune tune")
        scope = {"environment": environment, "shape": shape, "winner": STOCK}
        update_cache(cache, Cache(decision(tokens, **scope) for tokens in plan(command)["buckets"]))
    assert plan(command)["next_command"] == f"MOE_AUTOTUNE=1 MOE_AUTOTUNE_CACHE={cache} {command}"


def test_a_file_of_other_knobs_is_called_another_kernels(run, tmp_path):
    (file := tmp_path / "tuned.json").write_text('{"1": {"block_m": 8, "stages": 3}}')
    assert all("another kernel's file" in run(verb, file).error for verb in ("show", "import"))


@pytest.mark.parametrize(("usual", "odd"), [("0.5", "1,234"), ("0,5", "1.234")])
def test_a_latency_with_the_other_decimal_mark_is_refused(run, tmp_path, usual, odd):
    head = "framework;version;device;op_name;kernel_source;moe_dtype;num_tokens;hidden_size;"
    head += "inter_size;topk;num_experts;moe_tp_size;moe_ep_size;distribution;latency"
    rows = (f"VLLM;1;H100;moe;k;fp8;{t};64;64;2;8;1;1;x;{ms}" for t, ms in ((1, usual), (2, odd)))
    (file := tmp_path / "rows.csv").write_text("\n".join([head, *rows]))
    assert "line 3, column 15 (latency)" in run("show", file).error

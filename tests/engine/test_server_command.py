"""From a server's command line to its layers: `plan` and `tune` against the real server."""

import json
import shlex
from dataclasses import replace

import pytest

import moe_autotune
from moe_autotune.commands.demo.model import write_model
from moe_autotune.records import ModelName
from moe_autotune.store.file import read_cache
from tests.engine.checkpoints import write_with_fp8_experts
from tests.engine.engine import NAME, driver
from tests.engine.harness import ON, start
from tests.engine.test_workbench import command

LAUNCH = {
    "vllm": "vllm serve {model} --moe-backend triton --max-num-batched-tokens 16 --max-num-seqs 2",
    "sglang": "python -m sglang.launch_server --model-path {model} --chunked-prefill-size 16"
    " --moe-runner-backend triton",
}[NAME]
TWO, MORE = {"ranks": 2}, {"num_experts_per_tok": 3}
CASES = {
    # The model, vLLM's flags, SGLang's flags, and the same as the test driver's options.
    "plain": ("mixtral", "", "", {}),
    "shared experts": ("deepseek", "", "", {}),
    "TP": ("mixtral", "-tp 2", "--tp 2", TWO),
    "TP in full": ("deepseek", "--tensor_parallel_size=2", "--tensor-parallel-size=2", TWO),
    "EP": ("mixtral", "-tp 2 -ep", "--tp 2 --ep 2", TWO | {"ep": True}),
    "DP": ("mixtral", "-dp 2", "--tp 2 --attn-dp-size 2", TWO | {"dp": True}),
    "DP and EP": (
        *("mixtral", "-dp 2 --enable-expert-parallel", "--tp 2 --attn-dp-size 2 --ep-size 2"),
        TWO | {"dp": True, "ep": True},
    ),
    "a dtype": ("mixtral", "--dtype bfloat16", "--dtype bfloat16", {"dtype": "bfloat16"}),
    "a quantization": ("fp8", "-q fp8", "--quantization fp8", {"quantization": "fp8"}),
    "a config file": ("mixtral", "--config {file}", "--config {file}", TWO),
    "overrides": (
        *("mixtral", "--hf-overrides {more}", "--json-model-override-args {more}"),
        {"hf_overrides": MORE}
        if NAME == "vllm"
        else {"json_model_override_args": json.dumps(MORE)},
    ),
    "a draft model": (
        "mixtral",
        "--speculative-config.model {model} --speculative-config.num_speculative_tokens 1",
        "--speculative-algorithm STANDALONE --speculative-draft-model-path {model} "
        "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 2",
        {"draft": True},
    ),
}
QUICK = "DP and EP", "a config file"


@pytest.mark.parametrize(
    "case", [c if c in QUICK else pytest.param(c, marks=pytest.mark.full) for c in CASES]
)
def test_plan_and_tune_find_the_shape_that_the_server_builds(models, tmp_path, case):
    kind, *flags, options = CASES[case]
    if kind == "fp8":
        write_model("deepseek", tmp_path / "plain", moe_intermediate_size=128)
        model = write_with_fp8_experts(tmp_path / "plain", tmp_path / "fp8")
    else:
        model = models(kind)
    (file := tmp_path / "server.yaml").write_text("tensor-parallel-size: 2\n")
    line = f"{LAUNCH} {flags[NAME == 'sglang']}"
    words = shlex.split(line.format(model=model, file=file, more=shlex.quote(json.dumps(MORE))))

    options = driver.draft(model) if options.get("draft") else options
    counting = ON | {"MOE_AUTOTUNE_MODE": "observe", "MOE_AUTOTUNE_BUDGET": "2"}
    started = start(model, tmp_path / "server", counting, **options)
    (built,) = {each.shape for each in started.cache.read(ModelName)}

    code, out, log = command(tmp_path, "tune", "--tokens", 1, "--json", "--", *words)
    assert code == 0, log
    assert {each.shape for each in read_cache(tmp_path / "cache.msgpack").read(ModelName)} == {
        built
    }
    assert json.loads(out)["command"].endswith(f"KERNELS=engine {shlex.join(words)}")
    # Only an engine's own layer can tell whether shared experts are fused.
    planned = moe_autotune.plan(words, cache=tmp_path / "none").shape
    assert planned == replace(built, fused_shared=0)


def test_doctor_takes_a_command_and_under_strict_asks_for_a_race(mixtral, tmp_path):
    check = "doctor", "--strict", "--", *LAUNCH.format(model=mixtral).split()
    assert "triton has no backend race for" in command(tmp_path, *check, variables=ON)[0]
    code, _, log = command(tmp_path, *check, "--no-such-flag")
    assert "refuses the server's flags" in code and "--no-such-flag" in log

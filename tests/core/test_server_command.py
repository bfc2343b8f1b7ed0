"""A server's own command line, as `plan` reads it without the engine."""

import json
import shlex
import subprocess

import pytest

import moe_autotune
from moe_autotune.offline.server_command import read_command, serving_variables
from moe_autotune.settings import Settings
from tests import ROOT

MODEL = ROOT / "benchmarks/models/mixtral-8x7b"
VLLM, SGLANG = f"vllm serve {MODEL}", f"python3 -m sglang.launch_server --model-path {MODEL}"


@pytest.fixture
def plan(run):
    def plan(command, *options):
        ended = run("plan", "--device", "H100", "--json", *options, "--", *shlex.split(command))
        return ended.error or json.loads(ended.out)

    return plan


@pytest.mark.parametrize(
    ("command", "tp", "ep", "largest"),
    [
        (VLLM, 1, 1, 8192),
        (f"vllm serve -tp 2 {MODEL}", 2, 1, 8192),
        (f"vllm serve -tp 2 -ep {MODEL}", 1, 2, 8192),
        (f"{VLLM} --tensor_parallel_size=4 --max-num-batched-tokens 2K", 4, 1, 2048),
        (f"{VLLM} -tp 2 -dp 2 --max-num-batched-tokens 1024", 4, 1, 2048),
        (f"{VLLM} -tp 2 -dp 4 -ep -pp 2 --max-num-batched-tokens 512", 1, 8, 2048),
        (f"{VLLM} -tp 2 -ep --no-enable-expert-parallel -tp 4", 4, 1, 8192),
        (
            f"env A=1 /opt/bin/python -m vllm.entrypoints.openai.api_server --model {MODEL}",
            1,
            1,
            8192,
        ),
        (f"{SGLANG} --tp 8 --ep 8", 1, 8, 8192),
        (f"{SGLANG} --tp-size=8 --expert-parallel-size 2 --chunked-prefill-size -1", 4, 2, 16384),
        (f"{SGLANG} --tp 2 --dp 4", 2, 1, 8192),
        (f"sglang serve {MODEL} --tp 8 --dp 8 --enable-dp-attention", 8, 1, 8192),
    ],
)
def test_the_flags_mean_what_they_do_to_the_engine(plan, command, tp, ep, largest):
    made = plan(command)
    assert (made["tp_size"], made["ep_size"], max(made["buckets"])) == (tp, ep, largest)
    assert not made["left_alone"]


def test_a_config_file_gives_flags_and_the_command_line_overrides_it(plan, tmp_path):
    file = tmp_path / "server.yaml"
    file.write_bytes(
        f"\ufeffmodel: {MODEL}\r\ntensor_parallel_size: 2\r\ndtype: half\r\nport: 1\r\n"
        "enable-expert-parallel: false\r\nhf-overrides: {num_local_experts: 16}\r\n".encode()
    )
    made = plan(f"vllm serve -tp 4 --config {file} --gpu-memory-utilization 0.9")
    assert (made["tp_size"], made["dtype"], made["num_experts"]) == (4, "float16", 16)
    assert made["passed_over"] == ["--port", "--gpu-memory-utilization"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{VLLM} -dp 8 -ep --all2all-backend deepep_low_latency", "by deepep_low_latency"),
        (f"{VLLM} -tp 8 -ep --enable-eplb --eplb-config.num_redundant_experts 8", "EPLB"),
        (f"VLLM_BATCH_INVARIANT=1 {VLLM}", "one config for all"),
        (f"{SGLANG} --tp 8 --moe-a2a-backend deepep", "by deepep"),
        (f"{SGLANG} --tp 8 --ep 8 --enable-eplb --ep-num-redundant-experts 8", "EPLB"),
        (f"{SGLANG} --lora-paths a b", "LoRA"),
        (f"{SGLANG} --cuda-graph-persistence load", "restored graphs"),
    ],
)
def test_a_server_that_would_be_left_alone_is_not_sent_to_tune(plan, run, command, cause):
    made = plan(command)
    assert (
        cause in made["left_alone"] and not made["next_command"] + made["outlook"]["next_command"]
    )
    assert not made["outlook"]["tuned"] and cause in run("tune", "--", *command.split()).error


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{SGLANG} --ep 8", "--tp 1 counts all of a server's GPUs"),
        (f"{SGLANG} --tp 16 --ep 16", "does not divide the number of experts"),
        (f"{VLLM} -tp 7", "32 attention heads among 7"),
        (f"{VLLM} -tp two", "must be a whole number"),
        (f"{VLLM} -tp", "needs a value"),
        (f"{VLLM} --hf-overrides {{a}}", "must be a JSON object"),
        (f"{VLLM} -tp 2 --enable-eplb", "needs --enable-expert-parallel"),
        (f"{SGLANG} --tp 8 --ep 2 --moe-dp-size 2", "to equal --tp"),
        ("vllm serve -tp 2", "names no model"),
        (f"trtllm-serve {MODEL}", "starts no server that we know"),
    ],
)
def test_a_command_that_the_engine_would_refuse_is_refused(plan, command, cause):
    assert cause in plan(command)


def test_our_own_layout_options_do_not_mix_with_a_command(plan):
    assert "leave out --tp" in plan(VLLM, "--tp", 2)


def test_a_product_of_tp_and_ep_is_pointed_out(cache):
    assert "stands for 8 GPUs" in moe_autotune.plan(MODEL, tp=2, ep=4).notes[-1]


def test_every_suggested_command_keeps_the_cache_and_the_workload(plan, cache):
    ours = ["--cache", str(cache), "--workload", "my pool"]
    command = f"A='b c' {VLLM} --moe-backend triton"
    made = plan(command, *ours)
    assert made["next_command"] == f"{shlex.join(['moe-autotune', 'tune', *ours])} -- {command}"
    assert (made["outlook"]["backend"], made["outlook"]["tuned"]) == ("triton", True)
    older = moe_autotune.plan(MODEL, engine="vllm", device="H100", workload="my pool")
    assert shlex.split(older.outlook.next_command)[-4:] == ours


@pytest.mark.parametrize(
    "command",
    [
        f"""{VLLM} --additional-config '{{"moe_autotune": {{"cache": "/a/b"}}}}'""",
        f"{SGLANG} --moe-autotune --moe-autotune-cache /a/b",
        f"MOE_AUTOTUNE_CACHE=/a/b {VLLM}",
    ],
)
def test_the_cache_is_the_one_that_the_server_would_use(cache, command):
    server = read_command([command])
    assert str(server.settings(None, "").cache) == "/a/b"
    if server.flags.settings:
        with pytest.raises(moe_autotune.AutotuneError, match="leave out --cache"):
            server.settings(cache, "")


def test_the_line_to_serve_with_is_the_users_text_to_a_shell(tmp_path):
    words = ["printf", "%s\\n", "vllm", "serve", "a model", "--x", '{"a": "$(b); \'c\'"}']
    line = read_command(words).line(serving_variables(Settings(tmp_path / "a b", workload="$w")))
    assert subprocess.check_output(["sh", "-c", line], text=True).splitlines() == words[2:]
    assert "MOE_AUTOTUNE_WORKLOAD='$w'" in line

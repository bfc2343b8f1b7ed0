"""No command prints a secret, and a printed line still gives the server its secrets."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import moe_autotune
from moe_autotune.commands import tune
from moe_autotune.offline.server_command import read_command
from tests import ROOT
from tests.samples import MIXTRAL

MODEL = ROOT / "benchmarks/models/mixtral-8x7b"
VLLM, SGLANG = f"vllm serve {MODEL}", f"sglang serve {MODEL} --tp 1"
COMMANDS = [
    f"HF_TOKEN=hush1 {VLLM} --hf-token hush2 --api-key hush3 hush4",
    f"env VLLM_API_KEY='hush $1' {VLLM} --hf_token=hush2 --api-k hush3==",
    f"AWS_SECRET_ACCESS_KEY=hush1 https_proxy=http://me:hush2@proxy nice {VLLM}",
    f"""{VLLM} --model-loader-extra-config '{{"s3_secret_access_key": "hush1"}}'""",
    f"{SGLANG} --api-key=hush1 --admin-api-key hush2 --ssl-keyfile-password hush3",
]


@pytest.fixture(autouse=True)
def no_secrets_of_the_host(monkeypatch):
    for name in ("HF_TOKEN", "API_KEY"):
        monkeypatch.delenv(name, raising=False)


def pasted(line, variables):
    """Returns the words that a shell makes of the line, or None if it refuses the line."""
    script = ["sh", "-c", f"printf '%s\\n' {line}"]
    ended = subprocess.run(script, env=os.environ | variables, capture_output=True, text=True)
    return None if ended.returncode else ended.stdout.splitlines()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("options", [(), ("--json",)])
def test_plan_and_tune_print_their_lines_without_secrets(run, monkeypatch, command, options):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(tune, "tune", lambda *_: [tune.Tuned(MIXTRAL, "H100", 0)])
    for ours in (("plan", "--device", "H100"), ("tune",)):
        ended = run(*ours, *options, "--", *shlex.split(command))
        assert not ended.error and ":?}" in ended.out and "hush" not in ended.out + ended.err


@pytest.mark.parametrize("command", COMMANDS)
def test_a_pasted_line_takes_each_secret_from_its_variable_and_stops_without_it(command):
    server = read_command([command])
    variables = {name: secret for secret, name in server.secrets.items()}
    assert pasted(server.line(), variables) == shlex.split(command.removeprefix("env "))
    assert pasted(server.line(), {}) is None


def test_a_variable_that_holds_the_secret_is_used_and_one_that_holds_another_is_not(monkeypatch):
    monkeypatch.setenv("MY_KEY", "hush1")
    monkeypatch.setenv("HF_TOKEN", "another")
    line = read_command([f"{VLLM} --api-key hush1 --hf-token hush2"]).line()
    assert line == VLLM + ' --api-key "${MY_KEY:?}" --hf-token "${HF_TOKEN_2:?}"'


def test_what_is_no_secret_stays_readable(run):
    command = (
        f"HF_HUB_DISABLE_IMPLICIT_TOKEN=1 vllm serve {MODEL} --api-key hush --tokenizer t "
        "--max-num-batched-tokens 64 --ssl-keyfile k.pem --bucket-time-to-first-token 0.5"
    )
    printed = json.loads(run("plan", "--json", "--", *command.split()).out)["next_command"]
    assert printed.endswith(command.replace("hush", '"${API_KEY:?}"'))


@pytest.mark.parametrize(
    "arguments",
    [
        ["plan", "--", "serve", "--api-key", "hush"],
        ["plan", "--", "serve --api-key 'hush"],
        ["plan", "HF_TOKEN=hush"],
        ["plan", "vllm", "serve", MODEL, "--api-key=hush"],
        [
            "plan",
            "--",
            "vllm",
            "serve",
            "--api-key",
            "one",
            "--port",
            "hush1",
            "--api-key",
            "hush1",
        ],
        ["ab", "--starts", "HF_TOKEN=hush"],
    ],
)
def test_an_error_has_no_secret(run, monkeypatch, arguments):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    ended = run(*arguments)
    assert ended.error and "hush" not in ended.error + ended.out + ended.err


def test_an_error_of_the_python_functions_has_no_secret():
    with pytest.raises(moe_autotune.AutotuneError, match=r"'serve --api-key \*\*\*' starts no"):
        moe_autotune.plan(["serve", "--api-key", "hush"])


def test_what_an_engines_parser_prints_has_no_secret(run, monkeypatch):
    def refuse(words, **_):
        print("unrecognized arguments:", *words[-2:], file=sys.stderr)
        return []

    monkeypatch.setattr("moe_autotune.api.tune", refuse)
    assert "--hf-token ***" in run("tune", "--", *SGLANG.split(), "--hf-token", "hush").err

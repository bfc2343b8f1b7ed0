"""The commands that need no engine run without torch and Triton, which only an extra installs."""

import json
import re
import subprocess
import sys
import tomllib

from moe_autotune.records import StockRange
from moe_autotune.store.cache import Cache
from tests import ROOT
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, STOCK, decision, measurement

WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, triton=None)
from moe_autotune import cli
for line in json.loads(sys.argv[1]):
    sys.argv[1:] = line.split()
    try:
        cli.main()
    except SystemExit as ended:
        print("ended", line, "with", ended.code or 0)
"""
WORKING = [
    *("plan m --engine vllm --device H100", "latency m --tokens 16", "show", "compare"),
    *("export -o a.csv", "convert a.csv a.parquet", "show a.parquet", "report -o r.html"),
    *("export --format vllm -o out", "import out", "cache verify", "cache merge c", "cache prune"),
]
NEEDING_AN_ENGINE = ["tune m", "doctor m", "demo"]


def test_torch_and_triton_are_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not {re.split("[<>=]", each)[0] for each in project["dependencies"]} & {
        "torch",
        "triton",
    }
    assert project["optional-dependencies"].keys() >= {"torch", "vllm", "sglang"}


def test_every_command_works_without_them_or_names_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "m").symlink_to(ROOT / "benchmarks/models/mixtral-8x7b")
    stock = StockRange(ENVIRONMENT, MIXTRAL, "E=8,N=14336,device_name=A.json", 1, 64, STOCK, NOW)
    records = [decision(), measurement(), measurement(tuned=False), stock]
    (tmp_path / "c").write_bytes(Cache(records).to_bytes())
    monkeypatch.setenv("MOE_AUTOTUNE_CACHE", str(tmp_path / "c"))
    command = [sys.executable, "-c", WITHOUT_TORCH, json.dumps(WORKING + NEEDING_AN_ENGINE)]
    out = subprocess.check_output(command, cwd=tmp_path, text=True)
    endings = dict(re.findall(r"^ended (.*?) with (.*)", out, re.MULTILINE))
    assert {line: endings[line] for line in WORKING} == dict.fromkeys(WORKING, "0")
    assert all(re.search("vllm.* install", endings[line], re.I) for line in NEEDING_AN_ENGINE)

"""A folder as a user of commit c253738 might have left it: its cache, and made-up inputs."""

import json
import pkgutil
import shlex
import shutil
import signal
import sys
import time
import tomllib
from pathlib import Path

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

CACHE = Path(__file__).parent / "golden/c253738.msgpack"
WRITTEN_AT = 1_790_000_000.0
H100 = "NVIDIA H100 80GB HBM3"
VLLM_FILE = "E=8,N=14336,device_name=NVIDIA_H100_80GB_HBM3.json"
COLUMNS = (
    "framework,version,device,op_name,kernel_source,moe_dtype,num_tokens,hidden_size,inter_size,"
    "topk,num_experts,moe_tp_size,moe_ep_size,distribution,latency"
)
SHAPE = {
    "num_experts": 8,
    "topk": 2,
    "hidden_size": 4096,
    "inter_size": 14336,
    "dtype": "bfloat16",
    "activation": "silu",
    "gated": True,
    "bias": False,
    "quantization": "",
    "quant_block": 0,
    "tp_size": 1,
    "ep_size": 1,
    "quant_detail": "",
    "fused_shared": 0,
}
VERSIONS = {"engine": "vllm", "engine_version": "0.35.0", "triton_version": "3.8.0", "device": H100}
LEGEND = "(num_tokens, num_experts, hidden_size, intermediate_size, topk)"


def knobs(m=16, n=64, k=128):
    tile = {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, "GROUP_SIZE_M": 1}
    return tile | {"num_warps": 4, "num_stages": 4}


def row(tokens, ms):
    layer = "4096,14336,2,8,1,1"
    return f"VLLM,0.35.0,{H100},moe,vllm_fused_moe,float16,{tokens},{layer},power_law_1.2,{ms}"


def _table(latencies):
    return "\n".join([COLUMNS, *(row(*point) for point in latencies.items()), ""])


_MODEL = {"model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336}
_TACTIC = (
    "('trtllm::fused_moe::gemm1', 'MoERunner', '(1,)', "
    "((8, 4096), (8, 28672, 4096), (0,), (8, 4096, 14336), (0,)))"
)
_FILES = {
    "mixtral/config.json": _MODEL | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "other/config.json": _MODEL | {"num_local_experts": 8, "num_experts_per_tok": 4},
    "a.csv": _table({1: 1.0, 2: 1.0, 4: 1.0}),
    "b.csv": _table({1: 4.0, 2: 1.0, 8: 1.0}),
    "shapes.txt": f"ops.fused_moe, [shape info]: [27, 8, 4096, 14336, 2]{LEGEND}, [count]: 90\n",
    "tactics.json": {
        "metadata": {"lib_version": "1.2"},
        "rank_0": {_TACTIC: {"runner_id": 0, "tactic": 5, "min_time": 0.5}},
    },
    VLLM_FILE: {"triton_version": "3.8.0", "1": knobs()},
    "bad.txt": "This is in no known format.\n",
    "aic/systems/h100_sxm.yaml": "{}",
    "aic/systems/data/h100_sxm/gemm/vllm/placeholder": "",
}


def fill(folder):
    shutil.copyfile(CACHE, folder / "cache.msgpack")
    for name, content in _FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    measured = folder / "aic/systems/data/h100_sxm/moe/vllm/0.1/moe_perf.parquet"
    measured.parent.mkdir(parents=True)
    pq.write_table(pa.table({"device": ["a GPU of another name"]}), measured)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Work in that folder, an hour after the cache was written, so that no traffic has expired."""
    fill(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOE_AUTOTUNE_CACHE", str(tmp_path / "cache.msgpack"))
    monkeypatch.setattr(time, "time", lambda: WRITTEN_AT + 3600)
    return tmp_path


@pytest.fixture
def command(monkeypatch, capsys):
    """Run a command line through the installed entry point, and insist on its exit code."""
    main = entry_point("console_scripts", "moe-autotune")

    def command(line, code=0):
        monkeypatch.setattr(sys, "argv", ["moe-autotune", *shlex.split(line)])
        on_terminate = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ended:
            main()
        signal.signal(signal.SIGTERM, on_terminate)
        (out, err), status = capsys.readouterr(), ended.value.code
        if isinstance(status, str):  # Python prints such a status, and exits with 1.
            err, status = err + status, 1
        assert (status or 0) == code, err
        return err if code and "--json" not in line else out

    return command


def entry_point(group, name="moe_autotune"):
    """Load it as `pyproject.toml` names it, since the installed metadata may be older."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    return pkgutil.resolve_name(groups[group][name])


def assert_has(found, expected, where="the value"):
    """Compare the two, but let `found` have more keys or attributes. A type matches its values."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            held = found[name] if isinstance(found, dict) else getattr(found, name)
            assert_has(held, value, f"{where}.{name}")
    elif isinstance(expected, list):
        assert isinstance(found, list) and len(found) == len(expected), f"{where} is {found}"
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_has(*pair, f"{where}[{index}]")
    elif isinstance(expected, type):
        assert isinstance(found, expected), f"{where} is {found!r}"
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4), f"{where} is {found!r}"
    else:
        assert found == expected, f"{where} is {found!r}, and was {expected!r}"


def tables(path):
    """Read a cache as another program would, with msgpack alone."""
    envelope = msgpack.unpackb(Path(path).read_bytes())
    assert_has(envelope, {"format": "moe-autotune", "version": 1, "checksum": str})
    packed = msgpack.unpackb(envelope["body"])
    return {name: msgpack.unpackb(table) for name, table in packed.items()}

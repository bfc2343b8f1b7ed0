"""The files that come with the engine, as input."""

import importlib.util
import json
from pathlib import Path

import pytest

from moe_autotune.commands.import_files import import_into
from moe_autotune.formats.documents import read_document
from moe_autotune.records import ImportedConfig
from moe_autotune.store.file import read_cache
from tests.engine.engine import NAME


def folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


def test_every_config_file_is_imported_or_refused_with_a_reason(tmp_path):
    files = sorted(folder_of(NAME).rglob("E=*.json"))
    imported = import_into(tmp_path / "cache", [folder_of(NAME)], None, "default", skip_bad=True)
    assert len(imported.taken) + len(imported.refused) == len(files) > 300
    assert len(imported.refused) < 20
    reasons = ("not a config of the Triton kernel", "is for the down GEMM alone", "another kernel")
    assert all(any(reason in line for reason in reasons) for line in imported.refused)

    (mixtral, *_) = (f for f in files if f.name == "E=8,N=7168,device_name=NVIDIA_H200.json")
    entries = {
        (entry.tokens, entry.candidate.up["BLOCK_SIZE_N"])
        for entry in read_cache(tmp_path / "cache").read(ImportedConfig)
        if (entry.local_experts, entry.sharded_intermediate) == (8, 7168)
        if (entry.device, entry.quantization) == ("NVIDIA_H200", "")
    }
    assert entries >= {
        (int(t), c["BLOCK_SIZE_N"]) for t, c in json.loads(mixtral.read_text()).items()
    }


@pytest.mark.only("vllm")
def test_flashinfers_own_tactic_caches_are_decoded():
    files = list((folder_of("flashinfer") / "tuning_configs").glob("*fused_moe*.py"))
    assert files
    for file in files:
        layers = {tactic.decoded()[1][:3] for tactic in read_document(file).tactics}
        assert layers and {hidden for _, hidden, _ in layers} == {7168}
        for experts, _, width in layers:
            assert 256 * 2048 / (experts * width) in (2, 4, 8), "DeepSeek-V3 over so many GPUs"

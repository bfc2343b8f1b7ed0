"""Devices whose names are alike, or hold a slash."""

from dataclasses import replace

import pytest

from moe_autotune.devices import device_distance
from moe_autotune.formats.documents import read_document
from tests.core.test_config_files import stock
from tests.samples import ENVIRONMENT, WINNER, decision


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        *(("RTX_4090", ada, True) for ada in ("L40S", "RTX 4090D", "RTX 6000 Ada Generation")),
        ("A100-SXM4-80GB", "RTX A6000", True),
        ("RTX_4090", "RTX A6000", False),
        ("RTX 6000 Ada Generation", "RTX PRO 6000 Blackwell", False),
    ],
)
def test_a_generation_is_known_under_all_its_names(one, other, is_same):
    assert (device_distance(f"NVIDIA_{one}", f"NVIDIA {other}") < 1) == is_same


def test_a_slash_in_a_devices_name_makes_the_folder_that_sglang_opens(run, tmp_path):
    where = replace(ENVIRONMENT, engine="sglang", device="AMD Instinct MI250X/MI250")
    name = "E=8,N=14336,device_name=AMD_Instinct_MI250X/MI250"
    records = [*stock(f"{name}.json", where), decision(environment=where)]
    assert not run("export", "--format", "sglang", "-o", tmp_path / "out", records=records).error
    for suffix in (".json", "_down.json"):
        file = read_document(tmp_path / "out/configs/triton_3_8_0" / f"{name}{suffix}")
        assert file.at(16)["BLOCK_SIZE_N"] == WINNER.up["BLOCK_SIZE_N"]


def test_two_devices_with_one_file_name_are_told_apart_by_device(run, tmp_path):
    both = [replace(ENVIRONMENT, device=f"NVIDIA {name}") for name in ("H200", "H200 NVL")]
    records = [each for where in both for each in stock(environment=where)]
    assert "--device" in run("export", "--format", "vllm", "-o", tmp_path, records=records).out

"""Devices whose names are alike, or hold a slash."""

from dataclasses import replace

import pytest

from moe_autotune.devices import GPUS, device_distance, find_gpu
from moe_autotune.formats.documents import read_document
from tests import ROOT
from tests.core.test_config_files import stock
from tests.samples import ENVIRONMENT, WINNER, decision, measurement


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


@pytest.mark.parametrize(
    ("in_file", "of_torch"),
    [
        ("AMD_Radeon_R9700", "AMD Radeon AI PRO R9700"),
        ("AMD_Radeon_RX7900XTX", "Radeon RX 7900 XTX"),
        ("AMD_Radeon_RX9070XT", "AMD Radeon RX 9070 XT"),
        ("AMD_Radeon_8060S", "Radeon 8060S Graphics"),
        ("AMD_Radeon_Graphics", "AMD Radeon Graphics"),
    ],
)
def test_one_gpu_is_known_under_the_names_of_two_libraries(in_file, of_torch):
    assert device_distance(in_file, of_torch) == 0
    assert device_distance(in_file, "AMD Radeon PRO W7900") > 1


@pytest.mark.parametrize(
    ("name", "short"),
    [
        *(("H100-SXM5-80GB", "H100"), ("h100 pcie 80 GB", "H100 PCIe"), ("H200 141GB", "H200")),
        *(("A100-80GB", "A100"), ("A100-PCIE-80GB", "A100 PCIe"), ("l40s 48GB", "L40S")),
        *(("NVIDIA A100-SXM4-40GB", None), ("H20", None), ("L40", None), ("NVIDIA", None)),
    ],
)
def test_a_gpu_is_found_under_its_other_names(name, short):
    assert find_gpu(name) == GPUS.get(short)


@pytest.mark.parametrize(
    ("asked", "device", "is_chosen"),
    [
        *(("H20", f"NVIDIA {other}", False) for other in ("H200", "H20-3e", "GH200 480GB")),
        *(("L4", "NVIDIA L40S", False), ("L40", "NVIDIA L40S", False)),
        *(("B200", "NVIDIA GB200", False), ("A10", "NVIDIA A100-SXM4-80GB", False)),
        *(("h100_sxm", "NVIDIA H100 PCIe", False), ("h100_sxm", "NVIDIA H100 80GB HBM3", True)),
        *(("A100", "NVIDIA A100-SXM4-40GB", True), ("rtx4090", "NVIDIA GeForce RTX 4090", True)),
        *(("MI300", "AMD Instinct MI300X", True), ("h20-3e", "NVIDIA H20-3e", True)),
        ("Arc Pro B60", "Intel(R) Arc(TM) Pro B60 Graphics", True),
    ],
)
def test_a_short_name_never_chooses_another_gpu(run, cache, tmp_path, asked, device, is_chosen):
    records = [measurement(environment=replace(ENVIRONMENT, device=device))]
    run("export", "-o", table := tmp_path / "t.csv", records=records)
    model = ROOT / "benchmarks/models/mixtral-8x7b"
    commands = [
        ("export", "--device", asked),
        ("latency", model, "--tokens", 16, "--device", asked),
        ("compare", table, cache, "--only-b", asked),
    ]
    assert [not run(*command).error for command in commands] == [is_chosen] * 3

"""The servers and the models whose backend is never chosen for them."""

import os
from types import SimpleNamespace

import pytest
import torch

from moe_autotune.offline.plugin import Target
from tests.engine.forks import forked

VLLM_ONLY, SGLANG_ONLY = pytest.mark.only("vllm"), pytest.mark.only("sglang")


@SGLANG_ONLY
@forked
def test_sglangs_backend_is_not_chosen_under_these_options():
    from moe_autotune_sglang import resolution, symbols

    for options, reason in (
        ({}, ""),
        ({"load_format": "safetensors"}, ""),
        ({"model_path": "s3://bucket/model"}, ""),
        ({"enable_lora": True}, "LoRA"),
        ({"flashinfer_mxfp4_moe_precision": "fp8"}, "arithmetic"),
        ({"enable_eplb": True}, "EPLB"),
        ({"attn_dp_size": 2}, "data-parallel"),
        ({"moe_a2a_backend": "deepep"}, "exchange"),
        ({"weight_cache_mode": "client"}, "weight cache"),
        ({"enable_deterministic_inference": True}, "deterministic"),
        *(
            ({"load_format": name}, f"the load format {name}")
            for name in ("presharded", "sharded_state", "remote_instance", "tomorrows")
        ),
        ({"model_path": "redis://127.0.0.1/model"}, "the load format remote"),
        ({"remote_instance_weight_loader_start_seed_via_transfer_engine": True}, "peers"),
        ({"modelexpress_config": "{}"}, "peers"),
        ({"checkpoint_engine_wait_weights_before_ready": True}, "after the warmup"),
    ):
        arguments = symbols.ServerArgs(**{"model_path": "a model"} | options)
        why = resolution.why_fixed(symbols.resolving_view(arguments))
        assert reason in why and bool(why) == bool(reason), options


@VLLM_ONLY
@forked
def test_vllms_backend_is_not_chosen_under_these_options():
    from vllm.config import KernelConfig, LoadConfig, VllmConfig
    from vllm.config.model_share import ModelShareConfig
    from vllm.config.quantization import QuantizationConfigArgs

    from moe_autotune_vllm.swapping import why_fixed

    for options, reason in (
        ({}, ""),
        ({"load_config": LoadConfig(load_format="SafeTensors")}, ""),
        ({"kernel_config": KernelConfig(moe_backend="marlin")}, "--moe-backend names marlin"),
        *(
            ({"load_config": LoadConfig(load_format=name)}, f"the load format {name}")
            for name in ("ipc_cache", "sharded_state", "tensorizer", "tomorrows")
        ),
        ({"model_share_config": ModelShareConfig(peers="127.0.0.1:1")}, "format model_share"),
        ({"model_share_config": ModelShareConfig()}, "the peers that copy"),
        ({"kernel_config": KernelConfig(monokernel=True)}, "--monokernel"),
        ({"additional_config": {"decode_backend": "latency_specialized"}}, "--monokernel"),
    ):
        why = why_fixed(VllmConfig(**options))
        assert reason in why and bool(why) == bool(reason), options
    for name, value, reason in (
        ("data_parallel_size", 2, "data-parallel"),
        ("enable_eplb", True, "EPLB"),
    ):
        config = VllmConfig()
        assert hasattr(config.parallel_config, name)
        setattr(config.parallel_config, name, value)
        assert reason in why_fixed(config)
    config = VllmConfig()
    overrides = QuantizationConfigArgs(moe={"activation": "mxfp8"})
    config.model_config = SimpleNamespace(quantization_config=overrides)
    assert "quantization config" in why_fixed(config)
    os.environ["VLLM_HUMMING_USE_F16_ACCUM"] = "1"
    assert "VLLM_HUMMING" in why_fixed(VllmConfig())


@VLLM_ONLY
@pytest.mark.parametrize(
    ("owner", "is_unfit"),
    [("MixtralMoE", True), ("MixtralForCausalLM", True), ("MixtralAttention", False)],
)
@forked
def test_a_race_sees_a_step_after_loading_that_can_reach_the_experts(mixtral, owner, is_unfit):
    from vllm.model_executor.models import mixtral as classes

    from moe_autotune_vllm.offline import build

    getattr(classes, owner).process_weights_after_loading = lambda self: None
    with build(Target(str(mixtral), 1, 1, "", "auto", False), torch.device("cpu"), 2) as built:
        why = built.contestant().why_unfit
    assert (owner in why, bool(why)) == (is_unfit, is_unfit)

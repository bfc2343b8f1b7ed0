"""The servers and the models for which no other backend is advised."""

from types import SimpleNamespace

import pytest
import torch

from moe_autotune.offline.plugin import Target
from tests.engine.forks import forked

VLLM_ONLY, SGLANG_ONLY = pytest.mark.only("vllm"), pytest.mark.only("sglang")


@SGLANG_ONLY
@forked
def test_no_other_backend_is_advised_under_these_options_of_sglang():
    from moe_autotune_sglang import deployment, symbols

    for options, reason in (
        ({}, ""),
        ({"load_format": "safetensors"}, ""),
        ({"enable_memory_saver": True}, "new weights"),
        ({"custom_weight_loader": ["a.loader"]}, "new weights"),
        ({"flashinfer_mxfp4_moe_precision": "fp8"}, "arithmetic"),
        ({"enable_eplb": True}, "EPLB"),
        ({"attn_dp_size": 2}, "data-parallel"),
        ({"moe_a2a_backend": "deepep"}, "exchange"),
        ({"weight_cache_mode": "client"}, "weight cache"),
        *(
            ({"load_format": name}, f"the load format {name}")
            for name in ("presharded", "sharded_state", "remote_instance", "tomorrows")
        ),
        ({"model_path": "redis://127.0.0.1/model"}, "selects a loader"),
        ({"remote_instance_weight_loader_start_seed_via_transfer_engine": True}, "peers"),
        ({"modelexpress_config": "{}"}, "peers"),
        ({"checkpoint_engine_wait_weights_before_ready": True}, "new weights"),
    ):
        arguments = symbols.ServerArgs(**{"model_path": "a model"} | options)
        why = deployment.deployment_of(lambda n, a=arguments: getattr(a, n, None), 0).why_fixed
        assert reason in why and bool(why) == bool(reason), options


@VLLM_ONLY
@forked
def test_no_other_backend_is_advised_under_these_options_of_vllm():
    from moe_autotune_vllm.deployment import deployment_of
    from moe_autotune_vllm.worker import option_of

    def why_fixed(config):
        return deployment_of(lambda name: option_of(config, name), {}).why_fixed

    from vllm.config import KernelConfig, LoadConfig, VllmConfig, WeightTransferConfig
    from vllm.config.model_share import ModelShareConfig
    from vllm.config.quantization import QuantizationConfigArgs

    for options, reason in (
        ({}, ""),
        ({"load_config": LoadConfig(load_format="SafeTensors")}, ""),
        ({"weight_transfer_config": WeightTransferConfig()}, "new weights"),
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
        ("worker_extension_cls", "rl.Extension", "new weights"),
    ):
        config = VllmConfig()
        assert hasattr(config.parallel_config, name)
        setattr(config.parallel_config, name, value)
        assert reason in why_fixed(config)
    config = VllmConfig()
    overrides = QuantizationConfigArgs(moe={"activation": "mxfp8"})
    config.model_config = SimpleNamespace(quantization_config=overrides)
    assert "quantization config" in why_fixed(config)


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

"""vLLM's real MoE layer, with its real quantization methods, outside a server."""

import contextlib
import os
import pkgutil
import sys

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.experts import marlin_moe
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker.workspace import init_workspace_manager

from moe_autotune.kernels.experts import Layout
from moe_autotune.offline.random_weights import fill
from moe_autotune_vllm import symbols
from moe_autotune_vllm.discovery import describe_groups
from moe_autotune_vllm.launch import hook_triton
from tests.engine import marlin_op, vllm_ops

READABLE = [
    ("flashinfer_cutedsl", None, Layout(32, up_first=True)),
    ("flashinfer_cutlass", None, Layout(up_first=True)),
    ("flashinfer_cutlass", "fp8 blocks", Layout(up_first=True)),
    ("deep_gemm", "fp8 blocks", Layout()),
    ("hpc", "fp8 blocks", Layout()),
]
CLASSES = {
    "flashinfer_cutedsl": symbols.CUTEDSL_EXPERTS,
    "flashinfer_cutlass": symbols.CUTLASS_EXPERTS,
    "deep_gemm": symbols.DEEP_GEMM_EXPERTS,
    "hpc": symbols.HPC_EXPERTS,
}


class Model:
    dtype = torch.float16

    def __init__(self, folder, backend="triton"):
        self._config, self._stack, self.layers = VllmConfig(), contextlib.ExitStack(), []
        self._choose(backend)
        self._stack.enter_context(set_current_vllm_config(self._config))
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        init_workspace_manager(torch.device("cpu"))
        type(current_platform).get_device_capability = classmethod(
            lambda cls, device_id=0: DeviceCapability(8, 9)
        )
        self.marlin_calls = self._use_marlin() if backend == "marlin" else None
        # vLLM allows int8, and experts without a gate, only on platforms that it knows.
        asking = ("_supports_quant_scheme", "__post_init__")
        current_platform.is_xpu = lambda: sys._getframe(1).f_code.co_name in asking
        vllm_ops.register_activations()
        hook_triton()

    def add(
        self, quantization=None, experts=4, topk=2, hidden=128, inter=128, gated=True, **options
    ):
        method = quantization and quantization["quant_method"]
        if method in ("awq", "gptq") and self.marlin_calls is None:
            method = "moe_wna16"
        layer = FusedMoEFactory(
            experts,
            topk,
            hidden,
            inter,
            params_dtype=self.dtype,
            quant_config=method and get_quantization_config(method).from_config(quantization),
            prefix=f"model.layers.{len(self.layers)}.mlp.experts",
            ckpt_names=("gate_proj", "down_proj", "up_proj" if gated else None),
            **{"activation": "silu" if gated else "relu2_no_mul"} | options,
        )
        routed = layer.routed_experts
        fill(routed, 256, torch.device("cpu"))
        routed.quant_method.process_weights_after_loading(routed)
        self.layers.append(layer)
        return layer

    def add_on(self, backend, on_triton, quantization, **options):
        """Every layer is filled with the same values, which vLLM then repacks for the backend."""
        self._choose(backend)
        return self.add(quantization, **options)

    def context(self):
        return set_forward_context(None, self._config)

    def reload(self, layer):
        """As vLLM's layerwise reload ends: the quantization method sets its kernel up anew."""
        routed = layer.routed_experts
        experts, routed.quant_method.moe_kernel = routed.quant_method.moe_kernel.fused_experts, None
        routed.quant_method.process_weights_after_loading(routed)
        assert routed.quant_method.moe_kernel.fused_experts is not experts

    def groups(self, max_tokens):
        modules = [layer.routed_experts for layer in self.layers]
        return describe_groups(modules, torch.device("cpu"), max_tokens)

    def serve(self, layer, hidden, logits):
        with torch.inference_mode(), self.context():
            return layer(hidden.clone(), logits).clone()

    def look_up_configs_in(self, folder):
        os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
        fused_moe.get_moe_configs.cache_clear()

    def _choose(self, backend):
        self._config.kernel_config.moe_backend = backend
        if backend in CLASSES:
            experts = pkgutil.resolve_name(CLASSES[backend])
            experts._supports_current_device = staticmethod(lambda: True)
            experts._supports_quant_scheme = staticmethod(lambda *keys: True)
            # On Hopper, DeepGEMM's compiled function leaves the weights' scales as they are.
            fp8_utils.transform_sf_into_required_layout = lambda sf, **sizes: sf
        if backend == "flashinfer_cutedsl":
            experts.apply = vllm_ops.cutedsl_experts

    def _use_marlin(self):
        calls = []

        def gemm(rows, output, b_qweight, *rest, **named):
            *_, sorted_ids, block_experts, total, router_weights = rest
            calls.append(named)
            alignment = sorted_ids, block_experts, total
            return marlin_op.gemm(rows, output, b_qweight, alignment, router_weights, named)

        marlin_moe.MarlinExpertsBase._supports_current_device = staticmethod(lambda: True)
        marlin_moe.ops.moe_wna16_marlin_gemm = gemm
        marlin_moe.ops.gptq_marlin_moe_repack = marlin_op.repack
        return calls

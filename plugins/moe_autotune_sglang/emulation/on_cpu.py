"""Importing this makes SGLang take its GPU code paths with tensors on the CPU."""

import functools
import importlib
from typing import Any

import sglang
import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.models.deepseek_common import attention_backend_handler as attention

from moe_autotune.emulation.ops import quantize_groups
from moe_autotune.engine.after_import import after_import
from moe_autotune.measure.interpreter import adjust_interpreter
from moe_autotune.records import INTERPRETER_DEVICE
from moe_autotune_sglang.emulation import marlin, ops

_TRITON = "sglang.srt.layers.moe.moe_runner.triton_utils"
_library = torch.library.Library("sglang", "IMPL")  # type: ignore[no-untyped-call]


def allow_cpu_tensors(name: str) -> None:
    """Let a custom op take CPU tensors. SGLang registers these Python functions for CUDA only."""
    on_cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    op: Any = getattr(torch.ops.sglang, name).default
    _library.impl(name, functools.partial(op.redispatch, on_cuda), "CPU")  # type: ignore[no-untyped-call]


def _emulate_marlin() -> None:
    allow_cpu_tensors("fused_marlin_moe")
    marlin.patch_op()


adjust_interpreter()
# Marlin's ops lie elsewhere in releases before 1.0, where they are not emulated.
if not sglang.__version__.startswith("0."):
    marlin.patch_loading()
    after_import(marlin.OP_MODULE, _emulate_marlin)
for op_name in ("inplace_fused_experts", "outplace_fused_experts", "reg_all_gather_into_tensor"):
    allow_cpu_tensors(op_name)
vars(importlib.import_module(f"{_TRITON}.moe_align_block_size")).update(
    sgl_moe_align_block_size=ops.align_block_size
)
try:
    fp8_kernel: Any = importlib.import_module("sglang.kernels.ops.quantization.fp8_kernel")
except ImportError:
    # Releases before 1.0 keep the module elsewhere.
    fp8_kernel = importlib.import_module("sglang.srt.layers.quantization.fp8_kernel")
fp8_kernel.sgl_per_token_quant_fp8 = quantize_groups
fp8_kernel.sgl_per_tensor_quant_fp8 = ops.quantize_tensor
GroupCoordinator.reduce_scatterv = ops.reduce_scatterv
# SGLang asks for this value when it pads a batch under DP attention.
TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda self: 1
topk.fused_topk = topk.fused_topk_torch_native
fused_moe_triton_config.get_device_name = lambda *device: INTERPRETER_DEVICE
standard.get_device = lambda *index: "cpu"
UnquantizedFusedMoEMethod.forward_cpu = UnquantizedFusedMoEMethod.forward_cuda
UnquantizedFusedMoEMethod.forward_native = UnquantizedFusedMoEMethod.forward_cuda
# On a platform that it does not know, SGLang's rotary embedding would import vLLM.
rotary._is_cpu = True
# torch_native reads K and V from the latent cache, which makes DeepSeek's MHA prefill wrong.
attention.AttentionBackendRegistry.register(
    "torch_native", lambda *call: attention.AttnForwardMethod.MLA
)

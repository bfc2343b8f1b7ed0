"""SGLang's real MoE layer, with its real quantization methods, outside a server."""

import contextlib
import importlib
import os

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.moe import utils as moe_utils
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import (
    QUANTIZATION_METHODS,
    fp8,
    marlin_utils,
    moe_wna16,
    unquant,
)
from sglang.srt.runtime_context import SpawnRanks, get_flags, override_platform, publish
from sglang.srt.server_args import ServerArgs

from moe_autotune.engine.group import group_layers
from moe_autotune.kernels.experts import Layout
from moe_autotune.offline.random_weights import fill
from moe_autotune_sglang import symbols
from moe_autotune_sglang.discovery import find_layers
from moe_autotune_sglang.launch import hook_triton

FUSED = "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"
READABLE = [
    ("flashinfer_cutlass", None, Layout(up_first=True)),
    ("deep_gemm", None, Layout()),
    *((backend, "fp8 blocks", Layout()) for backend in ("deep_gemm", "cutlass", "hpc_ops")),
    (FUSED, None, Layout(run=1)),
]


class Model:
    dtype, context = torch.float16, contextlib.nullcontext

    def __init__(self, folder, backend="triton", **options):
        arguments = ServerArgs(model_path="dummy", device="cpu", **options)
        publish(arguments, role="scheduler", ranks=SpawnRanks(0, gpu_id=0))
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        parallel_state.initialize_model_parallel()
        initialize_moe_config()
        for module in (moe_wna16, marlin_utils, torch.cuda):
            module.get_device_capability = lambda *device, **named: (8, 9)
        self._backend, self.layers = backend, torch.nn.ModuleList()
        self.marlin_calls = self._use_marlin() if backend == "marlin" else None
        hook_triton()

    def add(self, *args, **options):
        layer = self._build(*args, **options)
        fill(layer, 256, torch.device("cpu"))
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    def add_on(self, backend, on_triton, quantization, **options):
        """Returns a layer into which SGLang has loaded the weights of `on_triton`."""
        if backend == FUSED:
            os.environ[FUSED], unquant._is_cuda = "1", True
        else:
            get_flags().moe.runner_backend = moe_utils.MoeRunnerBackend(backend)
            torch.cuda.get_device_capability = lambda *device: (9, 0)
            fp8.cutlass_fp8_supported = lambda: True
            self._hopper = override_platform(is_sm90=True)
            self._hopper.__enter__()
        layer = self._build(quantization, **options)
        for name, held in layer.named_parameters():
            for expert, values in enumerate(getattr(on_triton, name)):
                shards = ("w1", "w3") if name.startswith("w13") else ("w2",)
                for shard, part in zip(shards, values.chunk(len(shards)), strict=True):
                    layer.weight_loader(held, part, name, shard, expert)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    def _build(
        self, quantization=None, experts=4, topk=2, hidden=128, inter=128, gated=True, **options
    ):
        method = quantization and quantization["quant_method"]
        if method in ("awq", "gptq"):
            method = f"{method}_marlin" if self._backend == "marlin" else "moe_wna16"
        if method == "compressed-tensors" and quantization["format"] == "int-quantized":
            method = "w8a8_int8"  # as with `--quantization w8a8_int8`
        torch.set_default_dtype(self.dtype)  # as the model's loader does
        layer = FusedMoE(
            experts,
            hidden,
            inter,
            len(self.layers),
            topk,
            quant_config=method and QUANTIZATION_METHODS[method].from_config(quantization),
            prefix=f"model.layers.{len(self.layers)}.mlp.experts",
            **{"activation": "silu" if gated else "relu2", "is_gated": gated} | options,
        )
        torch.set_default_dtype(torch.float32)
        self.layers.append(layer)
        return layer

    def reload(self, layer):
        """As the quantization methods that repack their weights do: into new memory."""
        layer.w13_weight = torch.nn.Parameter(layer.w13_weight.clone(), requires_grad=False)

    def groups(self, max_tokens):
        layers = find_layers(self.layers, torch.device("cpu"))
        return group_layers("sglang", symbols.version, layers, max_tokens)

    def serve(self, layer, hidden, logits):
        with torch.no_grad():
            return layer(hidden.clone(), TopK(layer.top_k, layer_id=0)(hidden, logits)).clone()

    def look_up_configs_in(self, folder):
        os.environ["SGLANG_MOE_CONFIG_DIR"] = str(folder)
        fused_moe_triton_config.get_moe_configs.cache_clear()

    def _use_marlin(self):
        module = importlib.import_module("sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe")
        calls, emulated = [], module.moe_wna16_marlin_gemm

        def gemm(*args, **named):
            calls.append(named)
            return emulated(*args, **named)

        module.moe_wna16_marlin_gemm = gemm
        return calls

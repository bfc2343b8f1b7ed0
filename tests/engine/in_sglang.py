"""How the tests drive SGLang."""

import json
import multiprocessing
import os

import sglang.srt.models.mixtral  # noqa: F401 - imported ahead, for every fork
import torch
import triton
from sglang.kernels.ops.moe import fused_moe_triton_kernels as kernels
from sglang.srt import batch_invariant_ops
from sglang.srt.arg_groups import choices
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.models.registry import ModelRegistry  # noqa: F401

from moe_autotune_sglang import emulation

KERNELS = kernels.fused_moe_kernel, kernels.fused_moe_kernel_gptq_awq
PLUGIN_LIST = "SGLANG_PLUGINS"
PATCHED = {"init_cuda_graphs", "_prepare_fused_moe_run", "try_get_optimal_moe_config"}
TRITON_FLAG = "--moe-runner-backend triton"
LORA = {
    "enable_lora": True,
    "max_lora_rank": 8,
    "lora_target_modules": ["o_proj"],
    "lora_backend": "torch_native",
}
DETERMINISTIC = {}, {"enable_deterministic_inference": True}
TRAINED = {"watchdog_timeout": 86_400}
"""The options that a model of real size needs in emulation."""
HOOK_POINT = "sglang.srt.layers.moe.topk", "BypassedTopKOutput"


def draft(model):
    return {
        "speculative_algorithm": "STANDALONE",
        "attention_backend": "triton",
        "speculative_draft_model_path": str(model),
        "speculative_num_steps": 1,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 2,
    }


def own_config_folder(folder, name, table):
    configs = folder / "configs" / f"triton_{triton.__version__.replace('.', '_')}"
    configs.mkdir(parents=True)
    (configs / name).write_text(json.dumps(table))
    return {"SGLANG_MOE_CONFIG_DIR": str(folder)}


def use_another_backend():
    """Its real kernels need a GPU, so the layers go by its name and run Triton's."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    build = FusedMoE.__init__

    def renamed(layer, *args, **kwargs):
        build(layer, *args, **kwargs)
        layer.runner_backend = type(layer.runner_backend).DEEP_GEMM

    FusedMoE.__init__ = renamed


OTHER_SOURCE = "sglang_deep_gemm"


def do_not_pin_memory():
    def unpinned(make):
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    for name in ("tensor", "zeros", "empty", "full", "arange"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor


class Server:
    def __init__(self, model, max_tokens, ranks=1, ep=False, dp=False, **options):
        os.environ.update(emulation.loopback())
        # SGLang spawns its processes. The demo's test covers that; these are forked, for speed.
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *args, **kwargs: None
        if ranks > 1:
            os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
        do_not_pin_memory()
        # Its batch-invariant matrix multiplies need a GPU, and its attention a listed backend.
        batch_invariant_ops.enable_batch_invariant_mode = lambda: None
        choices.DETERMINISTIC_ATTENTION_BACKEND_CHOICES.append("torch_native")
        if dp:
            options |= {"attn_dp_size": ranks}
        self._engine = Engine(
            model_path=str(model),
            host="127.0.0.1",
            tp_size=ranks,
            ep_size=ranks if ep else 1,
            chunked_prefill_size=max_tokens * (ranks if dp else 1),
            disable_radix_cache=True,
            log_level="info",
            **emulation.OPTIONS | options,
        )

    def logprobs(self, prompt, steps):
        answer = self._engine.generate(
            input_ids=prompt,
            sampling_params={"max_new_tokens": steps, "temperature": 0, "ignore_eos": True},
            return_logprob=True,
            token_ids_logprob=list(range(self._engine.tokenizer_manager.model_config.vocab_size)),
        )
        return [[t[0] for t in step] for step in answer["meta_info"]["output_token_ids_logprobs"]]

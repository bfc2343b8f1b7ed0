"""How the tests drive vLLM."""

import asyncio
import json
import os
import uuid

import vllm.v1.worker.gpu.model_runner  # noqa: F401 - imported ahead, for every fork
from vllm import LLM, AsyncEngineArgs, SamplingParams
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

_LORA_KERNELS = "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
KERNELS = fused_moe.fused_moe_kernel, fused_moe.fused_moe_kernel_gptq_awq
PLUGIN_LIST = "VLLM_PLUGINS"
PATCHED = {"init_device", "kernel_warmup", "apply"}
TRITON_FLAG = "--moe-backend triton"
LORA = {"enable_lora": True, "lora_target_modules": ["o_proj"]}
DETERMINISTIC = {"VLLM_BATCH_INVARIANT": "1"}, {}
TRAINED = {"kv_cache_memory_bytes": 1 << 26}
"""The options that a model of real size needs in emulation."""
HOOK_POINT = "vllm.model_executor.layers.fused_moe.fused_moe", "get_moe_wna16_block_config"


def draft(model):
    return {"speculative_config": {"model": str(model), "num_speculative_tokens": 1}}


def own_config_folder(folder, name, table):
    (folder / name).write_text(json.dumps(table))
    return {"VLLM_TUNED_CONFIG_FOLDER": str(folder)}


def use_another_backend():
    """Its real kernels need a GPU. To the plugin, any other class of experts is another backend."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

    select = method.select_unquantized_moe_backend

    def other(*args, **kwargs):
        backend, experts = select(*args, **kwargs)
        return backend, type("FlashInferExperts", (experts,), {})

    method.select_unquantized_moe_backend = other


OTHER_SOURCE = "vllm_flash_infer_experts"


class Server:
    def __init__(self, model, max_tokens, ranks=1, ep=False, dp=False, **options):
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        current_platform.get_punica_wrapper = lambda: _LORA_KERNELS
        options |= {
            "model": str(model),
            "data_parallel_size" if dp else "tensor_parallel_size": ranks,
            "enable_expert_parallel": ep,
            "enforce_eager": True,
            "max_model_len": 32,
            "max_num_seqs": 2,
            "max_num_batched_tokens": max_tokens,
            "max_logprobs": -1,
            "moe_backend": options.get("moe_backend", "triton"),
            "enable_prefix_caching": False,
        }
        # Only the asynchronous engine, which `vllm serve` uses, starts data-parallel ranks.
        self._loop = asyncio.new_event_loop() if dp else None
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**options)) if dp else LLM(**options)

    def logprobs(self, prompt, steps):
        sampling = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, logprobs=-1)
        request = {"prompt_token_ids": prompt}
        if self._loop:
            answer = self._loop.run_until_complete(self._answer(request, sampling))
        else:
            (answer,) = self._llm.generate([request], sampling, use_tqdm=False)
        return [[step[t].logprob for t in sorted(step)] for step in answer.outputs[0].logprobs]

    async def _answer(self, request, sampling):
        return [a async for a in self._llm.generate(request, sampling, uuid.uuid4().hex)][-1]

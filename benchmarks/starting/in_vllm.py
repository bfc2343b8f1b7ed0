"""vLLM with its defaults, on the Triton backend, with random weights."""

from collections.abc import Callable
from typing import Any

from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.transformers_utils.config import get_config

from moe_autotune_vllm import symbols
from starting.worker import fill_experts


def prepare_workers(in_worker: Callable[[], None]) -> None:
    load_weights = DummyModelLoader.load_weights

    def load(loader: Any, model: Any, model_config: Any) -> None:
        in_worker()
        load_weights(loader, model, model_config)
        fill_experts(model.modules(), symbols.RoutedExperts, model_config.get_hidden_size())

    DummyModelLoader.load_weights = load


class Server:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        longest = get_config(model, False).get_text_config().max_position_embeddings
        usual = {
            "moe_backend": "triton",
            "max_model_len": min(longest, 8192),
            "max_num_batched_tokens": 8192,  # as `vllm serve` has it on an H100; `LLM` has more
            "enable_prefix_caching": False,
        }
        self._llm = LLM(model, load_format="dummy", skip_tokenizer_init=True, **usual | options)
        cache = self._llm.llm_engine.vllm_config.cache_config
        self.kv_tokens: int = cache.num_gpu_blocks * cache.block_size

    def generate(self, prompts: list[list[int]], tokens: int) -> int:
        """Serves one batch, and returns the number of tokens in its shortest answer."""
        sampling = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        answers = self._llm.generate(requests, sampling, use_tqdm=False)
        return min(len(answer.outputs[0].token_ids) for answer in answers)

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

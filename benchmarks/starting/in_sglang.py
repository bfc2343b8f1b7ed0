"""SGLang with its defaults, on the Triton backend, with random weights."""

from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.model_loader import loader

from moe_autotune_sglang import symbols
from starting.worker import fill_experts


def prepare_workers(in_worker: Callable[[], None]) -> None:
    initialize = loader.initialize_dummy_weights

    def load(model: Any) -> None:
        in_worker()
        initialize(model)
        fill_experts(model.modules(), symbols.FusedMoE, model.config.get_text_config().hidden_size)

    loader.initialize_dummy_weights = load


class Server:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        usual = {"moe_runner_backend": "triton", "disable_radix_cache": True, "log_level": "info"}
        self._engine = sglang.Engine(
            model_path=model, load_format="dummy", skip_tokenizer_init=True, **usual | options
        )
        self.kv_tokens: int = self._engine.get_server_info()["max_total_num_tokens"]

    def generate(self, prompts: list[list[int]], tokens: int) -> int:
        """Serves one batch, and returns the number of tokens in its shortest answer."""
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        answers = self._engine.generate(input_ids=prompts, sampling_params=sampling)
        return min(int(answer["meta_info"]["completion_tokens"]) for answer in answers)

    def close(self) -> None:
        self._engine.shutdown()

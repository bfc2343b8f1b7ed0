"""The plugin's boundary: a bad setting stops the start, and other failures leave it on stock."""

import functools
import logging
from typing import Any

from moe_autotune import log
from moe_autotune.hosting.boundary import falling_back_to_stock
from moe_autotune.settings import load_settings
from moe_autotune_vllm import NAME, is_listed, symbols


def enable(flag: object, *, listed: bool) -> None:
    """Runs in every vLLM process. Only a worker goes on to hook anything else."""
    log.logger.parent = logging.getLogger("vllm")  # its handlers, format and level
    if load_settings(flag, listed=listed) is not None:
        with falling_back_to_stock():
            _hook_worker_start()


@functools.cache
def _hook_worker_start() -> None:
    init_device = symbols.WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def hooked(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        config = wrapper.vllm_config.additional_config
        flag = config.get(NAME) if isinstance(config, dict) else None
        settings = load_settings(flag, listed=is_listed())
        result = init_device(wrapper, *args, **kwargs)
        if settings is not None:
            with falling_back_to_stock():
                symbols.verify(symbols.SERVER)
                from moe_autotune_vllm.worker import attach

                attach(wrapper.worker, settings)
        return result

    symbols.WorkerWrapperBase.init_device = hooked

"""Switches the plugin on. A bad setting stops the start, and other failures leave stock."""

import functools
import importlib.util
import logging
import os
from typing import Any

from moe_autotune import log
from moe_autotune.engine.boundary import falling_back_to_stock
from moe_autotune.monitor import metrics
from moe_autotune.settings import SWITCH, load_settings
from moe_autotune_vllm import NAME, is_listed, symbols


def enable(flag: object, *, listed: bool) -> None:
    """Hook the workers' start. This runs in every vLLM process, and only a worker goes further."""
    # Our lines then use vLLM's handlers, format and level.
    log.logger.parent = logging.getLogger("vllm")
    if load_settings(flag, listed=listed) is not None:
        with falling_back_to_stock():
            _hook_worker_start()
            _send_settings_to_ray_workers()
            metrics.collect_from_workers()


def _send_settings_to_ray_workers() -> None:
    name = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    prefixes = [prefix for prefix in os.environ.get(name, "").split(",") if prefix]
    # We set it only where Ray is installed, since it enters the hash of vLLM's compile cache.
    if SWITCH not in prefixes and importlib.util.find_spec("ray"):
        os.environ[name] = ",".join([*prefixes, SWITCH])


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

"""Switches the plugin on. A bad setting stops the start, and other failures leave stock."""

import functools
import importlib.util
import inspect
import logging
import os
from typing import Any

from moe_autotune import log
from moe_autotune.engine.after_import import after_import
from moe_autotune.engine.boundary import falling_back_to_stock, logging_errors
from moe_autotune.monitor import metrics
from moe_autotune.settings import SWITCH, Settings, load_settings
from moe_autotune_vllm import NAME, is_listed, symbols

_STOPS_UNKNOWN = "a stop of this start would count as a crash"


def enable(flag: object, *, listed: bool) -> None:
    """Hook the workers' start. This runs in every vLLM process, and only a worker goes further."""
    # Our lines then use vLLM's handlers, format and level.
    log.logger.parent = logging.getLogger("vllm")
    if load_settings(flag, listed=listed) is not None:
        with falling_back_to_stock():
            _hook_worker_start()
            _send_settings_to_ray_workers()
            metrics.collect_from_workers()
            after_import(symbols.LAUNCHER_MODULE, _hook_engine_start)


def _send_settings_to_ray_workers() -> None:
    name = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    prefixes = [prefix for prefix in os.environ.get(name, "").split(",") if prefix]
    # We set it only where Ray is installed, since it enters the hash of vLLM's compile cache.
    if SWITCH not in prefixes and importlib.util.find_spec("ray"):
        os.environ[name] = ",".join([*prefixes, SWITCH])


def _settings_of(vllm_config: Any) -> Settings | None:
    config = vllm_config.additional_config
    return load_settings(config.get(NAME) if isinstance(config, dict) else None, listed=is_listed())


@functools.cache
@logging_errors(_STOPS_UNKNOWN)
def _hook_engine_start() -> None:
    """By the time that it starts the engine's processes, the launcher has set its own handlers."""
    start = symbols.EngineProcesses.__init__

    @functools.wraps(start)
    def hooked(*args: Any, **kwargs: Any) -> None:
        with logging_errors(_STOPS_UNKNOWN):
            from moe_autotune.store.journal import record_stops

            config = inspect.signature(start).bind(*args, **kwargs).arguments["vllm_config"]
            if settings := _settings_of(config):
                record_stops(settings.cache)
        start(*args, **kwargs)

    symbols.EngineProcesses.__init__ = hooked


@functools.cache
def _hook_worker_start() -> None:
    init_device = symbols.WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def hooked(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        settings = _settings_of(wrapper.vllm_config)
        result = init_device(wrapper, *args, **kwargs)
        if settings is not None:
            with falling_back_to_stock():
                symbols.verify(symbols.SERVER)
                from moe_autotune_vllm.worker import attach

                attach(wrapper.worker, settings)
        return result

    symbols.WorkerWrapperBase.init_device = hooked

"""The vLLM plugin. vLLM calls `register` in each of its processes, whether we are enabled or not.

So this module imports nothing of ours, and patches nothing, until it has seen one of the flags.
"""

import os
import sys
from types import FrameType

__all__ = ["register"]

NAME = "moe_autotune"


def register() -> None:
    if not _register_if_asked():
        # vLLM loads plugins once and may then fork an engine whose config we have not seen yet.
        os.register_at_fork(after_in_child=_register_if_asked)


def is_listed() -> bool:
    return NAME in (name.strip() for name in os.environ.get("VLLM_PLUGINS", "").split(","))


def _register_if_asked() -> bool:
    flag = _flag_of_caller()
    # On the command line, plugins are loaded before the arguments are parsed.
    on_command_line = any(arg.startswith("--additional") for arg in sys.argv) and any(
        NAME in arg for arg in sys.argv
    )
    if not (os.environ.get("MOE_AUTOTUNE") or is_listed() or on_command_line or flag is not None):
        return False
    from moe_autotune_vllm.plugin import enable

    enable(flag, listed=is_listed() or on_command_line)
    return True


def _flag_of_caller() -> object:
    """Returns our entry in `--additional-config`, or None if there is none.

    vLLM passes nothing to a plugin, so we look up the stack. The alternative would be to patch
    every vLLM process, just in case its config names us.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("vllm."):
            for name in ("vllm_config", "self"):
                fields = getattr(frame.f_locals.get(name), "__dict__", {})
                config = fields.get("additional_config")
                if isinstance(config, dict) and NAME in config:
                    return config[NAME]
        frame = frame.f_back
    return None

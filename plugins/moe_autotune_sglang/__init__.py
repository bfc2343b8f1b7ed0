"""The SGLang plugin. SGLang calls `register` in each of its processes, whether enabled or not.

So this module imports nothing of ours, and patches nothing, until it has seen one of the flags.
"""

import os
import sys

__all__ = ["register"]

NAME = "moe_autotune"
FLAG = "--moe-autotune"


def register() -> None:
    listed = NAME in (name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(","))
    # Plugins are loaded before the arguments are parsed, and a config file may hold our flags.
    if any(arg.startswith(FLAG) or arg in ("--config", "--help", "-h") for arg in sys.argv[1:]):
        from moe_autotune_sglang.plugin import add_flags

        add_flags()
    if listed or os.environ.get("MOE_AUTOTUNE"):
        from moe_autotune_sglang.plugin import enable

        enable(listed=listed)

"""The engine under test, imported once in emulation. A missing engine is a failure, never a skip.

Tests fork this process for every start, which saves importing the engine each time.
"""

import importlib
import os

from tests import ENGINE_NAME as NAME

PLAIN_VARIABLES = dict(os.environ)
"""As they were before emulation."""

emulation = importlib.import_module(f"moe_autotune_{NAME}.emulation")
emulation.enter()
driver = importlib.import_module(f"tests.engine.in_{NAME}")


def plugin_module(name):
    return importlib.import_module(f"moe_autotune_{NAME}.{name}")

"""The engine under test, imported once in emulation. A missing engine is a failure, never a skip.

Tests fork this process for every start, which saves importing the engine each time.
"""

import importlib
import json
import os

from tests import ENGINE_NAME as NAME

PLAIN_VARIABLES = json.loads(os.environ.setdefault("TEST_PLAIN", json.dumps(dict(os.environ))))
"""As they were before emulation. Parallel workers start in it, so their parent hands these on."""

emulation = importlib.import_module(f"moe_autotune_{NAME}.emulation")
emulation.enter()
driver = importlib.import_module(f"tests.engine.in_{NAME}")


def plugin_module(name):
    return importlib.import_module(f"moe_autotune_{NAME}.{name}")

"""The engine under test, imported once in emulation. A missing engine is a failure, never a skip.

Tests fork this process for every start, which saves importing the engine each time.
"""

import importlib
import json
import os

from tests import ENGINE_NAME as NAME

PLAIN_VARIABLES = json.loads(os.environ.setdefault("TEST_PLAIN", json.dumps(dict(os.environ))))
"""The environment variables as they were before emulation began.

Pytest's parallel workers inherit emulation's variables from the main test process. That process
therefore saves the earlier variables in `TEST_PLAIN`, where the workers read them.
"""

emulation = importlib.import_module(f"moe_autotune_{NAME}.emulation")
emulation.enter()
driver = importlib.import_module(f"tests.engine.in_{NAME}")


def plugin_module(name):
    return importlib.import_module(f"moe_autotune_{NAME}.{name}")

"""These tests import the engine with the interpreter off, so they need a process of their own."""

import importlib

from tests import ENGINE_NAME

importlib.import_module(f"moe_autotune_{ENGINE_NAME}.emulation").enter(interpret=False)

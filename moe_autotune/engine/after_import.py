"""Delays a hook until the engine imports its module, so that other processes never load it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as the module `name` has been imported, which may be now.

    If there is no such module, `action` is called at once, so that it can report what is missing.
    """
    if name in sys.modules or importlib.util.find_spec(name) is None:
        action()
    else:
        sys.meta_path.insert(0, Watcher(name, action))


class Watcher:
    """An import finder that finds nothing itself, and adds a step to the loading of one module."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._is_asking = name, action, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self._action()

        spec.loader.exec_module = execute_and_act
        found: ModuleSpec = spec
        return found

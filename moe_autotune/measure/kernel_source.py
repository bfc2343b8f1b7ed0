"""Loads an engine's Triton kernel in a compiler process, without importing the engine.

Importing an engine takes ten seconds and a gigabyte per process. Triton needs only the kernel's
text, its place in its file and the globals that it names, and its cache key depends on just those.
"""

import ast
import importlib
import types
from pathlib import Path
from typing import Any

from triton.language import constexpr
from triton.runtime.jit import JITFunction

from moe_autotune.errors import UnsupportedError

Description = dict[str, Any]
Modules = dict[str, dict[str, Any]]
"""The globals of each module that has been rebuilt so far, by its name."""


def describe_kernel(kernel: Any) -> Description:
    """Returns plain JSON that says where the kernel is, and what each of its globals stands for."""
    function = kernel.fn
    used = {
        node.id
        for node in ast.walk(_definition(function.__code__.co_filename, function.__name__))
        if isinstance(node, ast.Name) and node.id in function.__globals__
    } - set(function.__code__.co_varnames)
    return {
        "kind": "kernel",
        "file": function.__code__.co_filename,
        "module": function.__module__,
        "name": function.__name__,
        "globals": {name: _describe(name, function.__globals__[name]) for name in sorted(used)},
    }


def load_kernel(description: Description, modules: Modules | None = None) -> Any:
    """The functions of one module share their globals, as Triton's cache key depends on that."""
    modules, name = {} if modules is None else modules, description["name"]
    namespace = modules.setdefault(description["module"], {"__name__": description["module"]})
    if name not in namespace:
        for used, value in description["globals"].items():
            namespace[used] = _load(value, modules)
        module = ast.Module([_definition(description["file"], name)], type_ignores=[])
        exec(compile(module, description["file"], "exec", dont_inherit=True), namespace)
    return namespace[name]


def _definition(file: str, name: str) -> ast.FunctionDef:
    for node in ast.parse(Path(file).read_bytes()).body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
    raise UnsupportedError(f"the kernel {name} is not defined at the top level of {file}")


def _describe(name: str, value: Any) -> Description:
    if isinstance(value, types.ModuleType):
        return {"kind": "module", "name": value.__name__}
    if isinstance(value, JITFunction):
        return describe_kernel(value)
    if isinstance(value, constexpr):
        return {"kind": "constant", "value": value.value}
    raise UnsupportedError(f"the kernel uses {name}, which a compiler process cannot rebuild")


def _load(description: Description, modules: Modules) -> Any:
    if description["kind"] == "module":
        return importlib.import_module(description["name"])
    if description["kind"] == "constant":
        return constexpr(description["value"])
    return load_kernel(description, modules)

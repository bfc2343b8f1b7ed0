"""What each part may import, and that only the plugins know the engines.

The tests that read syntax trees also see imports in functions and under `TYPE_CHECKING`.
"""

import ast
import functools
import graphlib
import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests import ROOT

HEAVY = {"torch", "triton", "vllm", "sglang"}
AHEAD = {"moe_autotune.offline", "moe_autotune.emulation"}
"""A server needs neither."""
ENGINE = re.compile(r"vllm|sglang|(?<![a-z])sgl(?![a-z])", re.IGNORECASE)
ORDER = [
    *("cli", "api", "commands", "reporting", "tuner", "backends"),
    *("offline", "warmup", "monitor", "measure", "emulation", "search"),
    *("policy", "engine", "families", "kernels", "formats", "store"),
]
"""A part may import the parts after it, and the top-level modules, which come last."""
FRONT_DOORS = {"moe_autotune", "moe_autotune.__main__"}
"""These hand on to the API and the command line, so they may import any part."""

CORE = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("moe_autotune/**/*.py"))
}
PLUGINS = {
    ".".join(path.relative_to(ROOT / "plugins").with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in sorted(ROOT.glob("plugins/**/*.py"))
}
MODULES = CORE | PLUGINS


def imported_by(code):
    code += "; import sys; print(*sys.modules)"
    variables = {"PATH": os.environ["PATH"]}
    return set(
        subprocess.check_output([sys.executable, "-c", code], env=variables).decode().split()
    )


@functools.cache
def tree_of(module):
    return ast.parse(MODULES[module].read_text())


@functools.cache
def imports_of(module):
    """The full name of all that a module imports, such as `a.b.c` for `from a.b import c`."""
    is_package = MODULES[module].name == "__init__.py"
    package, names = module if is_package else module.rpartition(".")[0], set()
    for node in ast.walk(tree_of(module)):
        match node:
            case ast.Import():
                names |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                source = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(source, package)
                names |= {f"{source}.{alias.name}" for alias in node.names}
            case ast.Call(args=[ast.Constant(str(name)), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    names.add(importlib.util.resolve_name(name, package))
    return names


def rank_of(name):
    part = (*name.split("."), "")[1]
    if part in ORDER:
        return ORDER.index(part)
    # Any other name of the package, such as `plan`, comes from the API.
    is_top_level = f"moe_autotune.{part}" in CORE or part == "__version__"
    return len(ORDER) if is_top_level else ORDER.index("api")


def words_of(node):
    """Each identifier and string constant with its line. A string that stands alone is a note."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    for _, field in ast.iter_fields(node):
        for value in field if isinstance(field, list) else [field]:
            if isinstance(value, ast.AST):
                yield from words_of(value)
            elif isinstance(value, str | bytes):
                yield node.lineno, str(value)


def is_table_of_frameworks(module, statement):
    """The common schema spells each framework's name in its own way."""
    match module, statement:
        case "moe_autotune.formats.latency", ast.Assign([ast.Name("FRAMEWORKS")], ast.Dict()):
            return True
    return False


@pytest.mark.parametrize("plugin", ["moe_autotune_vllm", "moe_autotune_sglang"])
def test_a_disabled_plugin_imports_nothing_of_the_core(plugin):
    modules = imported_by(f"import {plugin}; {plugin}.register()")
    assert plugin in modules
    assert not modules & {"moe_autotune", "numpy", *HEAVY}


@pytest.mark.parametrize(
    ("module", "barred"),
    [
        ("search.schedule", {*HEAVY, "moe_autotune.store", "moe_autotune.deadline"}),
        ("cli", {*HEAVY, "numpy", "pyarrow", "plotly"}),
        ("tuner", {"vllm", "sglang", "moe_autotune_vllm", "moe_autotune.cli", "typer", *AHEAD}),
    ],
)
def test_imports_point_one_way(module, barred):
    assert not imported_by(f"import moe_autotune.{module}") & barred


def test_every_folder_has_its_place_in_the_order():
    parts = {path.relative_to(ROOT / "moe_autotune").parts for path in CORE.values()}
    assert {first for first, *rest in parts if rest} == set(ORDER) - {"api", "tuner"}


def test_every_import_points_down_the_order():
    upward = [
        f"{module} imports {name}"
        for module in sorted(CORE.keys() - FRONT_DOORS)
        for name in imports_of(module)
        if name.partition(".")[0] == "moe_autotune" and rank_of(name) < rank_of(module)
    ]
    assert upward == []


def test_no_modules_of_the_policy_import_each_other_in_a_circle():
    policy = [module for module in CORE if module.startswith("moe_autotune.policy.")]
    needs = {module: {name.rpartition(".")[0] for name in imports_of(module)} for module in policy}
    assert {*graphlib.TopologicalSorter(needs).static_order()} >= {*policy}


def test_the_core_imports_no_engine_and_no_plugin():
    found = [
        f"{module} imports {name}"
        for module in CORE
        for name in imports_of(module)
        if ENGINE.search(name) or name.startswith("moe_autotune_")
    ]
    assert found == []


def test_the_core_names_no_engine_in_its_code():
    found = [
        f"{module}, line {line}: {word!r}"
        for module in CORE
        for statement in tree_of(module).body
        if not is_table_of_frameworks(module, statement)
        for line, word in words_of(statement)
        if ENGINE.search(word)
    ]
    assert found == []


@pytest.mark.parametrize("plugin", [name for name in PLUGINS if "." not in name])
def test_a_plugins_description_imports_no_engine_and_nothing_heavy(plugin):
    barred, module = {*HEAVY, "numpy"}, f"{plugin}.description"
    # The plugin's other modules are barred too, since they reach into the engine.
    imported = {*imports_of(module), *imports_of(f"{plugin}.alike")}
    imported = {name for name in imported if not name.startswith(f"{plugin}.alike")}
    assert not {name.partition(".")[0] for name in imported} & {*barred, *PLUGINS}
    assert not imported_by(f"import {module}") & barred

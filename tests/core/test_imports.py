"""What each part may import."""

import os
import subprocess
import sys

import pytest

HEAVY = {"torch", "triton", "vllm", "sglang"}


def imported_by(code):
    code += "; import sys; print(*sys.modules)"
    variables = {"PATH": os.environ["PATH"]}
    return set(
        subprocess.check_output([sys.executable, "-c", code], env=variables).decode().split()
    )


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
        ("warmup.tuner", {"vllm", "sglang", "moe_autotune_vllm", "moe_autotune.cli", "typer"}),
    ],
)
def test_imports_point_one_way(module, barred):
    assert not imported_by(f"import moe_autotune.{module}") & barred

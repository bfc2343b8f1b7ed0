"""What each part may import."""

import os
import subprocess
import sys

import pytest

HEAVY = {"torch", "triton", "vllm"}


def imported_by(code):
    code += "; import sys; print(*sys.modules)"
    variables = {"PATH": os.environ["PATH"]}
    return set(
        subprocess.check_output([sys.executable, "-c", code], env=variables).decode().split()
    )


def test_a_disabled_plugin_imports_nothing_of_the_core():
    modules = imported_by("import moe_autotune_vllm; moe_autotune_vllm.register()")
    assert "moe_autotune_vllm" in modules
    assert not modules & {"moe_autotune", "numpy", *HEAVY}


@pytest.mark.parametrize(
    ("module", "barred"),
    [
        ("search.schedule", {*HEAVY, "moe_autotune.store", "moe_autotune.deadline"}),
        ("cli", HEAVY),
        ("warmup.steps", {"vllm", "moe_autotune_vllm", "moe_autotune.cli", "typer"}),
    ],
)
def test_imports_point_one_way(module, barred):
    assert not imported_by(f"import moe_autotune.{module}") & barred

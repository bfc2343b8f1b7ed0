"""Runs a command on the dry device: python -m tests.dry COMMAND [ARGUMENT...]

The command gets made-up timings, tokens and output checks from `stand_ins.py`. The tests and the
benchmarks choose their own stand-ins.
"""

import os
import sys

from moe_autotune.emulation.launch import run_command
from tests import ROOT
from tests.dry.build import environment


def with_stand_ins(base):
    paths = str(ROOT / "tests/dry/site"), str(ROOT), base.get("PYTHONPATH")
    return environment(base) | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


has_its_own = any(word.endswith((".py", "pytest", "default_backends")) for word in sys.argv[1:4])
run_command("tests.dry", environment if has_its_own else with_stand_ins)

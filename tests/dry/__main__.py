"""Runs a command on the dry device: python -m tests.dry COMMAND [ARGUMENT...]"""

from moe_autotune.engine.emulation import run_command
from tests.dry.build import environment

run_command("tests.dry", environment)

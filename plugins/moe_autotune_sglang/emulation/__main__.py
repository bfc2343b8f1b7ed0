"""Runs the command in its arguments with SGLang emulated on the CPU."""

from moe_autotune.emulation.launch import run_command
from moe_autotune_sglang import emulation

run_command(emulation.__name__, emulation.environment)

"""Runs the command line as `python -m moe_autotune`."""

from moe_autotune.cli import main

main()

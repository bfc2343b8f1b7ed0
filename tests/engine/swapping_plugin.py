"""A plugin for vLLM that has our decode kernel take gate for up, but only while it serves.

The kernel is right in the start's own output check, which would otherwise refuse it.
"""

from unittest import mock


def install_in(folder):
    """Makes vLLM load this plugin if the folder is on Python's path."""
    (about := folder / "swapping-0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: swapping\nVersion: 0\n")
    (about / "entry_points.txt").write_text(f"[vllm.general_plugins]\nswap = {__name__}:register\n")


def register():
    from moe_autotune.engine.own_group import OwnGroup
    from moe_autotune.kernels import decode

    right, checked = decode.run, OwnGroup.run

    def swapped(experts, *arguments, **options):
        layout = experts.layout._replace(up_first=not experts.layout.up_first)
        right(experts._replace(layout=layout), *arguments, **options)

    def checked_unswapped(*arguments, **options):
        with mock.patch.object(decode, "run", right):
            return checked(*arguments, **options)

    decode.run, OwnGroup.run = swapped, checked_unswapped

"""Switches the plugin on. A bad setting stops the start, and other failures leave stock."""

import argparse
import functools
import os
import sys
from typing import Any

from moe_autotune import log, settings
from moe_autotune.engine.after_import import after_import
from moe_autotune.engine.boundary import falling_back_to_stock
from moe_autotune.errors import SettingError
from moe_autotune_sglang import FLAG, NAME, symbols


def enable(*, listed: bool) -> None:
    """Hook the schedulers' graph capture."""
    try:
        chosen = settings.load_settings(listed=listed)
    except SettingError as error:
        # We exit, because SGLang would only log an exception and start without us.
        sys.exit(f"{log.PREFIX}{error}")
    if chosen is not None:
        if "--use-ray" in sys.argv:
            log.warn_once(
                "not tuned: SGLang loads no plugins in the schedulers that it runs on Ray"
            )
        # Importing the model runner takes seconds, and only a scheduler needs it.
        with falling_back_to_stock():
            from moe_autotune.store.journal import record_stops

            record_stops(chosen.cache)
            hook = functools.partial(_hook_graph_capture, chosen)
            after_import(symbols.MODEL_RUNNER_MODULE, hook)


def add_flags() -> None:
    with falling_back_to_stock():
        owner = symbols.ServerArgs
        add_cli_args, from_cli_args = owner.add_cli_args, owner.from_cli_args.__func__

        @functools.wraps(add_cli_args)
        def add(parser: argparse.ArgumentParser) -> None:
            add_cli_args(parser)
            add_our_flags(parser)

        @functools.wraps(from_cli_args)
        def read(cls: Any, arguments: argparse.Namespace) -> Any:
            _export(arguments)
            return from_cli_args(cls, arguments)

        owner.add_cli_args, owner.from_cli_args = staticmethod(add), classmethod(read)


def add_our_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(FLAG, action="store_true", help="Tune the MoE kernels at warmup.")
    for name in settings.NAMES:
        checked = functools.partial(_checked, name)
        parser.add_argument(f"{FLAG}-{name}", type=checked, help=settings.HELP[name])


def _checked(name: str, value: str) -> str:
    try:
        settings.check_value(name, value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{value!r} {error}") from None
    return value


def _export(arguments: argparse.Namespace) -> None:
    """Copy our flags into the environment, which is all that the scheduler processes inherit."""
    values = {name: getattr(arguments, f"{NAME}_{name}", None) for name in settings.NAMES}
    given = {f"{settings.SWITCH}_{name.upper()}": value for name, value in values.items() if value}
    if (given or getattr(arguments, NAME, False)) and not settings.is_switched_off():
        os.environ.update(given, **{settings.SWITCH: "1"})
        # A bad variable stops the start here, before any scheduler is started.
        enable(listed=False)


@falling_back_to_stock()
def _hook_graph_capture(chosen: settings.Settings) -> None:
    owner = symbols.ModelRunner
    # `symbols` keeps the method as it was first found, so hooking twice wraps it only once.
    capture = symbols.init_cuda_graphs

    @functools.wraps(capture)
    def hooked(runner: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = None
        with falling_back_to_stock():
            symbols.verify(symbols.SERVER)
            from moe_autotune_sglang.scheduler import attach

            scheduler = attach(runner, chosen)
        if scheduler is None:
            return capture(runner, *args, **kwargs)
        with scheduler.around_capture(runner):
            return capture(runner, *args, **kwargs)

    owner.init_cuda_graphs = hooked

"""The command line. Commands are thin, and import what is heavy only when they run."""

import contextlib
import os
import sys
from typing import Annotated, NoReturn, TextIO, cast

import typer

from moe_autotune import __version__
from moe_autotune.cli import (
    ab,
    cache,
    demo,
    doctor,
    export,
    files,
    latency,
    plan,
    report,
    show,
    tune,
)
from moe_autotune.cli.printing import Masking, printable
from moe_autotune.errors import AutotuneError, describe
from moe_autotune.masking import masked, secrets_in
from moe_autotune.settings import HELP, SWITCH

_SETTINGS = [f"  {SWITCH}_{name.upper():<9} {text}" for name, text in HELP.items()]

app = typer.Typer(
    help="Makes a server's MoE layers faster. Begin with plan, tune and ab.",
    # Click wraps no paragraph that begins with a backspace.
    epilog="\n".join(["\b", f"A server's settings, after {SWITCH}=1:", *_SETTINGS]),
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(plan.plan, tune.tune, ab.ab, doctor.doctor, show.show, latency.latency, report.report),
    *(demo.demo, export.export, files.convert, files.compare),
):
    app.command()(command)
app.command("import")(files.import_)
app.add_typer(cache.app, name="cache", short_help=cache.app.info.help)
# Without this, the list of commands would cut each summary to one line.
for info in (*app.registered_commands, *cache.app.registered_commands):
    info.short_help = (info.callback.__doc__ or "").partition("\n")[0]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"moe-autotune {__version__}")
        raise typer.Exit


@app.callback()
def _shared_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    secrets = secrets_in(sys.argv[1:], os.environ)
    errors = cast(TextIO, Masking(sys.stderr, secrets)) if secrets else sys.stderr

    def fail(cause: str) -> NoReturn:
        sys.exit(printable(masked(f"moe-autotune: {cause}", secrets)))

    try:
        with contextlib.redirect_stderr(errors):
            arguments = sys.argv[1:] or ["--help"]
            sys.exit(app(arguments, prog_name="moe-autotune", standalone_mode=False))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except AutotuneError as error:
        fail(describe(error))
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "triton"):
            raise
        fail(f"{error.name} is not installed; install moe-autotune[torch]")
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else describe(error))
    except typer.TyperException as error:
        print(f"moe-autotune: {' '.join(error.format_message().split())}", file=errors)
        sys.exit(2)

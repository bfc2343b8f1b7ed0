"""The options and helpers that several commands share."""

import contextlib
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.commands.paths import expanded
from moe_autotune.engine.description import known_engines
from moe_autotune.errors import InputError

INTERRUPTED = 130
_ENGINES = " or ".join(known_engines())
_BACKEND_FLAGS = ", or ".join(f"{e.title}'s {e.backend_flag}" for e in known_engines().values())
CacheOption = Annotated[
    Path | None,
    typer.Option(help="The cache file. Default: $MOE_AUTOTUNE_CACHE, else the user's own."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")]
WorkloadOption = Annotated[
    str, typer.Option(help="The pool's name. Default: $MOE_AUTOTUNE_WORKLOAD, else default.")
]
ModelArgument = Annotated[str, typer.Argument(help="A config.json, a folder or a Hugging Face id.")]
SERVER_HELP = "The server's command, after --. Or a config.json, a folder or a Hugging Face id."
ServerArgument = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND... | MODEL", help=SERVER_HELP)
]
EngineOption = Annotated[str, typer.Option(help=f"{_ENGINES}. Default: the installed one.")]
TpOption = Annotated[
    int, typer.Option("--tp", "-tp", help="The ranks over which each expert is split.")
]
EpOption = Annotated[
    int, typer.Option("--ep", "-ep", help="The ranks among which the experts are divided.")
]
QuantizationOption = Annotated[str, typer.Option(help="As the server's --quantization.")]
BackendOption = Annotated[
    str,
    typer.Option(help=f"As {_BACKEND_FLAGS}. `tune` also takes best, which times every backend."),
]
MaxTokensOption = Annotated[
    int | None, typer.Option(help="The server's largest batch. Default: the command's, else 16384.")
]
TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let the engine run the model's own code.")
]


def model_or_command(words: list[str] | None) -> str | list[str]:
    """One word is a model, unless it stands after `--` and is a whole command in quotes."""
    words = words or [""]
    is_quoted = sys.argv[-2:-1] == ["--"] and " " in words[0] and not Path(words[0]).exists()
    return words if len(words) > 1 or is_quoted else words[0]


def token_counts(given: list[str]) -> list[int]:
    words = re.findall(r"[^,\s]+", " ".join(given))
    if bad := [word for word in words if not re.fullmatch(r"[0-9]{1,9}", word)]:
        raise InputError(f"--tokens {bad[0]!r} is no token count; give such as 1,8,64")
    return [int(word) for word in words]


def output_path(path: Path | None) -> Path | None:
    """Returns the expanded path, or None for standard output."""
    return None if path is None or path == Path("-") else expanded(path)


@contextlib.contextmanager
def engine_output_aside() -> Iterator[None]:
    """Send an engine's log to standard error, and hide its warnings about unused imports."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        yield


def stop_as_on_ctrl_c() -> None:
    """A job is stopped with SIGTERM, and a closed terminal sends SIGHUP, unless under `nohup`."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)

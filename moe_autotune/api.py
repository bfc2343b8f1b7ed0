"""The commands as functions. Their arguments are the commands' options (docs/commands.md).

`plan`, `doctor` and `tune` take a model, or the words of a server's command in its place.

Each raises `AutotuneError` with a line that names the cause, or `OSError` from the file system.
What needs numpy is imported only by a call, which keeps the command line quick.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_autotune.commands.compare import Comparison, compare_files
from moe_autotune.commands.convert import convert_file
from moe_autotune.commands.export import export_formats, export_selection
from moe_autotune.commands.import_files import Imported, import_into
from moe_autotune.commands.latency import Latency, Wanted, latencies
from moe_autotune.commands.paths import AnyPath, cache_path, existing_cache, expanded, file_or_cache
from moe_autotune.commands.selection import Selection
from moe_autotune.commands.show import as_json
from moe_autotune.errors import InputError
from moe_autotune.formats.documents import WITH_LATENCIES, with_folders_opened
from moe_autotune.formats.model_config import read_model
from moe_autotune.formats.text import plain
from moe_autotune.offline.plugin import Target
from moe_autotune.offline.server_command import ServerCommand, read_command
from moe_autotune.server import unwatched
from moe_autotune.settings import Settings, named_workload, settings_for_command

if TYPE_CHECKING:
    from moe_autotune.commands.doctor import Diagnosis
    from moe_autotune.commands.plan import Plan
    from moe_autotune.commands.tune import Tuned

TUNE_BUDGET_S = 3600.0


def plan(
    model: AnyPath | Sequence[str],
    *,
    tp: int = 1,
    ep: int = 1,
    engine: str = "",
    engine_version: str = "",
    device: str = "",
    quantization: str = "",
    max_tokens: int | None = None,
    workload: str = "",
    cache: AnyPath | None = None,
) -> Plan:
    """Returns what would be tuned for a `config.json`, a folder or a Hugging Face id."""
    from moe_autotune.commands import plan as command
    from moe_autotune.commands.plan.for_server import plan_server
    from moe_autotune.commands.plan.outlook import ServerOptions

    if not isinstance(model, str | os.PathLike):
        server = _server(model, engine, tp, ep, quantization)
        settings = server.settings(_optional(cache), workload.strip())
        return plan_server(server, max_tokens, settings, engine_version, device.strip())
    options = ServerOptions(engine, engine_version, device.strip(), quantization.strip().lower())
    settings = settings_for_command(cache_path(cache), workload.strip())
    return command.plan(os.fspath(model), tp, ep, max_tokens, settings, options)


def latency(
    model: AnyPath,
    files: Sequence[AnyPath] = (),
    *,
    tokens: int | Sequence[int],
    tp: int = 1,
    ep: int = 1,
    engine: str = "",
    device: str = "",
    dtype: str = "",
    distribution: str = "",
    extrapolate: bool = False,
    cache: AnyPath | None = None,
) -> list[Latency]:
    """Returns one MoE layer's time by each curve of these files, or else of the cache."""
    paths = _paths(files)
    paths += [existing_cache(cache)[0]] if cache or not paths else []
    counts = [tokens] if isinstance(tokens, int) else tokens
    wanted = Wanted(tp, ep, engine, device, dtype, distribution)
    return latencies(os.fspath(model), paths, counts, wanted, extrapolate=extrapolate)


def tune(
    model: AnyPath | Sequence[str],
    *,
    engine: str = "",
    tp: int = 1,
    ep: int = 1,
    quantization: str = "",
    moe_backend: str = "auto",
    tokens: Sequence[int] = (),
    max_tokens: int | None = None,
    budget_s: float = TUNE_BUDGET_S,
    trust_remote_code: bool = False,
    workload: str = "",
    cache: AnyPath | None = None,
    progress: Callable[[str, float, int], None] = unwatched,
) -> list[Tuned]:
    """Fill the cache ahead of a server. The engine takes over the process, so call this once.

    `progress` is given a stage's name, the amount done, and the total amount.
    """
    from moe_autotune.commands import tune as command

    def ahead(own: Settings) -> Settings:
        return Settings(own.cache.absolute(), budget_s, workload=own.workload, kernels=own.kernels)

    options = tp, ep, quantization, moe_backend, trust_remote_code
    if not isinstance(model, str | os.PathLike):
        server = _server(model, engine, *options)
        settings = ahead(server.settings(_optional(cache), workload.strip()))
        return command.tune_server(server, settings, tokens, max_tokens, progress)
    target = Target(os.fspath(model), *options)
    settings = ahead(settings_for_command(cache_path(cache), workload.strip()))
    return command.tune(engine, target, settings, tokens, max_tokens, progress)


def doctor(
    model: AnyPath | Sequence[str] = "",
    *,
    engine: str = "",
    tp: int = 1,
    ep: int = 1,
    quantization: str = "",
    moe_backend: str = "auto",
    trust_remote_code: bool = False,
    cache: AnyPath | None = None,
    strict: bool = False,
) -> Diagnosis:
    """Check whether a server would be tuned here.

    If a model is given, the engine takes over the process, as it does in `tune`.
    """
    from moe_autotune.commands.doctor import Diagnosis, diagnose, diagnose_server

    options = tp, ep, quantization, moe_backend, trust_remote_code
    if isinstance(model, str | os.PathLike):
        findings = diagnose(engine, Target(os.fspath(model), *options), _optional(cache))
    else:
        findings = diagnose_server(_server(model, engine, *options), _optional(cache))
    return Diagnosis(findings, strict)


def report(files: Sequence[AnyPath] = (), output: AnyPath | None = "report.html") -> None:
    """Write an HTML report on caches and latency tables, by default on the cache.

    If `output` is None, the report goes to standard output.
    """
    from moe_autotune.commands.report import write_report

    paths = with_folders_opened(_paths(files), WITH_LATENCIES)
    write_report(paths or [existing_cache(None)[0]], _optional(output))


def show(file: AnyPath | None = None) -> dict[str, Any]:
    """Returns what `show --json` prints for any known file, by default for the cache."""
    return dict(plain(as_json(*file_or_cache(file))))


def convert(source: AnyPath, target: AnyPath | None) -> None:
    """Write a file in its clean form, or as CSV or parquet by the target's extension.

    If `target` is None, the result goes to standard output.
    """
    convert_file(expanded(source), _optional(target))


def compare(
    a: AnyPath | None = None, b: AnyPath | None = None, *, only_a: str = "", only_b: str = ""
) -> Comparison:
    """Compare two files of one kind, row by row. Ratios are B over A.

    Without `b`, both sides are from `a`, which is by default the cache. They are then its stock and
    its tuned rows, unless `only_a` and `only_b` differ.
    """
    first = expanded(a) if a else existing_cache(None)[0]
    return compare_files(first, _optional(b), only_a, only_b)


def import_files(
    files: Sequence[AnyPath],
    *,
    model: AnyPath = "",
    workload: str = "",
    skip_bad: bool = False,
    cache: AnyPath | None = None,
) -> Imported:
    """Import shape logs and tactic caches as traffic, and engines' config files as candidates."""
    only = read_model(os.fspath(model)) if model else None
    workload = workload.strip() or named_workload() or Settings.workload
    return import_into(cache_path(cache), _paths(files), only, workload, skip_bad=skip_bad)


def export(
    output: AnyPath | None,
    *,
    format: str = "",
    engine: str = "",
    version: str = "",
    device: str = "",
    model: str = "",
    stock: bool = False,
    workload: str = "",
    aiconfigurator: AnyPath | None = None,
    system: str = "",
    cache: AnyPath | None = None,
) -> list[str]:
    """Write the cache's contents in another format, and return the lines that the command prints.

    If `output` is None, text goes to standard output.
    """
    if format.lower() not in ("", *export_formats()):
        raise InputError(f"{format!r} is no format; use {', '.join(export_formats())}")
    path, held = existing_cache(cache)
    workload = workload.strip() or named_workload()
    selection = Selection(path, held, engine, version, device, model, stock, workload)
    return export_selection(
        selection, format.lower(), _optional(output), _optional(aiconfigurator), system
    )


def _server(words: Sequence[str], engine: str, *options: object) -> ServerCommand:
    """`options` are those that a server's command replaces, which must be at their defaults."""
    server = read_command([os.fspath(word) for word in words])
    if engine.lower() not in ("", server.engine.name):
        raise InputError(f"the command starts {server.engine.title}; leave out --engine")
    if options != (1, 1, "", "auto", False)[: len(options)]:
        raise InputError(
            "the server's command gives its layout, weights and backend",
            fix="leave out --tp, --ep, --quantization, --moe-backend and --trust-remote-code",
        )
    return server


def _optional(path: AnyPath | None) -> Path | None:
    return expanded(path) if path else None


def _paths(files: Sequence[AnyPath]) -> list[Path]:
    """Returns the files as paths. A single path is one file, and not a sequence of them."""
    return [expanded(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]

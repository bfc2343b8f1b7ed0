"""What the commands have in common."""

from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.errors import AutotuneError, CacheError
from moe_autotune.settings import default_cache, default_workload
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache

CacheOption = Annotated[
    Path | None,
    typer.Option(help="The cache file. Default: $MOE_AUTOTUNE_CACHE, else the user's own."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")]
WorkloadOption = Annotated[
    str, typer.Option(help="The pool's name. Default: $MOE_AUTOTUNE_WORKLOAD, else default.")
]


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise AutotuneError(f"{path} names a home folder that does not exist") from None


def output_path(path: Path | None) -> Path | None:
    """None for standard output."""
    return None if path is None or path == Path("-") else expanded(path)


def cache_path(path: Path | None) -> Path:
    return expanded(path) if path else default_cache()


def workload_name(name: str) -> str:
    return name.strip() or default_workload()


def existing_cache(path: Path | None) -> tuple[Path, Cache]:
    path = cache_path(path)
    if not path.exists():
        raise CacheError(f"there is no cache at {path}; start a server with MOE_AUTOTUNE=1 first")
    return path, read_cache(path)

"""What the commands have in common."""

from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.errors import AutotuneError, CacheError
from moe_autotune.settings import default_cache
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache

CacheOption = Annotated[
    Path | None,
    typer.Option(help="The cache file. Default: $MOE_AUTOTUNE_CACHE, else the user's own."),
]


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise AutotuneError(f"{path} names a home folder that does not exist") from None


def existing_cache(path: Path | None) -> tuple[Path, Cache]:
    path = expanded(path) if path else default_cache()
    if not path.exists():
        raise CacheError(f"there is no cache at {path}; start a server with MOE_AUTOTUNE=1 first")
    return path, read_cache(path)

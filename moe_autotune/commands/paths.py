"""Paths as users give them."""

from os import PathLike
from pathlib import Path

from moe_autotune.errors import AutotuneError, CacheError
from moe_autotune.formats.documents import Document, read_document
from moe_autotune.settings import default_cache
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache

AnyPath = str | PathLike[str]


def expanded(path: AnyPath) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise AutotuneError(f"{path} names a home folder that does not exist") from None


def cache_path(path: AnyPath | None) -> Path:
    return expanded(path) if path else default_cache()


def existing_cache(given: AnyPath | None, *, any_size: bool = False) -> tuple[Path, Cache]:
    path = cache_path(given)
    if not path.exists():
        raise CacheError(f"there is no cache at {path}; start a server with MOE_AUTOTUNE=1 first")
    if path.is_file() and not path.stat().st_size:
        raise CacheError(f"the cache {path} is an empty file; nothing has been saved to it")
    return path, read_cache(path, any_size=any_size)


def file_or_cache(file: AnyPath | None, cache: AnyPath | None = None) -> tuple[Path, Document]:
    """Returns a file of any known kind, or else the cache."""
    return (expanded(file), read_document(expanded(file))) if file else existing_cache(cache)

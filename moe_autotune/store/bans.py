"""Keeps an operator's bans through damage to the rest of the cache.

All else in a cache can be measured again. So each save leaves a copy of the bans and their lifts in
the crash journal's folder, and each read merges that copy in. A cache that has no copy yet, as it
comes from another host or an earlier release, still has its bans picked out of the damaged bytes.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack

from moe_autotune.records import Ban
from moe_autotune.store.codec import Plain, decode, id_of, pack
from moe_autotune.store.deaths import journal_of
from moe_autotune.store.tables import is_ban

# A rejection's key is a packed string of three ids, and its record is a small map.
_KEY = re.compile(rb"\xd9[27](\w{16})/(\w{16})/(\w{16})(?:/True)?(?=[\x80-\x8f])")
_MOST_RECORD_BYTES = 4096


def copy_of(cache: Path) -> Path:
    return journal_of(os.path.realpath(cache)) / "bans.msgpack"


def salvaged(damaged: bytes) -> Iterator[Ban]:
    """Yields the bans that are whole. An id is a hash, so it proves the value that it names."""

    def resolve(kind: type, key: str) -> Any:
        for found in re.finditer(re.escape(pack(key)) + rb"(?=[\x80-\x8f])", damaged):
            with contextlib.suppress(ValueError, TypeError):
                value: Any = decode(kind, _map_at(damaged, found.end()), resolve)
                if id_of(value) == key:
                    return value
        raise ValueError(f"{key} is damaged")

    for found in _KEY.finditer(damaged):
        if is_ban(plain := _map_at(damaged, found.end())):
            with contextlib.suppress(ValueError, TypeError):
                yield decode(Ban, plain, resolve)


def _map_at(data: bytes, start: int) -> Plain:
    """Returns an empty map if it is damaged."""
    unpacker = msgpack.Unpacker(max_buffer_size=_MOST_RECORD_BYTES)
    unpacker.feed(data[start : start + _MOST_RECORD_BYTES])
    try:
        return dict(unpacker.unpack())
    except (ValueError, TypeError, msgpack.UnpackException):
        return {}

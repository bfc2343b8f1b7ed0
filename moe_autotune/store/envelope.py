"""The outer layer of a cache file: its header, its format version and its checksum."""

import hashlib

import msgpack

from moe_autotune.errors import CacheError, DamagedCacheError
from moe_autotune.store.codec import Plain, pack

FORMAT = "moe-autotune"
VERSION = 1
_HEADER = pack("format") + pack(FORMAT)


def has_header(data: bytes) -> bool:
    """Whether a file begins as every cache does, with a small map whose first key is `format`."""
    return data.startswith(_HEADER, 1)


def unwrap(data: bytes) -> tuple[Plain, Plain]:
    """Returns the envelope without its body, and the tables of the body, each still packed."""
    envelope = unpack_map(data)
    version, body = envelope.get("version"), envelope.get("body")
    intact = isinstance(body, bytes) and envelope.get("checksum") == _checksum(body)
    if envelope.get("format") != FORMAT or type(version) is not int:
        raise DamagedCacheError("it is not a moe-autotune cache")
    # The checksum covers the version, so a match means that the number itself is damaged.
    if version > VERSION and not intact:
        raise CacheError(f"it has format {version}; this release reads format {VERSION}")
    if version != VERSION or not intact:
        raise DamagedCacheError("its checksum does not match")
    tables = unpack_map(envelope.pop("body"))
    return envelope, tables


def wrap(body: bytes, envelope: Plain) -> bytes:
    """`envelope` is the one that was read, so that the keys of later releases survive."""
    ours = {"format": FORMAT, "version": VERSION, "checksum": _checksum(body), "body": body}
    return pack({"format": FORMAT} | envelope | ours)


def unpack_map(data: bytes) -> Plain:
    try:
        value = msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise DamagedCacheError("it is cut short or is not msgpack") from None
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise DamagedCacheError("it is not a moe-autotune cache")
    return value


def _checksum(body: bytes) -> str:
    digest = hashlib.sha256(f"{FORMAT} {VERSION}\n".encode())
    digest.update(body)
    return digest.hexdigest()

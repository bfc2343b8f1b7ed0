"""Records to plain msgpack values and back, with every type checked on the way in."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import msgpack

from moe_autotune.records import Candidate, Config, Environment, LayerShape, StepCount

T = TypeVar("T")
Plain = dict[str, Any]

SHARED: dict[type, str] = {
    Environment: "environments",
    LayerShape: "shapes",
    Candidate: "candidates",
}
"""Values that many records refer to. Each is stored once in its table, under its id."""

_MAY_BE_ZERO = {"at", "day", "quant_block", "fused_shared"}
_LARGEST_NUMBER = 2**37  # above any size, and as a Unix time still before the year 9999


def pack(value: object) -> bytes:
    return bytes(msgpack.packb(value))


@functools.lru_cache(maxsize=4096)
def id_of(value: Environment | LayerShape | Candidate) -> str:
    return hashlib.sha256(pack(sorted(encode(value).items()))).hexdigest()[:16]


def encode(record: Any) -> Plain:
    """A field at its default is left out, so that adding a field changes no existing id."""
    return {
        field.name: _encode_value(value)
        for field in dataclasses.fields(record)
        if (value := getattr(record, field.name)) != field.default
    }


def _encode_value(value: Any) -> object:
    if type(value) in SHARED:
        return id_of(value)
    if isinstance(value, Config):
        return dict(value)
    if isinstance(value, tuple):
        return pack(value)  # kept packed, so that a merge does not have to walk it
    return value


def decode(kind: type[T], plain: Plain, resolve: Callable[[type, str], object]) -> T:
    """Raises ValueError or TypeError on nonsense. Unknown fields are passed over."""
    return kind(
        **{
            name: _decode_value(name, hint, plain[name], resolve)
            for name, hint in _hints(kind).items()
            if name in plain
        }
    )


_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _decode_value(
    name: str, hint: Any, value: Any, resolve: Callable[[type, str], object]
) -> object:
    if hint in SHARED:
        return resolve(hint, value)
    if hint is Config:
        if isinstance(value, dict) and all(isinstance(v, int | str) for v in value.values()):
            return Config(value)
    elif hint in (str, bool):
        if type(value) is hint:
            return value
    elif typing.get_origin(hint) is tuple:
        counts = tuple(StepCount(*count) for count in msgpack.unpackb(value))
        if all(type(n) is int and n > 0 for count in counts for n in count):
            return counts
    elif value is None:
        if isinstance(None, hint):
            return None
    elif type(value) in (int, int if hint is int else float) and (
        0 < value < _LARGEST_NUMBER or (value == 0 and name in _MAY_BE_ZERO)
    ):
        return value
    raise ValueError(f"{name} cannot be {value!r:.40}")

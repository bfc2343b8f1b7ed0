"""Converts records to plain msgpack values and back, and checks every type that it reads."""

import dataclasses
import functools
import hashlib
import itertools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import msgpack

from moe_autotune.records import Candidate, Config, Environment, LayerShape, StepCount

T = TypeVar("T")
Plain = dict[str, Any]
Resolve = Callable[[type, str], object]

SHARED: dict[type, str] = {
    Environment: "environments",
    LayerShape: "shapes",
    Candidate: "candidates",
}
"""Values that many records refer to. Each is stored once in its table, under its id."""

ID_LENGTH, SHORT_ID_LENGTH = 16, 8

_MAY_BE_ZERO = {"at", "day", "quant_block", "fused_shared", "active_experts", "busiest_load"}
_NONSENSE = object()
# This is above any size, and as a Unix time it is still before the year 9999.
_LARGEST_NUMBER = 2**37


def pack(value: object) -> bytes:
    return bytes(msgpack.packb(value))


@functools.lru_cache(maxsize=1 << 15)
def id_of(value: Environment | LayerShape | Candidate) -> str:
    return hashlib.sha256(pack(sorted(encode(value).items()))).hexdigest()[:ID_LENGTH]


def short_id(candidate: Candidate) -> str:
    """Returns the id that an operator sees in logs and tables."""
    return id_of(candidate)[:SHORT_ID_LENGTH]


def encode(record: Any) -> Plain:
    """Returns the fields that differ from their defaults, so that a new field changes no id."""
    return {
        field.name: _encode_value(value)
        for field in dataclasses.fields(record)
        if (value := getattr(record, field.name)) != field.default
    }


def storable(text: str) -> str:
    """Returns the text as the cache holds it."""
    return text.encode(errors="backslashreplace").decode()


def _encode_value(value: Any) -> object:
    if type(value) in SHARED:
        return id_of(value)
    if isinstance(value, Config):
        return dict(value)
    if isinstance(value, str):
        # A name from a path or a variable may hold bytes that are not UTF-8, which msgpack refuses.
        return storable(value)
    if isinstance(value, tuple):
        # A tuple is kept packed, so that a merge does not have to walk it.
        return pack(value)
    return value


def decode(kind: type[T], plain: Plain, resolve: Resolve) -> T:
    """Raises ValueError or TypeError if the record is malformed. Unknown fields are ignored."""
    values = {}
    for name, shared, parse, is_required in _fields(typing.cast(type, kind)):
        if name in plain:
            values[name] = value = resolve(shared, plain[name]) if shared else parse(plain[name])
            if value is _NONSENSE:
                raise ValueError(f"{name} cannot be {plain[name]!r:.40}")
        elif is_required:
            raise ValueError(f"{name} is missing")
    # A frozen dataclass's own constructor would take as long as all of the above. A field that is
    # left out finds its default in the class.
    record = object.__new__(kind)
    object.__setattr__(record, "__dict__", values)
    return record


@functools.cache
def _fields(kind: type) -> list[tuple[str, type | None, Callable[[Any], object], bool]]:
    hints = typing.get_type_hints(kind).items()
    shared = {hint: each for each in SHARED for hint in (each, each | None)}
    return [
        (name, shared.get(hint), _parser(name, hint), not hasattr(kind, name))
        for name, hint in hints
    ]


def _parser(name: str, hint: Any) -> Callable[[Any], object]:
    if hint is Config:
        return _config
    if hint in (str, bool, bool | None):
        kinds = typing.get_args(hint) or (hint,)
        return lambda value: value if type(value) in kinds else _NONSENSE
    if typing.get_origin(hint) is tuple:
        return _step_counts if typing.get_args(hint)[0] is StepCount else _sums
    types = (int,) if hint is int else (int, float)
    others = [0] if name in _MAY_BE_ZERO else []
    may_be_none = type(None) in typing.get_args(hint)
    return lambda value: (
        value
        if (type(value) in types and 0 < value < _LARGEST_NUMBER)
        or value in others
        or (value is None and may_be_none)
        else _NONSENSE
    )


def _config(value: Any) -> object:
    sound = isinstance(value, dict) and all(isinstance(v, int | str) for v in value.values())
    return Config(value) if sound else _NONSENSE


def _step_counts(value: Any) -> object:
    # A fleet's cache can hold a million of these, so no Python code runs for each.
    rows = msgpack.unpackb(value)
    numbers = list(itertools.chain.from_iterable(rows))
    is_sound = {*map(len, rows)} <= {3} and {*map(type, numbers)} <= {int}
    if not is_sound or min(numbers, default=1) < 1:
        return _NONSENSE
    return tuple(map(tuple.__new__, itertools.repeat(StepCount), rows))


def _sums(value: Any) -> object:
    sums = tuple(msgpack.unpackb(value))
    return sums if all(type(n) is int and n >= 0 for n in sums) else _NONSENSE

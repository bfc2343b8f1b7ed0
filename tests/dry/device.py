"""What a test can tell the dry device and read from it, in a process that runs on it."""

import contextlib
import ctypes
import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple


class Run(NamedTuple):
    """A labelled kernel that the device has run."""

    label: Any
    times: int
    replayed: bool
    """Whether it was part of a graph."""


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.dry_describe_launches.argtypes = ctypes.c_double, ctypes.c_char_p
    library.dry_take_runs.restype = library.dry_take_broken_rules.restype = ctypes.c_char_p
    return library


@contextlib.contextmanager
def launches_take(ms: float, label: object = None) -> Iterator[None]:
    """Each kernel that this thread launches or captures in the block takes `ms` whenever it runs.

    `take_runs` reports those that have a label, which may be anything that JSON can hold.
    """
    _library().dry_describe_launches(ms, b"" if label is None else json.dumps(label).encode())
    try:
        yield
    finally:
        _library().dry_describe_launches(0, None)


def take_runs() -> list[Run]:
    """The labelled kernels that have run since the last call."""
    lines = (line.split(" ", 2) for line in _library().dry_take_runs().decode().splitlines())
    return [Run(json.loads(label), int(times), graph == "1") for times, graph, label in lines]


def take_broken_rules() -> list[str]:
    """The calls since the last one that CUDA would have refused, even if their error was caught."""
    text: str = _library().dry_take_broken_rules().decode()
    return text.splitlines()

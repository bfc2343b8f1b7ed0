"""Reads text and JSON from other people's files, within limits of size and depth."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moe_autotune.errors import InputError

MAX_BYTES = 256 << 20
MAX_NESTED_BYTES = 8 << 20
"""The limit for JSON and Python literals, which take up to 100 times their size to parse."""
MAX_DEPTH = 32


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    with path.open("rb") as file:
        if path.stat().st_size > limit or len(data := file.read(limit + 1)) > limit:
            raise InputError(f"{path} is larger than {limit >> 20} MiB")
    return data


def decode(path: Path, data: bytes) -> str:
    """Returns the text, with `\\n` for every kind of line end."""
    try:
        text = data.decode(json.detect_encoding(data))
        # The decoders let half a surrogate pair through, and encoding it again catches that.
        text.encode()
    except UnicodeError:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8") from None
    # Files that were joined have a byte-order mark each.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")


def read_nested(path: Path) -> str:
    """Returns the text of a file that is to be parsed as JSON."""
    return decode(path, read_bytes(path, MAX_NESTED_BYTES))


def check_nesting(path: Path, text: str) -> None:
    if len(text) > MAX_NESTED_BYTES:
        raise InputError(f"{path} is larger than {MAX_NESTED_BYTES >> 20} MiB")
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", text))
    if any(depth > MAX_DEPTH for depth in itertools.accumulate(steps)):
        raise InputError(f"{path} is nested more than {MAX_DEPTH} deep")


def parse_json(path: Path, text: str) -> dict[str, Any]:
    check_nesting(path, text)
    try:
        value = json.loads(text, object_pairs_hook=lambda pairs: unique(path, pairs))
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise InputError(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
    except ValueError:
        raise InputError(f"{path} holds a number that is too long") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return value


def read_object(path: Path) -> dict[str, Any]:
    return parse_json(path, read_nested(path))


def unique(path: Path, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            raise InputError(f"{path} gives {quoted(key)} twice, with different values")
    return mapping


def place_of(path: Path, text: str, key: str) -> str:
    """Returns where a key of a JSON object or a Python dict is, for an error message."""
    found = re.search(f"[\"']{re.escape(key)}[\"']", text)
    if found is None:
        return f"{path}, at {quoted(key)}"
    lines = text[: found.start()].split("\n")
    return f"{path}, line {len(lines)}, column {len(lines[-1]) + 1}"


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def plain(value: object) -> Any:
    """Returns the value in JSON's containers, with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

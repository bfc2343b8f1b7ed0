"""Output for people and for programs."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TextIO

import typer

from moe_autotune.formats.text import plain
from moe_autotune.masking import masked


class Masking:
    """A stream that masks secrets in what is written to it, by us or by an engine's parser."""

    def __init__(self, stream: TextIO, secrets: Collection[str]) -> None:
        self._stream, self._secrets = stream, secrets

    def write(self, text: str) -> int:
        self._stream.write(masked(text, self._secrets))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def say(*lines: str, err: bool = False) -> None:
    typer.echo("\n".join(map(printable, lines)), err=err)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a foreign file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without its empty columns. Rich would take seconds for thousands of rows."""
    columns = []
    for heading, cells in zip(headings, zip(*rows, strict=True), strict=False):
        texts = [_cell(cell) for cell in cells]
        if any(texts):
            width = max(len(heading), *map(len, texts))
            align = str.ljust if any(isinstance(c, str) for c in cells) else str.rjust
            columns.append([align(text, width) for text in (heading, *texts)])
    say(*("  ".join(line).rstrip() for line in zip(*columns, strict=True)))


def say_json(value: object) -> None:
    typer.echo(json.dumps(plain(value), indent=2, default=str))


def _cell(cell: object) -> str:
    return "" if cell is None else f"{cell:.4f}" if isinstance(cell, float) else str(cell)

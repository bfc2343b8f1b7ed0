"""Parses a server's flags without its engine, whose own parser needs a GPU.

Each plugin has an `options.csv`, which is generated from that parser and from the engine's source.
"""

import argparse
import csv
import functools
import json
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from moe_autotune.errors import InputError, describe

_IS_FLAG = re.compile(r"--?[A-Za-z]")
_SUFFIXES = {"size": ("k m g t", "K M G T"), "SI size": ("k M G T", "Ki Mi Gi Ti")}
"""For each type of size, the suffixes of the powers of 1,000, and of those of 1,024."""


class Option(NamedTuple):
    """One spelling of a flag, or an environment variable."""

    word: str
    name: str
    """All spellings of one flag have the same name."""
    takes: str
    """The number of values, as argparse's `nargs`. It is empty for a variable."""
    type: str
    """It is `int`, `float`, `text`, or a type of size, which is an int such as 25.6k."""
    constant: str
    """What the flag stores if it has no value, such as False for a negation."""
    read_by: str
    """It is `moe` if the engine's MoE or quantization code depends on it."""


class Given(NamedTuple):
    """A flag on a command line."""

    word: str
    name: str
    values: list[Any]


@functools.cache
def read_options(package: str) -> dict[str, Option]:
    """Returns a plugin's table, by each option's word."""
    lines = (resources.files(package) / "options.csv").read_text().splitlines()
    return {row["word"]: Option(**row) for row in csv.DictReader(lines)}


def parse(
    arguments: Sequence[str], table: Mapping[str, Option]
) -> tuple[list[Given], list[str], list[str]]:
    """Returns the flags, the positional words, and the flags that the table lacks.

    The flags of a `--config` file come first. One that the table lacks may be of another release.
    """
    words = list(arguments)
    if "--config" in words[:-1]:
        path = words.pop(words.index("--config") + 1)
        words.remove("--config")
        # A list at the file's end must not take the model for one of its values.
        model = words[:1] if words and not _IS_FLAG.match(words[0]) else []
        words = [*model, *_words_in(Path(path), table), *words[len(model) :]]
    words, objects = _without_fields([_respelled(word, table) for word in words])
    # An object that is given field by field replaces one that is given whole.
    words += [word for flag, fields in objects.items() for word in (flag, json.dumps(fields))]
    parser = _Parser(add_help=False)
    for option in (option for option in table.values() if option.takes):
        takes = {"0": 0, "1": None}.get(option.takes, option.takes)
        nargs = int(takes) if isinstance(takes, str) and takes.isdecimal() else takes
        parser.add_argument(option.word, nargs=nargs, action=_Keep, dest="given", const=None)
    found, others = parser.parse_known_args(words, argparse.Namespace(given=[]))
    given = [_typed(table[word], values) for word, values in found.given]
    positional: list[str] = []
    unknown: list[Given] = []
    for word in others:
        if _IS_FLAG.match(word):
            flag, *values = word.split("=", 1)
            unknown.append(Given(flag, name_of(flag, table), list(values)))
        else:
            (unknown[-1].values if unknown else positional).append(word)
    return [*given, *unknown], positional, [each.word for each in unknown]


def name_of(flag: str, table: Mapping[str, Option]) -> str:
    return table[flag].name if flag in table else flag.lstrip("-").replace("-", "_")


def size_of(text: str, kind: str = "size") -> int:
    """Raises ValueError."""
    number = text.strip().rstrip(string.ascii_letters)
    suffix, (decimal, binary) = text.strip()[len(number) :], map(str.split, _SUFFIXES[kind])
    if suffix in decimal:
        return int(float(number) * 1000 ** (decimal.index(suffix) + 1))
    return int(number) << 10 * (binary.index(suffix) + 1) if suffix in binary else int(text)


def json_or_text(text: str) -> Any:
    for read in (json.loads, size_of):
        try:
            return read(text)
        except (ValueError, OverflowError):
            continue
    return text


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        lacking = re.fullmatch(r"argument (\S+): expected .*", message)
        raise InputError(f"{lacking[1]} needs a value" if lacking else f"in the flags, {message}")


class _Keep(argparse.Action):
    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        listed = [] if values is None else [values] if isinstance(values, str) else values
        namespace.given.append((self.option_strings[0], listed))


def _typed(option: Option, words: list[str]) -> Given:
    if not words and option.takes in ("0", "?"):
        constant = {"True": True, "False": False, "None": None}.get(
            option.constant, option.constant
        )
        return Given(option.word, option.name, [True if constant == "" else constant])
    readers: dict[str, Any] = {"int": int, "float": float}
    readers |= {kind: functools.partial(size_of, kind=kind) for kind in _SUFFIXES}
    if option.type not in readers:
        return Given(option.word, option.name, list(words))
    try:
        values = [None if word in ("", "None") else readers[option.type](word) for word in words]
    except (ValueError, OverflowError):
        kind = "a number" if option.type == "float" else "a whole number"
        raise InputError(f"{option.word} {' '.join(words)!r} must be {kind}") from None
    return Given(option.word, option.name, values)


def _respelled(word: str, table: Mapping[str, Option]) -> str:
    """A flag may have underscores. In some release, each of these could leave out its ending."""
    if level := re.fullmatch(r"-O=?(\d)", word):
        return f"--optimization-level={level[1]}"
    if not (match := re.fullmatch(r"(--[A-Za-z][\w-]*)([.=].*)?", word, re.DOTALL)):
        return word
    flag = match[1] if match[1] in table else match[1].replace("_", "-")
    spellings = (flag, f"{flag}-size", f"{flag}-path")
    return next((each for each in spellings if each in table), flag) + (match[2] or "")


def _without_fields(words: Sequence[str]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """Takes out words such as `--name.field value`, and returns the objects that they make."""
    rest, others, objects = iter(words), list[str](), dict[str, dict[str, Any]]()
    for word in rest:
        if not (field := re.fullmatch(r"(--?[A-Za-z][\w-]*)\.([^=]*?)(\+?)(?:=(.*))?", word, re.S)):
            others.append(word)
            continue
        if (text := next(rest, None) if field[4] is None else field[4]) is None:
            raise InputError(f"{word} needs a value")
        value = text.split(",") if field[3] else json_or_text(text)
        for key in reversed(field[2].split(".")):
            value = {key: value}
        objects[field[1]] = _merged(objects.get(field[1], {}), value)
    return others, objects


def _merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}
    return earlier + later if isinstance(earlier, list) and isinstance(later, list) else later


def _words_in(path: Path, table: Mapping[str, Option]) -> Iterator[str]:
    import yaml

    try:
        options = dict(yaml.safe_load(path.read_bytes()) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{path} is no YAML file of options ({describe(error)})") from None
    for name, value in options.items():
        flag = _respelled(f"--{name}", table)
        if isinstance(value, bool) and (flag not in table or table[flag].takes in ("0", "?")):
            negation = f"--no-{flag[2:]}"
            yield from [flag] if value else [negation] if negation in table else []
        elif isinstance(value, dict | bool):
            yield from (flag, json.dumps(value, default=str))
        elif value not in (None, []):
            yield from (flag, *map(str, value if isinstance(value, list) else [value]))

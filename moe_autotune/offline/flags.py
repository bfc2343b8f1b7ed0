"""Reads a server's flags without its engine, whose own parser needs a GPU."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_autotune.errors import InputError, describe
from moe_autotune.server import Deployment

_IS_FLAG = re.compile(r"--?[A-Za-z]")
_DTYPES = {"auto": "", "half": "float16", "float": "float32"}


@dataclass(frozen=True)
class ServerFlags:
    """What a server's flags say about its MoE layers. An empty field is left to the engine."""

    model: str
    tp: int
    ep: int
    """`tp` and `ep` are as in `LayerShape`, so their product is the number of the layer's ranks."""
    attention_ranks: int
    """The number of ranks among which the attention heads are divided."""
    gathered: int = 1
    """The number of data-parallel ranks whose batches a layer gets at once."""
    batch: int = 0
    """The largest batch of one of those."""
    shares_usual_batch: bool = False
    """Whether the engine's default for the largest batch is for all of those together."""
    graph_sizes: Sequence[int] = ()
    largest_graph: int = 0
    """It is -1 for a server without graphs."""
    dtype: str = ""
    quantization: str = ""
    deployment: Deployment = field(default_factory=Deployment)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The server's changes to the model's config."""
    left_alone: str = ""
    """Why the plugin would do nothing for this server."""
    notes: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Our own settings, where they are given as flags."""
    trust_remote_code: bool = False
    tokenizer: str = ""
    api_key: str = ""
    passed_over: Sequence[str] = ()

    @property
    def backend(self) -> str:
        return self.deployment.backend


class Flags:
    """A command line's flags, after those of its `--config` file. The last of a name holds."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.positional: list[str] = []
        """The words that belong to no flag. Reading a flag may show that there are more."""
        self._given: list[tuple[str, list[Any]]] = []
        self._read: set[str] = set()
        values: list[Any] = self.positional
        for word in arguments:
            if _IS_FLAG.match(word):
                name, *values = word.split("=", 1)
                flag, dot, key = name.partition(".")
                self._given.append((flag.replace("_", "-") + dot + key, values))
            else:
                values.append(word)
        if path := self.text("--config"):
            self._given[:0] = _in_config_file(Path(path))

    @property
    def passed_over(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._given if name not in self._read))

    def values(self, *names: str) -> list[Any] | None:
        """Returns None if the flag is absent. Its name may leave out `-size` or `-path`."""
        found = None
        for given, values in self._given:
            if {given, f"{given}-size", f"{given}-path"} & {*names}:
                self._read.add(given)
                found = values
            elif given in (f"--no-{name[2:]}" for name in names):
                self._read.add(given)
                found = None
        return found

    def option(self, name: str) -> Any:
        """Implements `Option`. A flag without a value, or with fields of its own, is True."""
        values = self.values(flag := f"--{name}".replace("_", "-"))
        if values is None:
            return any(given.startswith(f"{flag}.") for given, _ in self._given) or None
        return _json_or_text(str(values[0])) if values and values[0] else not values

    def is_on(self, *names: str) -> bool:
        values = self.values(*names)
        if values and str(values[0]).lower() not in ("true", "false", "1", "0"):
            self.positional += values
        return values is not None and str([*values, ""][0]).lower() not in ("false", "0")

    def text(self, *names: str) -> str:
        values = self.values(*names)
        if values == []:
            raise InputError(f"{names[0]} needs a value")
        self.positional += (values or [])[1:]
        return str(values[0]) if values else ""

    def dtype(self) -> str:
        given = self.text("--dtype")
        return _DTYPES.get(given, given)

    def number(self, *names: str, default: int = 1, least: int = 1) -> int:
        return _number(names[0], given, least) if (given := self.text(*names)) else default

    def numbers(self, name: str) -> list[int]:
        return [_number(name, str(value), 1) for value in self.values(name) or ()]

    def json(self, *names: str) -> dict[str, Any]:
        """Returns an object, with any fields that are given as in `--name.field value`."""
        given: Any = (self.values(*names) or [{}])[0]
        try:
            whole = dict(json.loads(given) if isinstance(given, str) else given)
        except (ValueError, TypeError):
            raise InputError(f"{names[0]} must be a JSON object, in quotes") from None
        for name, values in self._given:
            flag, *keys = name.split(".")
            if keys and flag in names and values:
                self._read.add(name)
                inner = whole
                for key in keys[:-1]:
                    inner = inner.setdefault(key, {})
                inner[keys[-1]] = _json_or_text(values[0])
        return whole


def _number(name: str, value: str, least: int) -> int:
    """`8k` is 8,000 and `8K` is 8,192."""
    match = re.fullmatch(r"(-?\d{1,9})([kK]?)", value)
    if not match or int(match[1]) < least:
        raise InputError(f"{name} {value!r} must be a whole number from {least}")
    return int(match[1]) * {"": 1, "k": 1000, "K": 1024}[match[2]]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _in_config_file(path: Path) -> list[tuple[str, list[Any]]]:
    import yaml

    try:
        options = dict(yaml.safe_load(path.read_bytes()) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{path} is no YAML file of options ({describe(error)})") from None
    return [
        (f"--{name}".replace("_", "-"), value if isinstance(value, list) else [value])
        for name, value in options.items()
        if value is not None
    ]

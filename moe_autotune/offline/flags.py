"""What a server's flags say about its MoE layers, and how a plugin asks for a flag."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_autotune.errors import InputError
from moe_autotune.formats.model_config import Hub
from moe_autotune.offline.options import Option, json_or_text, name_of, parse
from moe_autotune.server import Deployment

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
    api_key: str = ""
    passed_over: Sequence[str] = ()
    hub: Hub = field(default_factory=Hub)
    backend_by_variables: Mapping[str, str] = field(default_factory=dict)
    """By kind of weights, the backend that the server's variables choose if its flags name none."""
    refuses_split_blocks: bool = False
    """Whether the engine refuses a dense layer whose share on a rank splits an fp8 block."""

    @property
    def backend(self) -> str:
        return self.deployment.backend


class Flags:
    """A command line's flags. The last of a name holds, whichever spelling a caller asks for."""

    def __init__(self, arguments: Sequence[str], table: Mapping[str, Option]) -> None:
        self._table, self._read = table, set[str]()
        self._given, self.positional, self._unknown = parse(arguments, table)

    @property
    def passed_over(self) -> list[str]:
        return list(dict.fromkeys(each.word for each in self._given if each.name not in self._read))

    def doubts(self, variables: Mapping[str, str], understood: Collection[str]) -> Iterator[str]:
        """Yields why an answer may not hold. Call this once all that is understood has been read.

        `understood` names the further options and variables whose effect is known, or is none.
        """
        options = (self._table.get(word) for word in (*self.passed_over, *sorted(variables)))
        read = [o.word for o in options if o and o.read_by and o.name not in understood]
        if read:
            yield (
                f"the engine's MoE or quantization code reads {', '.join(read)}, whose effect is "
                "not known here, so this may not hold"
            )
        if unknown := [word for word in self._unknown if word in self.passed_over]:
            yield (
                f"our table of the engine's flags lacks {', '.join(unknown)}, so the engine may "
                "refuse the command, or this may not hold"
            )

    def values(self, flag: str) -> list[Any] | None:
        """Returns None if the flag is absent."""
        self._read.add(name := name_of(flag, self._table))
        return next((each.values for each in reversed(self._given) if each.name == name), None)

    def option(self, name: str) -> Any:
        """Implements `server.Option`."""
        values = self.values(f"--{name}".replace("_", "-"))
        value = None if values is None else [*values, True][0]
        return json_or_text(value) if isinstance(value, str) else value

    def is_on(self, *flags: str) -> bool:
        given = [values for values in map(self.values, flags) if values is not None]
        return any(str([*values, True][0]).lower() in ("true", "1") for values in given)

    def text(self, flag: str) -> str:
        value = next(iter(self.values(flag) or ()), None)
        return "" if value in (None, "None") else str(value)

    def dtype(self) -> str:
        given = self.text("--dtype")
        return _DTYPES.get(given, given)

    def number(self, flag: str, default: int = 1, least: int = 1) -> int:
        return _number(flag, given, least) if (given := self.text(flag)) else default

    def numbers(self, flag: str) -> list[int]:
        return [_number(flag, str(value), 1) for value in self.values(flag) or ()]

    def json(self, flag: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.text(flag) or "{}"))
        except (ValueError, TypeError):
            raise InputError(f"{flag} must be a JSON object, in quotes") from None


def is_true(variables: Mapping[str, str], name: str) -> bool:
    return variables.get(name, "").strip().lower() in ("1", "true", "yes", "y")


def _number(flag: str, value: str, least: int) -> int:
    number = json_or_text(value)
    if type(number) is not int or not least <= number < 1 << 31:
        raise InputError(f"{flag} {value!r} must be a whole number from {least}")
    return number

"""All that the commands ask of an engine's plugin, beyond its description."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from moe_autotune.engine.description import EngineDescription
from moe_autotune.engine.hookpoints import HookPoints
from moe_autotune.formats.model_config import Hub
from moe_autotune.offline.defaults import Defaults
from moe_autotune.offline.flags import Flags, ServerFlags
from moe_autotune.offline.options import Option
from moe_autotune.server import Deployment

TOP_TOKENS = 5
"""`ab` asks for the log-probabilities of this many tokens a step, which is OpenAI's limit."""
NO_PLAIN_HTTP = "it loads a server over plain HTTP on a local port; leave that flag out"
NO_TEXT = "it compares answers to text, with their log-probabilities; leave that flag out"
NOT_ALONE = "it starts only this command; start both sides yourself, and give --urls"
"""These three are the reasons that `flags_against_ab` gives."""


class Target(NamedTuple):
    """A model, and those of its server's options that decide its MoE layers."""

    model: str
    tp: int
    ep: int
    quantization: str
    moe_backend: str
    trust_remote_code: bool
    fuse_shared: bool = True
    """Whether the engine may run shared experts in the routed experts' kernel."""
    arguments: tuple[str, ...] = ()
    """The server's own. If there are any, the engine goes by them and by no other field
    than `moe_backend` and `fuse_shared`."""
    flags: str = ""
    """The digest by which the crash journal knows the server's command line."""
    deployment: Deployment = Deployment()
    hub: Hub = Hub()

    @property
    def ranks(self) -> int:
        return self.tp * self.ep


@dataclass(frozen=True)
class Setup:
    """What the demo's server is to serve, in terms that hold for every engine."""

    model: Path
    backend: str
    max_tokens: int
    """The largest batch."""
    context: int
    """The most tokens that a request may have, with its answer."""
    emulated: bool
    is_tiny: bool

    @property
    def max_requests(self) -> int:
        return min(4, self.max_tokens)


@dataclass(frozen=True)
class Launch:
    """How to start an engine. `--host` and `--port` are added to the command."""

    command: Sequence[str]
    environment: Mapping[str, str]


class Plugin(Protocol):
    """A plugin's module `for_commands`. Importing it must not import the engine.

    A plugin also has a module `offline`, which may import it, for `installed.building`.
    """

    DEFAULTS: Defaults
    OPTIONS: Mapping[str, Option]
    POINTS: HookPoints

    def emulate(self) -> None:
        """Prepare this process to run the engine on a CPU, before the engine is imported."""

    def read_flags(self, flags: Flags, variables: Mapping[str, str]) -> ServerFlags: ...

    def flags_against_ab(self, flags: Flags) -> dict[str, str]:
        """Returns those of the flags with which `ab` cannot work, each with the reason."""

    def overriding_flags(self, flags: Flags, settings: Mapping[str, str]) -> list[str]:
        """Returns words to put after these flags, so that these of our settings hold."""

    def demo_launch(self, setup: Setup, variables: Mapping[str, str]) -> Launch: ...


def plugin_of(engine: EngineDescription) -> Plugin:
    return cast(Plugin, importlib.import_module(f"moe_autotune_{engine.name}.for_commands"))

"""All that the commands ask of an engine's plugin, beyond its description."""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from moe_autotune.engine.defaults import Defaults
from moe_autotune.engine.description import EngineDescription
from moe_autotune.engine.flags import Flags, ServerFlags
from moe_autotune.engine.hookpoints import HookPoints

if TYPE_CHECKING:
    import torch

    from moe_autotune.offline.first_rank import Built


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


@dataclass(frozen=True)
class Load:
    """The requests with which `ab` loads a server."""

    requests: int
    concurrency: int
    input_tokens: int
    output_tokens: int
    prompts: Sequence[str] = ()
    """The user's own, in place of random ones of `input_tokens`."""


class Endpoint(NamedTuple):
    """A running server, as a benchmark client needs to know it."""

    url: str
    model: str
    tokenizer: str
    trust_remote_code: bool = False


class Plugin(Protocol):
    """A plugin's module `for_commands`. Importing it must not import the engine."""

    DEFAULTS: Defaults
    POINTS: HookPoints

    def emulate(self) -> None:
        """Prepare this process to run the engine on a CPU, before the engine is imported."""

    def build(
        self, target: Target, device: "torch.device", tokens: int
    ) -> AbstractContextManager["Built"]:
        """Have the engine build the model's first rank, for batches of up to `tokens`.

        If that is 0, the largest batch is that of the server.
        """

    def read_flags(self, flags: Flags, variables: Mapping[str, str]) -> ServerFlags: ...

    def benchmark_client(self, server: Endpoint, load: Load, seed: int, result: Path) -> list[str]:
        """Returns the command of the engine's own client. It may write files beside `result`."""

    def demo_launch(self, setup: Setup, variables: Mapping[str, str]) -> Launch: ...


def plugin_of(engine: EngineDescription) -> Plugin:
    return cast(Plugin, importlib.import_module(f"moe_autotune_{engine.name}.for_commands"))

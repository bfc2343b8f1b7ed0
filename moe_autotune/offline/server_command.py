"""A server's own command line, as `plan`, `doctor`, `tune` and `ab` take it after `--`."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from moe_autotune import masking
from moe_autotune.engine.description import EngineDescription, known_engines
from moe_autotune.errors import InputError
from moe_autotune.offline.flags import Flags, ServerFlags
from moe_autotune.offline.plugin import Target, plugin_of
from moe_autotune.settings import SWITCH, Settings, refuse_best, settings_for_command
from moe_autotune.store.launcher import flags_digest

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_WRAPPERS = {"docker", "podman", "nerdctl", "kubectl", "ssh", "sudo"}


@dataclass(frozen=True)
class ServerCommand:
    """A command that starts a server."""

    engine: EngineDescription
    variables: Mapping[str, str]
    """The assignments before the program."""
    words: Sequence[str]
    """The program and its arguments."""
    arguments: Sequence[str]
    """Those of `words` that the engine's parser reads."""
    flags: ServerFlags
    digest: str
    """As `Launch.flags` will be for this server."""
    secrets: Mapping[str, str] = field(repr=False)
    """For each secret in the command, the variable from which a printed line takes it."""

    @property
    def target(self) -> Target:
        flags = self.flags
        options = flags.quantization, flags.backend, flags.trust_remote_code
        return Target(
            flags.model,
            flags.tp,
            flags.ep,
            *options,
            arguments=tuple(self.arguments),
            flags=self.digest,
            deployment=flags.deployment,
        )

    @property
    def environment(self) -> dict[str, str]:
        """The server's variables, with its flags for our settings, which override those."""
        ours = {f"{SWITCH}_{name}".upper(): v for name, v in self.flags.settings.items()}
        texts = {k: ",".join(v) if isinstance(v, list) else str(v) for k, v in ours.items()}
        return {**os.environ, **self.variables, **texts}

    def settings(self, cache: Path | None, workload: str) -> Settings:
        """`cache` and `workload` are our own options, which may be empty."""
        refuse_best(self.environment)
        own = settings_for_command(None, environ=self.environment)
        wanted = settings_for_command(cache, workload, environ=self.environment)
        for name in {"cache", "workload"} & {*self.flags.settings}:
            if getattr(own, name) != getattr(wanted, name):
                raise InputError(f"the server's flags name another {name}; leave out --{name}")
        return wanted

    def line(self, variables: Mapping[str, str] | None = None, flags: Sequence[str] = ()) -> str:
        """Returns the command as a shell takes it, with these additions and without secrets."""
        words = [*_assignments({**self.variables, **(variables or {})}), *self.words, *flags]
        return " ".join(masking.shell_word(word, self.secrets) for word in words)


def read_command(given: Sequence[str]) -> ServerCommand:
    try:
        words = shlex.split(given[0]) if len(given) == 1 else list(given)
    except ValueError:
        raise InputError("a quotation in the server's command is not closed") from None
    words = words[1:] if words[:1] == ["env"] else words
    assignments = list(itertools.takewhile(_ASSIGNMENT.match, words))
    words, variables = words[len(assignments) :], dict(a.split("=", 1) for a in assignments)
    names = [Path(word).name for word in words]
    for start, engine in itertools.product(range(len(words)), known_engines().values()):
        for launcher in map(str.split, engine.launchers):
            if names[start : start + len(launcher)] == launcher:
                arguments = words[start + len(launcher) :]
                flags = plugin_of(engine).read_flags(Flags(arguments), {**os.environ, **variables})
                if not flags.model:
                    raise InputError("the server's command names no model")
                if wrappers := _WRAPPERS.intersection(names[:start]):
                    raise InputError(
                        f"{min(wrappers)} would not pass our variables on to the server",
                        fix="run this where the server runs, with the server's own command",
                    )
                digest = flags_digest(words[start + 1 :])
                whole = [*assignments, *words]
                secrets = masking.variables_for_secrets(whole, os.environ, public=[flags.model])
                return ServerCommand(engine, variables, words, arguments, flags, digest, secrets)
    usual = " or ".join(f"`{engine.launchers[0]} ...`" for engine in known_engines().values())
    shown = masking.masked(" ".join(words[:3]), masking.secrets_in(words, {}))
    raise InputError(
        f"{shown!r} starts no server that we know",
        fix=f"give one model, or `--` and then {usual}",
    )


def serving_variables(settings: Settings) -> dict[str, str]:
    """Returns the variables with which a server finds what `tune` has left for it."""
    variables = {SWITCH: "1", f"{SWITCH}_CACHE": str(settings.cache.absolute())}
    if settings.workload != Settings.workload:
        variables[f"{SWITCH}_WORKLOAD"] = settings.workload
    if settings.kernels is not Settings.kernels:
        variables[f"{SWITCH}_KERNELS"] = settings.kernels.value
    return variables


def shell_line(variables: Mapping[str, str]) -> str:
    return " ".join(masking.shell_word(word, {}) for word in _assignments(variables))


def _assignments(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]


def cache_options(settings: Settings) -> list[str]:
    """Returns the options that a command which we suggest needs for these settings."""
    usual = settings_for_command(None, environ={})
    options = {"--cache": settings.cache.absolute(), "--workload": settings.workload}
    needed = (pair for pair in options.items() if pair[1] not in (usual.cache, usual.workload))
    return [str(word) for pair in needed for word in pair]


def layout_note(tp: int, ep: int) -> str:
    return (
        f"--tp {tp} --ep {ep} stands for {tp * ep} GPUs here, which may not be what those flags "
        "mean to the engine; to be sure, give the server's own command line after `--`"
    )


def tune_line(server: ServerCommand, settings: Settings) -> str:
    return f"{shlex.join(['moe-autotune', 'tune', *cache_options(settings)])} -- {server.line()}"

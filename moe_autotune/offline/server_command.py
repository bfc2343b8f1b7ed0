"""A server's own command line, as `plan`, `doctor`, `tune` and `ab` take it after `--`."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from moe_autotune import masking
from moe_autotune.engine.description import EngineDescription, known_engines
from moe_autotune.errors import InputError
from moe_autotune.offline.flags import Flags, ServerFlags
from moe_autotune.offline.plugin import Target, plugin_of
from moe_autotune.offline.wrappers import Wrapped, unwrap
from moe_autotune.settings import SWITCH, Settings, settings_for_command
from moe_autotune.store.launcher import flags_digest


@dataclass(frozen=True)
class ServerCommand:
    """A command that starts a server."""

    engine: EngineDescription
    wrapped: Wrapped
    arguments: Sequence[str]
    """Those of `words` that the engine's parser reads."""
    given: Flags
    flags: ServerFlags
    digest: str
    """As `Launch.flags` will be for this server."""
    secrets: Mapping[str, str] = field(repr=False)
    """For each secret in the command, the variable from which a printed line takes it."""

    @property
    def variables(self) -> Mapping[str, str]:
        """The assignments before the program, and those of its wrappers."""
        return self.wrapped.variables

    @property
    def words(self) -> Sequence[str]:
        """The program and its arguments."""
        return self.wrapped.words

    def verify_runs_here(self) -> None:
        if self.wrapped.outside:
            raise InputError(
                f"{self.wrapped.outside[0]} would not pass our variables on to the server",
                fix="run this where the server runs, with the server's own command",
            )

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
            hub=flags.hub,
        )

    @property
    def environment(self) -> dict[str, str]:
        """The server's variables, with its flags for our settings, which override those."""
        ours = {f"{SWITCH}_{name}".upper(): v for name, v in self.flags.settings.items()}
        texts = {k: ",".join(v) if isinstance(v, list) else str(v) for k, v in ours.items()}
        kept = {k: v for k, v in os.environ.items() if k not in self.wrapped.unset}
        return {**kept, **self.variables, **texts}

    def settings(self, cache: Path | None, workload: str) -> Settings:
        """`cache` and `workload` are our own options, which may be empty."""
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
    engines = known_engines().values()
    launchers = [(engine, each.split()) for engine in engines for each in engine.launchers]
    wrapped = unwrap(given, re.compile("|".join(re.escape(words[0]) for _, words in launchers)))
    words, variables = wrapped.words, wrapped.variables
    for engine in engines:
        has_own = any(PurePosixPath(word).name == engine.name for word in words[:1])
        if engine.serving_image and engine.serving_image in wrapped.image and not has_own:
            words[:0] = engine.launchers[0].split()
    inherited = {k: v for k, v in os.environ.items() if not (wrapped.outside or k in wrapped.unset)}
    names = [PurePosixPath(word).name for word in words]
    for start, (engine, launcher) in itertools.product(range(len(words)), launchers):
        if names[start : start + len(launcher)] == launcher:
            arguments = words[start + len(launcher) :]
            given_flags = Flags(arguments, plugin_of(engine).OPTIONS)
            flags = plugin_of(engine).read_flags(given_flags, inherited | variables)
            if not flags.model:
                raise InputError("the server's command names no model")
            digest = flags_digest(words[start + 1 :])
            whole = [*_assignments(variables), *wrapped.outside, *words]
            secrets = masking.variables_for_secrets(whole, os.environ, public=[flags.model])
            if wrapped.unset:
                words[:0] = ["env", *(f"-u{name}" for name in sorted(wrapped.unset))]
            return ServerCommand(engine, wrapped, arguments, given_flags, flags, digest, secrets)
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
    ours = server.wrapped.around(["moe-autotune", "tune", *cache_options(settings)])
    return f"{' '.join(masking.shell_word(w, server.secrets) for w in ours)} -- {server.line()}"

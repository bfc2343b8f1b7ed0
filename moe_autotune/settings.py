"""Every option, from the environment and from an engine's own flag."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from moe_autotune import log
from moe_autotune.errors import SettingError

SWITCH = "MOE_AUTOTUNE"
MAX_BUDGET_S = 86_400
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Mode(StrEnum):
    """What a start does: race and serve winners, serve cached ones, only measure, or nothing."""

    TUNE = "tune"
    USE = "use"
    OBSERVE = "observe"
    OFF = "off"


class Kernels(StrEnum):
    """Whether our own kernels may stand in front of the engine's."""

    ALL = "all"
    ENGINE = "engine"


@dataclass(frozen=True)
class Settings:
    """The options of an enabled plugin."""

    cache: Path
    budget_s: float = 60.0
    mode: Mode = Mode.TUNE
    workload: str = "default"
    routing: bool = False
    pin: tuple[str, ...] = ()
    """If there are any digests here, a layer group serves the table of one, or else stock."""
    kernels: Kernels = Kernels.ALL

    @property
    def has_own_kernels(self) -> bool:
        return self.kernels is Kernels.ALL and self.mode is not Mode.OBSERVE

    def __post_init__(self) -> None:
        # A pinned server races nothing.
        if self.pin and self.mode is Mode.TUNE:
            object.__setattr__(self, "mode", Mode.USE)


def default_cache() -> Path:
    return _read("cache", os.environ) or _user_cache()


def named_workload() -> str:
    """Returns the workload that `MOE_AUTOTUNE_WORKLOAD` names, or "" if it is not set."""
    return _read("workload", os.environ) or ""


def settings_for_command(
    cache: Path | None, workload: str = "", *, environ: Mapping[str, str] = os.environ
) -> Settings:
    """Returns what a server would go by in this environment, if the plugin were on."""
    return Settings(
        cache or _read("cache", environ) or _user_cache(),
        mode=Mode.USE if _read("mode", environ) is Mode.USE else Mode.TUNE,
        workload=workload or _read("workload", environ) or Settings.workload,
        pin=_read("pin", environ) or Settings.pin,
        kernels=_read("kernels", environ) or Settings.kernels,
    )


def load_settings(
    flag: object = None, *, listed: bool = False, environ: Mapping[str, str] = os.environ
) -> Settings | None:
    """Returns the settings, or None if the plugin is not enabled.

    `flag` is the value of `moe_autotune` in the engine's own config, and `listed` says whether the
    engine's plugin list names us. `MOE_AUTOTUNE=0` overrides both.
    """
    switch = environ.get(SWITCH, "").strip().lower()
    if switch and switch not in _ON + _OFF:
        raise SettingError(f"{SWITCH}={environ[SWITCH]!r}: must be 1 or 0")
    if switch in _OFF or flag is False or not (switch or listed or flag is not None):
        return None
    options = _flag_options(flag)
    if _read("mode", environ, options) is Mode.OFF:
        return None
    _warn_of_unknown_variables(environ)
    given = {name: value for name in NAMES if (value := _read(name, environ, options))}
    cache, budget_s = given.pop("cache", None), given.pop("budget", Settings.budget_s)
    return Settings(cache or _user_cache(), budget_s, **given)


def check_value(name: str, value: object) -> Any:
    """Returns the parsed value, or raises ValueError, saying what the setting must be."""
    parse, _ = _SETTINGS[name]
    return parse(value)


def is_switched_off() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() in _OFF


def _read(name: str, environ: Mapping[str, str], options: Mapping[str, object] = {}) -> Any:
    """Returns None if the setting is not given. The engine's flag wins over the environment."""
    if name in options:
        label, value = f"moe_autotune.{name}", options[name]
    else:
        label = f"{SWITCH}_{name.upper()}"
        if not (value := environ.get(label, "")).strip():
            return None
    try:
        return check_value(name, value)
    except ValueError as error:
        raise SettingError(f"{label}={value!r}: {error}") from None


def _flag_options(flag: object) -> dict[str, object]:
    if flag is None or flag is True:
        return {}
    if not isinstance(flag, Mapping):
        raise SettingError(f"moe_autotune={flag!r}: must be an object of settings, such as {{}}")
    options = {}
    for key, value in flag.items():
        name = str(key).lower()
        if name not in NAMES:
            raise SettingError(f"moe_autotune.{key}: no such setting; use {', '.join(NAMES)}")
        options[name] = value
    return options


def _warn_of_unknown_variables(environ: Mapping[str, str]) -> None:
    # This is no error, because Kubernetes sets MOE_AUTOTUNE_PORT and others for a service of this
    # name.
    known = [f"{SWITCH}_{name.upper()}" for name in NAMES]
    ours = {key for key in environ if key.startswith(f"{SWITCH}_")}
    if unknown := sorted(ours.difference(known)):
        log.warn_once(f"ignoring {', '.join(unknown)}; the settings are {', '.join(known)}")


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError("must be printable text")
    return value.strip()


def _path(value: object) -> Path:
    text = _text(value)
    if text.endswith(os.sep) or Path(text).name in ("", "..", "~"):
        raise ValueError("must name a file, not a folder")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("names a home folder that does not exist") from None


def _seconds(value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = 0
    if not 0 < seconds <= MAX_BUDGET_S:
        raise ValueError(f"must be a number of seconds above 0 and up to {MAX_BUDGET_S}")
    return seconds


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _ON + _OFF:
        raise ValueError("must be 1 or 0")
    return word in _ON


def _mode(value: object) -> Mode:
    try:
        return Mode(str(value).strip().lower())
    except ValueError:
        raise ValueError(f"must be one of {', '.join(Mode)}") from None


def _kernels(value: object) -> Kernels:
    try:
        return Kernels(str(value).strip().lower())
    except ValueError:
        raise ValueError(f"must be {' or '.join(Kernels)}") from None


def _digests(value: object) -> tuple[str, ...]:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    digests = tuple(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not all(re.fullmatch(r"[0-9a-f]{12}", digest) for digest in digests):
        raise ValueError("must be digests of 12 hex digits, as `cache tables` lists them")
    return digests


def _user_cache() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("moe-autotune") / "cache.msgpack"


_SETTINGS: dict[str, tuple[Callable[[object], object], str]] = {
    "cache": (_path, "The cache file."),
    "budget": (_seconds, "Seconds that a start may spend (60)."),
    "mode": (_mode, "tune, use, observe or off."),
    "workload": (_text, "A name that keeps the traffic of different pools apart."),
    "routing": (_switch, "1 to sample the experts' loads while serving, and tune for them."),
    "pin": (_digests, "Digests of the config tables to serve, with commas between."),
    "kernels": (_kernels, "all, or engine to leave the plugin's own kernels out."),
}
"""Each setting, with its parser and a line for the help of an engine that has a flag for it."""
HELP = {name: line for name, (_, line) in _SETTINGS.items()}
NAMES = tuple(_SETTINGS)

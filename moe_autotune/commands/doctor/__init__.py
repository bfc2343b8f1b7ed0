"""Why a server that started here, with this environment, would or would not be tuned."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from moe_autotune.commands.doctor.finding import Finding, harmless
from moe_autotune.commands.doctor.winners import (
    Versions,
    cache_finding,
    race_finding,
    set_aside_findings,
    winners_finding,
)
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import AutotuneError, CacheError, SettingError, describe
from moe_autotune.formats.model_config import read_model
from moe_autotune.offline import installed
from moe_autotune.offline.plugin import Target, plugin_of
from moe_autotune.offline.server_command import ServerCommand
from moe_autotune.records import UNTUNED, Measurement
from moe_autotune.settings import (
    SWITCH,
    Mode,
    Settings,
    default_cache,
    is_switched_off,
    load_settings,
)
from moe_autotune.store.cache import Scope
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.next_start import NextStart

if TYPE_CHECKING:
    import torch

    from moe_autotune.engine.group import LayerGroup

_PLUGIN = "moe_autotune"


@dataclass(frozen=True)
class Diagnosis:
    """All the findings of `doctor`."""

    findings: list[Finding]
    strict: bool = False

    @property
    def failures(self) -> list[Finding]:
        failed = [finding for finding in self.findings if finding.status == "fail"]
        warnings = [f for f in self.findings if f.status == "note" and not f.is_harmless]
        return failed + warnings if self.strict else failed

    @property
    def ok(self) -> bool:
        return not self.failures


def diagnose_server(server: ServerCommand, cache: Path | None) -> list[Finding]:
    server.verify_runs_here()
    os.environ.update(server.environment)
    if server.flags.settings:
        os.environ.setdefault(SWITCH, "1")
    if not server.flags.left_alone:
        return diagnose(server.engine.name, server.target, cache)
    text = f"the plugin leaves this server alone: {server.flags.left_alone}"
    others = diagnose(server.engine.name, server.target._replace(model=""), cache)
    return [Finding("model", "fail", text), *others]


def diagnose(asked: str, target: Target, cache: Path | None) -> list[Finding]:
    settings, about_settings = _settings()
    findings, path = [about_settings], None
    # `_settings` has already made a finding of a bad variable.
    with contextlib.suppress(SettingError):
        path = cache or default_cache()
    findings += [cache_finding(path, settings), *set_aside_findings(path)] if path else []
    try:
        engine = installed.choose_engine(asked)
    except AutotuneError as error:
        return [_failure("engine", error), *findings]
    version = importlib.metadata.version(engine.name)
    findings.insert(0, Finding("engine", "ok", f"{engine.name} {version}"))
    findings += _switching_on(engine)
    findings += _start_timeout(engine, settings)
    device = installed.find_device()
    findings.append(_device(device))
    installed.prepare(engine, device)
    findings += (hooks := list(_hooks(engine)))
    scopes: list[Scope] = []
    groups: list[LayerGroup] = []
    has_own = settings is None or settings.has_own_kernels
    if not target.model:
        findings.append(_usual_backend(engine, path))
    elif Diagnosis(hooks).ok:
        try:
            about_layers, scopes, groups = _layers(engine, device, target, has_own)
            findings += about_layers
        except AutotuneError as error:
            findings.append(_failure("model", error))
    is_sound = Diagnosis([*hooks, *(f for f in findings if f.topic == "cache")]).ok
    if not (path and settings and is_sound):
        return findings
    # A damaged cache has had its finding.
    with contextlib.suppress(CacheError):
        start = NextStart(read_cache(path), dataclasses.replace(settings, cache=path), target.flags)
        here = _versions(engine, device)
        server = dataclasses.replace(target.deployment, backend=target.moe_backend)
        shape, kernel = (groups[0].shape, groups[0].kernel_source) if groups else (None, "")
        # A race takes a model with one kind of MoE layer.
        if len(groups) <= 1 and (finding := race_finding(start, here, server, shape, kernel)):
            if groups and (finding.status == "ok" or finding.is_harmless):
                # The race has the last word on the backend, even on one that we do not tune.
                findings = [each for each in findings if each.topic != "backend"]
            findings.append(finding)
        if settings.mode is Mode.USE:
            findings.append(winners_finding(start, here, scopes))
    return findings


def _failure(topic: str, error: AutotuneError) -> Finding:
    return Finding(topic, "fail", error.cause.partition("\n")[0], error.fix)


def _settings() -> tuple[Settings | None, Finding]:
    """Returns the settings, or None if a server would not tune or serve by them."""
    failure = functools.partial(Finding, "settings", "fail")
    try:
        settings = load_settings(listed=True)
    except SettingError as error:
        return None, failure(f"the server would not start: {error}", "correct it")
    if is_switched_off():
        return None, failure(f"{SWITCH} switches the plugin off", f"set {SWITCH}=1")
    if settings is None or settings.mode is Mode.OBSERVE:
        text = f"mode {settings.mode if settings else Mode.OFF} tunes nothing"
        return None, failure(text, f"unset {SWITCH}_MODE")
    text = f"mode {settings.mode}, budget {settings.budget_s:g} s, workload {settings.workload}"
    return settings, Finding("settings", "ok", text)


def _start_timeout(engine: EngineDescription, settings: Settings | None) -> Iterator[Finding]:
    timeout = plugin_of(engine).DEFAULTS.start_timeout
    if timeout is None or settings is None:
        return
    variable, default_s = timeout
    given = os.environ.get(variable, "").strip()
    limit_s = int(given) if given.isdecimal() else default_s
    if settings.budget_s >= limit_s:
        text = (
            f"the budget, {settings.budget_s:g} s, is not below the {limit_s} s that "
            f"{engine.title} allows a whole start, so a start that spends it would be stopped"
        )
        fix = f"lower {SWITCH}_BUDGET, raise {variable}, or run `tune` ahead of the server"
        yield Finding("budget", "note", text, fix)


def _versions(engine: EngineDescription, device: "torch.device") -> Versions:
    import torch
    import triton

    name = "" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    return Versions(engine.name, plugin_of(engine).POINTS.get("version"), triton.__version__, name)


def _switching_on(engine: EngineDescription) -> Iterator[Finding]:
    variable = engine.plugins_variable
    allowed = [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
    is_limited = allowed or (variable in os.environ and engine.empty_list_hides_plugins)
    if not importlib.metadata.entry_points(group=engine.entry_point_group, name=_PLUGIN):
        yield Finding(
            "plugin", "fail", f"{engine.name} cannot find it", "install it with pip, here"
        )
    elif is_limited and _PLUGIN not in allowed:
        fix = f"unset it, or set {variable}={','.join([*allowed, _PLUGIN])}"
        yield Finding("plugin", "fail", f"{variable} hides it", fix)
    elif _PLUGIN in allowed or os.environ.get(SWITCH, "").strip():
        yield Finding("plugin", "ok", f"{engine.name} finds it")
    else:
        fix = f"set {SWITCH}=1, unless the server's command line has the flag"
        yield Finding("plugin", "note", "no variable switches it on", fix)
    if os.environ.get(name := engine.deterministic_variable, "").lower() in ("1", "true"):
        yield Finding("plugin", "fail", f"{name} needs one config for all token counts", "unset it")


def _device(device: "torch.device") -> Finding:
    import torch

    if device.type != "cpu":
        module = torch.get_device_module(device)
        text = f"{module.device_count()} x {module.get_device_name(device)}"
        return Finding("device", "ok", f"{text}, torch {torch.__version__}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return harmless("device", "Triton's interpreter, whose winners serve no GPU")
    fix = "run this where the server runs, and check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    return Finding("device", "fail", f"torch {torch.__version__} finds no GPU", fix)


def _hooks(engine: EngineDescription) -> Iterator[Finding]:
    points = plugin_of(engine).POINTS
    fix = f"upgrade {engine.name} if it is old, and moe-autotune if {engine.name} is new"
    try:
        points.verify([])
    except AutotuneError as error:
        yield Finding("hook", "fail", describe(error), f"upgrade {engine.name}")
        return
    for loss, names in points.by_loss.items():
        for name, entry in names.items():
            try:
                points.verify([name])
            except Exception as error:  # noqa: BLE001 - importing an engine can fail in any way
                text = f"{loss}: {describe(error)}".removeprefix(": ")
                yield Finding("hook", "note" if loss else "fail", text, fix)
            else:
                yield Finding("hook", "ok", entry.path)


def _usual_backend(engine: EngineDescription, path: Path | None) -> Finding:
    try:
        rows = read_cache(path).read(Measurement) if path else []
    except CacheError:
        rows = []
    rows = [row for row in rows if row.environment.engine == engine.name]
    last = max(rows, key=lambda row: row.at, default=None)
    in_front = last and any(r.environment.is_ours and r.shape == last.shape for r in rows)
    if last and last.candidate.family == UNTUNED and not in_front:
        text = f"the last start ran [{last.shape}] on {last.kernel_source}, which is not tuned"
        return Finding("backend", "note", text, engine.advice(last.shape, last.kernel_source))
    text = "it depends on the model, as does whether our kernels read its layout"
    return harmless("backend", text, "give the server's command after `--`, to check it")


def _layers(
    engine: EngineDescription, device: "torch.device", target: Target, has_own: bool
) -> tuple[list[Finding], list[Scope], list["LayerGroup"]]:
    """Also returns the scopes that would be raced, and the backends' groups."""
    from moe_autotune.engine.device import without_gradients
    from moe_autotune.engine.own_group import with_own_groups

    model = read_model(target.model, target.hub)
    if not installed.can_run(model.sharded(target.tp, target.ep), device):
        text = f"{engine.name} chooses it by the GPU, and there is none"
        return [Finding("backend", "note", text, "`plan --device` tells it without one")], [], []
    with installed.building(engine, model, target, device, max_tokens=1) as built:
        groups = built.groups
        with without_gradients(inference_mode=built.inference_mode):
            raced = with_own_groups(groups) if has_own else groups
    untuned: Literal["note", "fail"] = "fail" if all(g.why_untuned for g in raced) else "note"
    ours = {group.shape: group for group in raced if group.environment.is_ours}
    findings = [
        Finding(
            "backend",
            untuned,
            f"[{group.shape}]: {group.backend.why_untuned}",
            group.backend.advice,
            is_harmless=group.shape in ours,
        )
        if group.why_untuned
        else Finding("backend", "ok", f"[{group.shape}] runs on {group.kernel_source}")
        for group in groups
    ]
    findings += [Finding("kernels", "ok", f"ours are raced for [{shape}]") for shape in ours]
    findings += [harmless("kernels", group.declined) for group in raced if group.declined]
    scopes = [(group.environment, group.shape) for group in raced if not group.why_untuned]
    return findings, scopes, groups
